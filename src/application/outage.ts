import type { Clock } from "./ports/clock.ts";

const FIRST_BACKOFF_MS = 100;
const LONGEST_BACKOFF_MS = 2000;
const MAX_REPORTS = 10;

/** Doubles with each failure. The jitter keeps a fleet from returning to a server all at once. */
export function backoffMs(failures: number): number {
  return Math.min(FIRST_BACKOFF_MS * 2 ** failures, LONGEST_BACKOFF_MS) * (0.5 + Math.random() / 2);
}

interface OutageListener {
  down(error: unknown): void;
  up(): void;
}

/** Waits out one server's failures, and knows whether anything is waiting. */
export class Outage {
  readonly #clock: Clock;
  readonly #listener: OutageListener | undefined;
  readonly #sleepers = new Set<() => void>();
  readonly #reported = new Set<string>();
  #waiting = 0;
  #error: unknown;

  constructor(clock: Clock, listener?: OutageListener) {
    this.#clock = clock;
    this.#listener = listener;
  }

  /** The latest failure, while some call is still being tried again. */
  get error(): unknown {
    return this.#waiting > 0 ? this.#error : undefined;
  }

  /** Calls `call` until it succeeds. Rejects with its last error once `giveUp` says so. */
  retry<T>(call: () => Promise<T>, giveUp: (error: unknown) => boolean): Promise<T> {
    return call().catch((error: unknown) => this.#keepTrying(error, call, giveUp));
  }

  /** Cuts every backoff short, so that each caller thinks again about giving up. */
  wake(): void {
    for (const wake of this.#sleepers) wake();
  }

  async #keepTrying<T>(
    error: unknown,
    call: () => Promise<T>,
    giveUp: (error: unknown) => boolean,
  ): Promise<T> {
    this.#waiting++;
    try {
      for (let failures = 0; !giveUp(error); failures++) {
        this.#noteFailure(error);
        await this.#sleep(backoffMs(failures));
        if (giveUp(error)) break;
        try {
          const result = await call();
          if (this.#waiting === 1) this.#noteRecovery();
          return result;
        } catch (next) {
          error = next;
        }
      }
      throw error;
    } finally {
      if (--this.#waiting === 0) this.#reported.clear();
    }
  }

  /** Each distinct failure is reported once per outage, however many calls meet it. */
  #noteFailure(error: unknown): void {
    this.#error = error;
    const text = String(error);
    if (this.#reported.has(text) || this.#reported.size >= MAX_REPORTS) return;
    this.#reported.add(text);
    this.#listener?.down(error);
  }

  #noteRecovery(): void {
    this.#error = undefined;
    this.#listener?.up();
  }

  #sleep(ms: number): Promise<void> {
    return new Promise((resolve) => {
      const wake = (): void => {
        this.#sleepers.delete(wake);
        alarm.cancel();
        resolve();
      };
      const alarm = this.#clock.after(ms, wake);
      this.#sleepers.add(wake);
    });
  }
}
