import process from "node:process";
import { describeError } from "../application/error-text.ts";
import { printable } from "./logging/terminal.ts";

/** Runs a command-line program. What it throws is shown as one line, and the exit code is 1. */
export async function runCommand(program: () => Promise<void>): Promise<void> {
  // A reader that stops early, such as head, is no reason to stop the work.
  process.stdout.on("error", () => {});
  try {
    await program();
  } catch (error) {
    console.error(`error: ${printable(describeError(error).message)}`);
    process.exitCode = 1;
  }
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

  /** Call before printing anything else. */
  clear(): void {
    if (this.#visible) process.stderr.write("\r\x1b[K");
    this.#visible = false;
  }
}
