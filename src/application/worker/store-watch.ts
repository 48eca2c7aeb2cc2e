import type { Consumer } from "../consumer/consumer.ts";
import { quote } from "../error-text.ts";
import { ignore } from "../errors.ts";
import { keyPrefix, reservedKey } from "../guard/store-key.ts";
import { OUTBOX, OUTBOX_RECORD_TTL_MS, recordVirtualHost } from "../guard/virtual-host.ts";
import { backoffMs, Outage, type Patience } from "../outage.ts";
import { type Clock, sleep } from "../ports/clock.ts";
import type { Observer } from "../ports/observer.ts";
import type { IdempotencyStore } from "../ports/store.ts";

const CHECK_EVERY_MS = 5000;
const RECORD_EVERY_MS = 60_000;
const PROBE_TTL_MS = 1000;

const NO_FINGERPRINTS =
  "the store keeps no fingerprints, so a different event with a done id is skipped as a " +
  'duplicate; add them as storeConformance describes, or set onConflict: "skip" to accept that';

const NO_RECORDS =
  'the store has no records, so "oncehop pause" does not reach this worker, and a RetryLater for ' +
  "the whole queue stops this worker alone; use the Redis or Postgres store, or add them to yours";

/** The first feature that a consumer uses and that the store lacks the means for. */
export function findLack(
  store: IdempotencyStore<unknown>,
  consumers: readonly Consumer[],
): string | undefined {
  for (const { queue, rateLimit, orderBy, handlers } of consumers) {
    const hasBatches = handlers.some(({ batch }) => batch);
    const needs = [
      ["rateLimit", rateLimit, "records"],
      ["orderBy", orderBy, "sets"],
      ["handleBatch", hasBatches && store.startRelay !== undefined, "claimAll"],
    ] as const;
    const [feature, , means] = needs.find(([, isUsed, name]) => isUsed && !store[name]) ?? [];
    if (feature)
      return `the ${feature} of ${quote(queue)} needs a store with ${means}, which this one lacks; the Redis and Postgres stores will do`;
  }
  return undefined;
}

interface Watched {
  readonly store: IdempotencyStore<unknown>;
  readonly consumers: readonly Consumer[];
  readonly virtualHost: string | undefined;
  readonly clock: Clock;
  readonly report: Observer;
}

/** Knows whether the store works, and waits for it while it does not. */
export class StoreWatch {
  readonly #watched: Watched;
  readonly #outage: Outage;
  readonly #warned = new Set<string>();
  #recordedAt = -Infinity;
  #isProbing = false;
  /** From when to when every probe has succeeded. */
  #proven: { from: number; until: number } | undefined;

  constructor(watched: Watched) {
    const { clock, report } = (this.#watched = watched);
    this.#outage = new Outage(clock, {
      down: (error) => report({ type: "waiting", for: "store", error }),
      up: () => report({ type: "recovered", for: "store" }),
    });
  }

  /** The latest failure, while something is waiting for the store. */
  get error(): unknown {
    return this.#outage.error;
  }

  /** Resolves once the store is usable. It goes on checking, so that an idle worker's health is true. */
  async start(patience: Patience & { signal: AbortSignal }): Promise<void> {
    const { signal } = patience;
    await this.#check(patience);
    const checkAgain = async (): Promise<void> => {
      while (await sleep(this.#watched.clock, CHECK_EVERY_MS, signal))
        await this.#check({ signal });
    };
    checkAgain().catch(ignore);
  }

  /**
   * Calls `call` until it succeeds, through an outage of any length. Rejects with its error when
   * `signal` aborts, or when it has failed for `patienceMs` on a store that worked for other keys.
   */
  insist<T>(call: () => Promise<T>, signal: AbortSignal, patienceMs: number): Promise<T> {
    return call().catch((error: unknown) => {
      const failedAt = this.#watched.clock.now();
      const giveUp = (): boolean => {
        const { from = Infinity, until = 0 } = this.#proven ?? {};
        void this.#probe();
        return until - Math.max(from, failedAt) >= patienceMs;
      };
      return this.#outage.keepTrying(error, call, { signal, giveUp });
    });
  }

  /** Does all that an event would, under a key of its own. */
  async #probe(): Promise<void> {
    if (this.#isProbing) return;
    this.#isProbing = true;
    const { store, clock, consumers } = this.#watched;
    const token = crypto.randomUUID();
    const key = reservedKey(keyPrefix(store.namespace, consumers[0]!.queue), token);
    const ticket = { key, token, leaseMs: PROBE_TTL_MS, impatient: true };
    try {
      await store.notes.set(key, "probe", "", PROBE_TTL_MS);
      await store.notes.get(key, "probe");
      await store.claim(ticket);
      if ((await store.complete(ticket, PROBE_TTL_MS)) !== "done") throw new Error("rolled back");
      this.#proven = { from: this.#proven?.from ?? clock.now(), until: clock.now() };
    } catch {
      this.#proven = undefined;
    }
    this.#isProbing = false;
  }

  async #check(patience: Patience): Promise<void> {
    const { store, consumers, report } = this.#watched;
    const warnings = await this.#outage.retry(async () => {
      const found = await store.check();
      await this.#recordVirtualHost(patience.signal);
      return found;
    }, patience);
    const compares = consumers.some(
      ({ onConflict, handlers }) => onConflict === "park" && handlers.some(({ key }) => !key),
    );
    const lacks = [
      ...(compares && !store.keepsFingerprints ? [NO_FINGERPRINTS] : []),
      ...(store.records ? [] : [NO_RECORDS]),
    ];
    for (const message of [...warnings, ...lacks]) {
      if (!this.#warned.has(message)) report({ type: "warning", message });
      this.#warned.add(message);
    }
  }

  /** Each record is renewed so that it outlives every key that this worker writes. */
  async #recordVirtualHost(signal: AbortSignal | undefined): Promise<void> {
    const { store, clock, consumers, virtualHost } = this.#watched;
    if (virtualHost === undefined || clock.now() < this.#recordedAt + RECORD_EVERY_MS) return;
    const lives = consumers.map(({ queue, doneTtlMs, stepTtlMs }): [string, number] => {
      return [queue, Math.max(doneTtlMs, stepTtlMs) + 2 * RECORD_EVERY_MS];
    });
    if (store.startRelay) lives.push([OUTBOX, OUTBOX_RECORD_TTL_MS]);
    for (const [queue, ttlMs] of lives) {
      while (!(await recordVirtualHost(store, queue, virtualHost, ttlMs))) {
        if (!(await sleep(clock, backoffMs(0), signal))) return;
      }
    }
    this.#recordedAt = clock.now();
  }
}
