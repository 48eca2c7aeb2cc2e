import process from "node:process";
import { describeError } from "../application/error-text.ts";
import { printable } from "./logging/terminal.ts";

export const EXIT = { failed: 1, usage: 2, notFound: 3, interrupted: 130 } as const;

/** A failure with an exit code of its own. */
export class CommandError extends Error {
  readonly exitCode: number;

  constructor(message: string, exitCode: number) {
    super(message);
    this.exitCode = exitCode;
  }
}

export class UsageError extends CommandError {
  constructor(message: string) {
    super(message, EXIT.usage);
  }
}

/** Runs a command-line program. What it throws is shown as one line, and sets the exit code. */
export async function runCommand(program: () => Promise<void>): Promise<void> {
  // A reader that stops early, such as head, is no reason to stop the work.
  process.stdout.on("error", () => {});
  try {
    await program();
  } catch (error) {
    console.error(`error: ${printable(describeError(error).message)}`);
    process.exitCode = error instanceof CommandError ? error.exitCode : EXIT.failed;
  }
}

/** Ends the process, whatever is still open, once a slow reader has had all of the output. */
export async function exitWhenFlushed(): Promise<never> {
  for (const stream of [process.stdout, process.stderr]) {
    await new Promise((resolve) => stream.write("", resolve));
  }
  process.exit();
}

const REDRAW_MS = 100;

/** One line of progress on standard error, if that is a terminal. */
export class Progress {
  #drawnAt = -Infinity;
  #visible = false;

  show(text: () => string): void {
    if (!process.stderr.isTTY) return;
    if (performance.now() - this.#drawnAt < REDRAW_MS) return;
    this.#drawnAt = performance.now();
    this.#visible = true;
    process.stderr.write(`\r\x1b[K${text()}`);
  }

  /** Says something on standard error, whether or not that is a terminal. */
  warn(text: string): void {
    this.clear();
    console.error(`warning: ${printable(text)}`);
  }

  /** Call before printing anything else. */
  clear(): void {
    if (this.#visible) process.stderr.write("\r\x1b[K");
    this.#visible = false;
  }
}
