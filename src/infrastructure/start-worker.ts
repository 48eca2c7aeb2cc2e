import process from "node:process";
import * as application from "../application/worker/worker.ts";
import { logObserver } from "./logging/log-observer.ts";
import { createLogger } from "./logging/logger.ts";

/**
 * Starts consuming. It waits for servers that are not up yet, and resolves once every queue is being
 * consumed. It rejects for what only a person can fix, such as a wrong password.
 */
export function startWorker<Tx>(
  options: application.WorkerOptions<Tx>,
): Promise<application.Worker> {
  // A worker that waits or parks in silence is the wrong default.
  const observers = options?.observers ?? [
    logObserver(createLogger({ level: "warn", stream: process.stderr })),
  ];
  return application.startWorker({ ...options, observers });
}
