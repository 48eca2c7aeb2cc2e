// What the store holds for one rate limit: the handler starts that still count against it.
//
// A worker cannot record a start at the very moment of it. So it takes a grant first, which counts as
// if all of it were used at the last moment before it lapses, and later says what it really used. The
// log thus never shows fewer starts, or earlier ones, than there were, whatever becomes of the worker.

import type { RateLimitOptions } from "./flow-options.ts";

/** So many starts count until this time. */
export type Starts = [until: number, count: number];

/** A stored format: see docs/formats.md. Times are the store's. */
export interface RateRecord {
  /** Soonest first. */
  readonly starts: Starts[];
  /** By the grant's id. */
  readonly grants: Record<string, Starts>;
  /** The first turn that no postponed event has booked. */
  readonly nextTurn?: number | undefined;
}

/** Past this `max`, starts are rounded up to this many steps of the window, to keep the record small. */
const STEPS = 200;
/** A grant that nobody has settled this long after it lapsed counts as used. */
const SETTLE_WITHIN_MS = 10_000;
/** Turns are a little further apart than the limit, so that an event which comes late delays no other. */
const TURN_SLACK = 1.03;

/** One rate record, as it stands at the store's time `now`. */
export class StartLog {
  readonly #limit: RateLimitOptions<never>;
  readonly #now: number;
  readonly #starts: Map<number, number>;
  readonly #grants = new Map<string, Starts>();
  #nextTurn: number;

  constructor(record: Partial<RateRecord>, now: number, limit: RateLimitOptions<never>) {
    const { starts = [], grants = {}, nextTurn = 0 } = record;
    this.#limit = limit;
    this.#now = now;
    this.#nextTurn = nextTurn;
    this.#starts = new Map(starts.filter(([until]) => until > now));
    for (const [id, [until, count]] of Object.entries(grants)) {
      if (until - limit.perMs + SETTLE_WITHIN_MS < now) this.#add(until, count);
      else if (until > now) this.#grants.set(id, [until, count]);
    }
  }

  /** All that counts against the limit, soonest to end first. */
  get counted(): Starts[] {
    return [...this.#starts, ...this.#grants.values()].sort(([a], [b]) => a - b);
  }

  /** How many more may start now. It is negative after `max` has been lowered. */
  get room(): number {
    let room = this.#limit.max;
    for (const count of this.#starts.values()) room -= count;
    for (const [, count] of this.#grants.values()) room -= count;
    return room;
  }

  /** Grants as many of `wanted` starts as there is room for, to be made by the time `lapsesAt`. */
  grant(id: string, wanted: number, lapsesAt: number): number {
    // It is there already if the store's answer to an earlier try was lost.
    this.#grants.delete(id);
    const count = Math.max(Math.min(wanted, this.room), 0);
    if (count > 0) this.#grants.set(id, [Math.ceil(lapsesAt) + this.#limit.perMs, count]);
    return count;
  }

  /** Replaces a grant by the starts that were made under it, the last of them at `lastAt`. */
  settle(id: string, used: number, lastAt: number): void {
    if (this.#grants.delete(id) && used > 0) this.#add(lastAt + this.#limit.perMs, used);
  }

  /** Gives an event that must wait a turn of its own, as the time until then. */
  book(longestMs: number): number {
    const { max, perMs } = this.#limit;
    const freesAt = this.room > 0 ? this.#now : this.counted[0]![0];
    const waitMs = Math.min(Math.max(this.#nextTurn, freesAt) - this.#now, longestMs);
    this.#nextTurn = this.#now + waitMs + (TURN_SLACK * perMs) / max;
    return Math.ceil(waitMs);
  }

  toRecord(): { value: RateRecord; expiresAt: number } {
    const value = {
      starts: [...this.#starts].sort(([a], [b]) => a - b),
      grants: Object.fromEntries(this.#grants),
      nextTurn: this.#nextTurn > this.#now ? this.#nextTurn : undefined,
    };
    return { value, expiresAt: Math.max(this.counted.at(-1)?.[0] ?? 0, this.#nextTurn) };
  }

  #add(exactlyUntil: number, count: number): void {
    const { max, perMs } = this.#limit;
    const stepMs = max > STEPS ? Math.ceil(perMs / STEPS) : 1;
    const until = Math.ceil(exactlyUntil / stepMs) * stepMs;
    if (until > this.#now) this.#starts.set(until, (this.#starts.get(until) ?? 0) + count);
  }
}
