import { setMaxListeners } from "node:events";

/** The passing of time. Tests supply one that they move by hand. */
export interface Clock {
  /** Milliseconds on a scale that never goes back. Only differences mean anything. */
  now(): number;
  /** Milliseconds since 1970, for a time that another process must understand. */
  epochMs(): number;
  /** Calls `ring` once, `ms` from now. Cheap enough to call for every message. */
  after(ms: number, ring: () => void, purpose?: Purpose): Alarm;
  /** Calls `then` once the event loop has sent and read what is due. A virtual clock needs none. */
  afterIo?(then: () => void): void;
}

/**
 * What an alarm is for, which a clock for tests needs to know. A `"timeout"` is pending exactly while
 * the user's code is. A `"flow"` alarm ends a wait that the user asked for, such as a rate limit's.
 * A `"poll"` need ring only once the store has changed.
 */
export type Purpose = "timeout" | "flow" | "poll";

/** A pending call from {@link Clock.after}. */
export interface Alarm {
  /** Does nothing once the alarm has rung. */
  cancel(): void;
}

/**
 * Settles as `work` does, or as `late` does if `ms` pass or `signal` aborts first. The work is not
 * stopped.
 */
export function within<T, Late>(
  clock: Clock,
  ms: number,
  work: Promise<T> | undefined,
  late: () => Late | Promise<Late>,
  signal?: AbortSignal,
  purpose?: Purpose,
): Promise<T | Late> {
  return new Promise((resolve) => {
    const end = (result: T | Late | Promise<T | Late>): void => {
      alarm.cancel();
      signal?.removeEventListener("abort", giveUp);
      resolve(result);
    };
    const giveUp = (): void => end(late());
    const alarm = clock.after(ms, giveUp, purpose);
    void work?.then(end, () => end(work));
    if (signal?.aborted) giveUp();
    else signal?.addEventListener("abort", giveUp);
  });
}

/** Resolves to true after `ms`, or to false as soon as `signal` aborts. */
export function sleep(
  clock: Clock,
  ms: number,
  signal?: AbortSignal,
  purpose?: Purpose,
): Promise<boolean> {
  return within<never, boolean>(clock, ms, undefined, () => !signal?.aborted, signal, purpose);
}

/** Lets any number of sleeps wait on a signal. Node takes more than ten listeners for a leak. */
export function manyWaiters(controller: AbortController): AbortController {
  setMaxListeners(0, controller.signal);
  return controller;
}
