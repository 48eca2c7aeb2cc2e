import * as application from "../application/worker/worker.ts";
import { defaultObserver } from "./logging/default-observer.ts";

/**
 * Starts consuming. It waits for servers that are not up yet, and resolves once every queue is being
 * consumed. It rejects for what only a person can fix, such as a wrong password.
 */
export function startWorker<Tx>(
  options: application.WorkerOptions<Tx>,
): Promise<application.Worker> {
  const observers = options?.observers ?? [defaultObserver()];
  return application.startWorker({ ...options, observers });
}
