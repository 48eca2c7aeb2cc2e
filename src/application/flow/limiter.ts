import { updateRecord } from "../ports/records.ts";
import { MAX_DEFERRED_MS } from "../retry-later.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import type { RateLimitOptions } from "./flow-options.ts";
import { type RateRecord, StartLog, type Starts } from "./start-log.ts";

/** How long a grant can be used for, beyond the time that it takes to get one. */
const USE_WITHIN_MS = 10;
const STORE_PATIENCE_MS = 1000;

/** What the limiters of one consumer share. */
export interface LimiterTerms {
  readonly runtime: ConsumerRuntime;
  readonly limit: RateLimitOptions;
  /** How long the latest grant took to get. */
  askingMs: number;
  /** How many events, besides those that wait for the grant, are about to start. */
  readonly expected: () => number;
  /** The store has answered. `isShort` says that it granted less than was wanted. */
  readonly onAnswer: (isShort: boolean) => void;
}

interface Grant {
  readonly id: string;
  readonly count: number;
  readonly lapsesAt: number;
  /** Added to our time, it gives the latest that the store's can be. */
  readonly offsetMs: number;
  used: number;
  lastUsedAt: number;
}

/** One worker's side of one rate record. It asks for grants, for many events at once. */
export class Limiter {
  /** The events that wait for the next grant. */
  waiting = 0;
  /** The call to the store that is under way. */
  asking: Promise<void> | undefined;
  readonly #terms: LimiterTerms;
  readonly #key: string;
  readonly #bookings: { waitMs?: number }[] = [];
  #grant: Grant | undefined;
  /** The room that the store last showed, and when more comes free, in our own time. */
  #room: number;
  #counted: Starts[] = [];

  constructor(terms: LimiterTerms, key: string) {
    this.#terms = terms;
    this.#key = key;
    this.#room = terms.limit.max;
  }

  /** How many starts may be possible now. Other workers may have taken them since. */
  get room(): number {
    const now = this.#terms.runtime.clock.now();
    while (this.#counted.length > 0 && this.#counted[0]![0] <= now)
      this.#room += this.#counted.shift()![1];
    if (!this.#grant) return Math.max(this.#room, 0);
    // Settling a grant can make room, so one more event may always ask.
    return Math.max(this.#room + this.#grant.count - this.#grant.used, 1);
  }

  /** While there is no room: when there will be more. */
  get freesAt(): number {
    return this.#counted[0]?.[0] ?? 0;
  }

  /** Uses one start of the grant, if it has one left and has not lapsed. */
  take(): boolean {
    const grant = this.#grant;
    const now = this.#terms.runtime.clock.now();
    if (!grant || grant.used === grant.count || now >= grant.lapsesAt || this.asking) return false;
    grant.used++;
    grant.lastUsedAt = now;
    return true;
  }

  /** Settles the last grant and asks for the next. Rejects if the store works, but not for this. */
  ask(): Promise<void> {
    const { storeWatch, deadline } = this.#terms.runtime;
    return (this.asking ??= storeWatch
      .insist(this.#updater(crypto.randomUUID().slice(-12)), deadline, STORE_PATIENCE_MS)
      .finally(() => (this.asking = undefined))
      .then(this.#terms.onAnswer));
  }

  /** Books a turn for an event that must leave the window, and gives the time until then. */
  async book(): Promise<number> {
    const booking: { waitMs?: number } = {};
    this.#bookings.push(booking);
    while (booking.waitMs === undefined) await this.ask();
    return booking.waitMs;
  }

  #updater(id: string): () => Promise<boolean> {
    const { runtime, limit, expected } = this.#terms;
    const { store, clock, consumer } = runtime;
    // A duplicate that waits must be back before its original's marker expires.
    const longestMs = Math.min(MAX_DEFERRED_MS, consumer.doneTtlMs / 2);
    // It outlasts the events that stop waiting, or a store that takes no writes would seem to be back.
    let wanted = 0;
    return async () => {
      const last = this.#grant;
      let askedAt = clock.now();
      let adopt!: () => boolean;
      await updateRecord<RateRecord>(store.records!, this.#key, (record, storeNow) => {
        // The store read its clock at some moment from `from` to `to`.
        const [from, to] = [askedAt, (askedAt = clock.now())];
        const lastsMs = 2 * Math.max(this.#terms.askingMs, to - from) + USE_WITHIN_MS;
        const log = new StartLog(record, storeNow, limit);
        if (last) log.settle(last.id, last.used, last.lastUsedAt + last.offsetMs);
        wanted = Math.max(wanted, this.waiting && this.waiting + expected());
        const count = log.grant(id, wanted, storeNow + lastsMs);
        const waitsMs = this.#bookings.map(() => log.book(longestMs));
        adopt = () => {
          const [lapsesAt, offsetMs] = [from + lastsMs, storeNow - from];
          this.#grant = count
            ? { id, count, lapsesAt, offsetMs, used: 0, lastUsedAt: 0 }
            : undefined;
          this.#room = log.room;
          this.#counted = log.counted.map(([until, starts]) => [to + until - storeNow, starts]);
          this.#bookings.splice(0, waitsMs.length).forEach((each, i) => (each.waitMs = waitsMs[i]));
          if (count > 0) this.#terms.askingMs = clock.now() - from;
          return count < wanted;
        };
        return last || count > 0 || waitsMs.length > 0 ? log.toRecord() : undefined;
      });
      return adopt();
    };
  }
}
