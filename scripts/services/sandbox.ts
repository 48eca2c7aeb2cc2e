import { type ChildProcess, spawn, type SpawnOptions } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const WATCHDOG = fileURLToPath(new URL("watchdog.sh", import.meta.url));

/**
 * A temporary folder and the processes that work in it. None outlives `dispose()` or this process:
 * a watchdog outside it does the cleaning, because no exit handler runs after SIGKILL.
 */
export class Sandbox {
  readonly dir: string;
  readonly #groups = new Set<number>();
  readonly #watchdog: ChildProcess;

  constructor(name: string, finalSignal: "KILL" | "QUIT" = "KILL") {
    this.dir = mkdtempSync(join(tmpdir(), `oncehop-${name}-`));
    this.#watchdog = spawn("/bin/sh", [WATCHDOG, this.dir, finalSignal], {
      detached: true,
      stdio: ["pipe", "ignore", "ignore"],
    });
    this.#watchdog.unref();
  }

  /** Starts a program as the leader of a new process group, which ends when the program does. */
  spawn(command: string, args: string[], options: SpawnOptions): ChildProcess {
    const child = spawn(command, args, { ...options, detached: true });
    const { pid } = child;
    if (pid === undefined) return child; // It could not be started, and emits "error" next.
    this.watch(pid);
    child.once("exit", () => {
      signalGroup(pid, "SIGKILL");
      this.forget(pid);
    });
    return child;
  }

  watch(group: number): void {
    this.#groups.add(group);
    this.#tellWatchdog();
  }

  /** A group that has ended must be forgotten, since its id may be given to a stranger. */
  forget(group: number): void {
    this.#groups.delete(group);
    this.#tellWatchdog();
  }

  async dispose(): Promise<void> {
    this.#watchdog.stdin?.end();
    await exited(this.#watchdog);
  }

  #tellWatchdog(): void {
    const { stdin } = this.#watchdog;
    if (stdin?.writable) stdin.write(`${[...this.#groups].join(" ")}\n`);
  }
}

export function isRunning(child: ChildProcess): boolean {
  return child.exitCode === null && child.signalCode === null;
}

/** Waits for a child's end and gives its exit code, which is null when a signal ended it. */
export async function exited(child: ChildProcess): Promise<number | null> {
  if (isRunning(child)) {
    child.ref();
    await once(child, "exit");
  }
  return child.exitCode;
}

/** Signals a process group, unless it has already ended. */
export function signalGroup(group: number, signal: NodeJS.Signals): void {
  try {
    process.kill(-group, signal);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error;
  }
}
