import { OncehopError } from "../errors.ts";
import type { Job } from "./job.ts";
import type { Runtime } from "./runtime.ts";
import { Turns } from "./turns.ts";

// A crash interrupts every prefetched message, so the broker's delivery count cannot tell the
// culprit from its neighbours. The store counts the runs of a suspect that never ended instead.
// After one it runs alone, where only its own doing can raise the count.

export const MAX_CRASHES = 3;

/** Shared by every worker in the process, since they all die together. */
export const lonelyRuns: Turns = new Turns(1);

const NOTE = "crashes";
const NOTE_TTL_MS = 7 * 86_400_000;

export function crashedError({ event }: Job): OncehopError {
  const message = `the process ended during each of its last ${MAX_CRASHES} runs of this event`;
  return new OncehopError("CRASHED", message, { id: event.id });
}

/** One consumer's crash counts. Each call waits out the store until the worker is over. */
export class CrashCounts {
  readonly #runtime: Runtime;

  constructor(runtime: Runtime) {
    this.#runtime = runtime;
  }

  async read({ storeKey }: Job): Promise<number> {
    return Number((await this.#retry(({ notes }) => notes.get(storeKey, NOTE))) ?? 0);
  }

  write({ storeKey }: Job, count: number): Promise<void> {
    return this.#retry(({ notes }) => notes.set(storeKey, NOTE, String(count), NOTE_TTL_MS));
  }

  /** Never rejects: a count left behind only makes a later run a lonely one. */
  async clear({ storeKey }: Job): Promise<void> {
    await this.#retry(({ notes }) => notes.delete(storeKey, [NOTE])).catch(() => {});
  }

  #retry<T>(call: (store: Runtime["store"]) => Promise<T>): Promise<T> {
    const runtime = this.#runtime;
    return runtime.storeOutage.retry(
      () => call(runtime.store),
      () => runtime.phase === "over",
    );
  }
}
