import process from "node:process";
import type { Observer } from "../../application/ports/observer.ts";
import { logObserver } from "./log-observer.ts";
import { createLogger } from "./logger.ts";

/** Warnings and errors on standard error: to wait or to park in silence is the wrong default. */
export function defaultObserver(): Observer {
  return logObserver(createLogger({ level: "warn", stream: process.stderr }));
}
