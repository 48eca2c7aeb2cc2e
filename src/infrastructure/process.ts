import process from "node:process";
import { errorFields } from "./logging/log-observer.ts";
import { createLogger } from "./logging/logger.ts";

// For entry points only. The library itself installs no signal handler and never exits.

/**
 * Runs a program whose `signal` aborts on SIGTERM or SIGINT, and exits when it is done: with 0, or
 * with 1 and the cause in the log. Later signals change nothing, since npm and tsx each pass on
 * the one that the terminal sent to all.
 */
export async function runUntilSignalled(
  program: (signal: AbortSignal) => Promise<void>,
): Promise<void> {
  const controller = new AbortController();
  for (const name of ["SIGTERM", "SIGINT"]) process.on(name, () => controller.abort());
  let exitCode = 0;
  try {
    await program(controller.signal);
  } catch (error) {
    if (error !== controller.signal.reason) {
      createLogger().error(errorFields(error), "cannot run");
      exitCode = 1;
    }
  }
  // An abandoned handler must not keep the process alive past the shutdown deadline.
  process.stdout.write("", () => process.exit(exitCode));
}

export function aborted(signal: AbortSignal): Promise<unknown> {
  return new Promise((resolve) => {
    if (signal.aborted) resolve(undefined);
    signal.addEventListener("abort", resolve);
  });
}
