import type { ChildProcess, SpawnOptions } from "node:child_process";
import { once } from "node:events";
import { closeSync, openSync, readFileSync } from "node:fs";
import { basename, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Service } from "./builds.ts";
import { run } from "./programs.ts";
import { exited, isRunning, type Sandbox, signalGroup } from "./sandbox.ts";

const START_TIMEOUT_MS = 90_000;

/** A server process on this machine, with the controls that a fault test needs. */
export interface NativeServer extends Service {
  port: number;
  /** Holds the server's configuration, its data and `server.log`. */
  dir: string;
  /** Ends the process, frozen or not, and waits for that. The data and the port are kept. */
  halt(signal: "SIGTERM" | "SIGKILL"): Promise<void>;
  /** Starts a halted server again, and resolves when it accepts clients. */
  start(): Promise<void>;
  /** Freezes or thaws the server. Its connections stay open. */
  signal(signal: "SIGSTOP" | "SIGCONT"): Promise<void>;
}

interface Launch {
  url: string;
  port: number;
  command: string;
  args: string[];
  options: SpawnOptions;
  /** What the server logs once it accepts clients. An open port comes earlier and proves less. */
  ready: RegExp;
  /** The signal for an orderly end that does not wait for clients to leave. Default: SIGTERM. */
  shutdownSignal?: NodeJS.Signals;
  /** Set when the server's children serve the clients, each in a process group of its own. */
  forks?: boolean;
}

/** Starts the server that `prepare` describes. If either fails, the sandbox is disposed of. */
export async function startServer(
  sandbox: Sandbox,
  prepare: () => Promise<Launch>,
): Promise<NativeServer> {
  try {
    const server = control(sandbox, await prepare());
    await server.start();
    return server;
  } catch (error) {
    await sandbox.dispose();
    throw error;
  }
}

function control(sandbox: Sandbox, launch: Launch): NativeServer {
  const name = basename(launch.command);
  const logFile = join(sandbox.dir, "server.log");
  let child: ChildProcess | undefined;
  let frozenForks: number[] = [];

  function runningPid(): number {
    if (!child?.pid || !isRunning(child)) throw new Error(`${name} is not running`);
    return child.pid;
  }

  async function start(): Promise<void> {
    if (child && isRunning(child)) throw new Error(`${name} is running already: halt it first`);
    const log = openSync(logFile, "w");
    const options: SpawnOptions = { cwd: sandbox.dir, stdio: ["ignore", log, log] };
    child = sandbox.spawn(launch.command, launch.args, { ...options, ...launch.options });
    await once(child, "spawn").finally(() => closeSync(log));
    child.unref(); // A forgotten server must not keep this process, and so itself, alive.

    const deadline = Date.now() + START_TIMEOUT_MS;
    while (!launch.ready.test(readFileSync(logFile, "utf8"))) {
      if (!isRunning(child) || Date.now() > deadline) {
        const tail = readFileSync(logFile, "utf8").slice(-3000);
        throw new Error(`${name} did not start. The end of its log:\n${tail}`);
      }
      await sleep(25);
    }
  }

  async function freeze(): Promise<void> {
    const pid = runningPid();
    signalGroup(pid, "SIGSTOP");
    if (!launch.forks) return;
    const { stdout } = await run("pgrep", ["-P", String(pid)]);
    frozenForks = stdout.trim().split("\n").map(Number);
    for (const fork of frozenForks) {
      sandbox.watch(fork);
      signalGroup(fork, "SIGSTOP");
    }
  }

  /** Sends a signal that ends a freeze to every process of the server. */
  function release(signal: "SIGCONT" | "SIGKILL"): void {
    signalGroup(runningPid(), signal);
    for (const fork of frozenForks.splice(0)) {
      signalGroup(fork, signal);
      sandbox.forget(fork);
    }
  }

  async function halt(signal: "SIGTERM" | "SIGKILL"): Promise<void> {
    if (!child || !isRunning(child)) return;
    if (signal === "SIGKILL") {
      await freeze(); // Finds the forks, and keeps new ones from escaping.
      const forks = [...frozenForks];
      release("SIGKILL");
      // Postgres does not start while one of them still has its shared memory.
      while (await isAnyAlive(forks)) await sleep(10);
    } else {
      release("SIGCONT");
      // Not `child.kill`: under Deno it marks the child as ended before it has.
      process.kill(runningPid(), launch.shutdownSignal ?? "SIGTERM");
    }
    await exited(child);
  }

  return {
    url: launch.url,
    port: launch.port,
    dir: sandbox.dir,
    start,
    halt,
    signal: async (signal) => (signal === "SIGSTOP" ? freeze() : release(signal)),
    stop: () => sandbox.dispose(),
  };
}

/** A zombie holds nothing, and in a container nobody may ever reap it. */
async function isAnyAlive(pids: readonly number[]): Promise<boolean> {
  if (pids.length === 0) return false;
  // It fails when it finds none.
  const found = await run("ps", ["-o", "stat=", "-p", pids.join()]).catch(() => undefined);
  return /^\s*[^Z\s]/m.test(found?.stdout ?? "");
}
