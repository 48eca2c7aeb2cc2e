import { ignore } from "../errors.ts";
import { keyPrefix, reservedKey } from "../guard/store-key.ts";
import { sleep, within } from "../ports/clock.ts";
import { ABANDONED, type Outcome } from "../worker/fate.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import type { Task } from "../worker/task.ts";
import type { RateLimitOptions } from "./flow-options.ts";
import { Limiter, type LimiterTerms } from "./limiter.ts";

/** How long a claimed event waits for the store's answer before it gives up its lease. */
const GRANT_PATIENCE_MS = 1000;
/** For this long after its turn, an event of a full key may wait in the window for room. */
const TURN_LASTS_MS = 2000;
/** The limit counts as reached for this long after it last had no room, so that the state is steady. */
const STEADY_MS = 2000;
/** A limiter that is dropped loses nothing but what it had seen of its record. */
const MAX_LIMITERS = 1000;

/**
 * A consumer's rate limit. With one limit for all, events wait in the window, and the backlog in the
 * queue. With a limit for each key, they book a turn and wait for it in the delay queues.
 */
export class RateLimit {
  /** Until when the limit counts as reached. */
  reachedUntil = 0;
  /** The only limiter, unless the limit has a `key`. */
  readonly #common: Limiter | undefined;
  readonly #byKey = new Map<string, Limiter>();
  readonly #terms: LimiterTerms;
  readonly #prefix: string;
  readonly #onChange: () => void;

  constructor(
    limit: RateLimitOptions,
    runtime: ConsumerRuntime,
    claimedAhead: () => number,
    onChange: () => void,
  ) {
    const { store, consumer, clock } = runtime;
    const scope = keyPrefix(store.namespace, limit.name ?? consumer.queue);
    this.#prefix = reservedKey(scope, limit.name ? "shared-rate:" : "rate:");
    this.#onChange = onChange;
    this.#terms = {
      runtime,
      limit,
      askingMs: 0,
      expected: limit.key ? () => 0 : claimedAhead,
      onAnswer: (isShort) => {
        if (isShort) this.#reachUntil(this.#common?.freesAt ?? clock.now());
        onChange();
      },
    };
    this.#common = limit.key ? undefined : new Limiter(this.#terms, this.#prefix);
  }

  /** How many more events are worth claiming. */
  get room(): number {
    return this.#common ? this.#common.room - this.#common.waiting : Infinity;
  }

  /** When `room` next grows from nothing. */
  get freesAt(): number {
    return this.#common?.room === 0 ? this.#common.freesAt : Infinity;
  }

  /** Whether a larger window would only hold more that waits. */
  get isFull(): boolean {
    return this.#common !== undefined && this.#terms.runtime.clock.now() < this.reachedUntil;
  }

  /** Counts a start, or refuses it. A promise says whether to try again, now that the store was asked. */
  take(task: Task): boolean | Promise<boolean> {
    const limiter = this.#limiterOf(task);
    if (limiter.take()) return true;
    if (limiter.room === 0) return false;
    limiter.waiting++;
    const patienceMs = GRANT_PATIENCE_MS + 2 * this.#terms.askingMs;
    const asked = limiter.ask().then(() => true);
    return within(this.#terms.runtime.clock, patienceMs, asked, () => false, task.signal).finally(
      () => limiter.waiting--,
    );
  }

  /** For an event that was refused and has no lease. Gives undefined once it should be claimed again. */
  async wait(task: Task): Promise<Outcome | undefined> {
    const { clock } = this.#terms.runtime;
    const { signal, history } = task;
    const limiter = this.#limiterOf(task);
    if (limiter.asking) await within(clock, Infinity, limiter.asking, ignore, signal);
    if (limiter === this.#common || limiter.room > 0 || signal.aborted) return undefined;

    const ms = limiter.freesAt - clock.now();
    if (clock.epochMs() + ms < history.notBefore + TURN_LASTS_MS) {
      return sleep(clock, ms, signal, "flow").then(() => undefined);
    }
    const waitMs = await within(clock, Infinity, limiter.book(), ignore, signal);
    if (typeof waitMs !== "number") return ABANDONED;
    this.#reachUntil(clock.now() + waitMs);
    this.#onChange();
    return { kind: "over-limit", waitMs };
  }

  #reachUntil(freesAt: number): void {
    this.reachedUntil = Math.max(this.reachedUntil, freesAt + STEADY_MS);
  }

  #limiterOf({ rateKey }: Task): Limiter {
    let limiter = this.#common ?? this.#byKey.get(rateKey!);
    if (limiter) return limiter;
    if (this.#byKey.size === MAX_LIMITERS) this.#byKey.delete(this.#byKey.keys().next().value!);
    this.#byKey.set(rateKey!, (limiter = new Limiter(this.#terms, this.#prefix + rateKey!)));
    return limiter;
  }
}
