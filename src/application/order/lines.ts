// An event waits for its turn in the window if that is near. If not, its place is stored and it goes
// to a delay queue until about then. Copies come back in any order, and the stored places sort them.
//
// No event leaves the window unfinished before it, and all ahead of it, are stored. So a worker that
// takes over finds each key's order in the store, followed by what the queue redelivers.

import { delaysOf, WAIT_MS } from "../consumer/topology.ts";
import { quote } from "../error-text.ts";
import { OncehopError } from "../errors.ts";
import type { Alarm } from "../ports/clock.ts";
import type { Fate } from "../ports/observer.ts";
import { ABANDONED, type Outcome } from "../worker/fate.ts";
import type { History } from "../worker/history.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import { idIn, memberOf, nameOf, type StoredHold } from "./holds.ts";
import { Line, type Place } from "./line.ts";
import type { Tenure } from "./tenure.ts";

/** One delivery in its key's line. */
export interface Turn {
  readonly history: History;
  readonly line: Line<Turn>;
  readonly place: Place<Turn>;
  /** Ends its wait: with undefined if it is to run. */
  resolve: ((outcome: Outcome | undefined) => void) | undefined;
}

/** The share of the window in which events of held keys may wait. */
const WAITING_SHARE = 3 / 4;
/** A wait up to this long is short. It covers a trip through the shortest delay queue. */
const SHORT_MS = 2500;
const LONGEST_GUESS_MS = 60_000;
const REVIEW_EVERY_MS = 500;
/** A first event is overdue once a message that was due this much later than it has come. */
const OVERDUE_MS = 60_000;

/** Every key that has an unfinished event, on the active worker. */
export class Lines {
  /** How many keys have events in the store. */
  heldKeys = 0;
  readonly #runtime: ConsumerRuntime;
  readonly #tenure: Tenure;
  readonly #lines = new Map<string, Line<Turn>>();
  readonly #waiting = new Set<Turn>();
  /** Those of `#waiting` that count against `#capacity`. */
  readonly #kept = new Set<Turn>();
  readonly #capacity: number;
  /** By then, every copy that an earlier worker made is due. */
  readonly #allDueAt: number;
  #lastScore = 0;
  #alarm: Alarm | undefined;
  #isClosed = false;

  constructor(runtime: ConsumerRuntime, tenure: Tenure, holds: Map<string, StoredHold[]>) {
    const { consumer, clock } = (this.#runtime = runtime);
    this.#tenure = tenure;
    this.#capacity = Math.floor(consumer.prefetch! * WAITING_SHARE);
    this.#allDueAt = holds.size > 0 ? clock.epochMs() + delaysOf(consumer).at(-1)! : 0;
    for (const [key, events] of holds) {
      const line = new Line<Turn>(key);
      for (const { event, dueAt, member } of events) {
        const place = Object.assign(line.append(event), { score: member.score, dueAt });
        line.storeThrough(place);
        this.#lastScore = Math.max(this.#lastScore, member.score);
      }
      line.isParked = events[0]!.isParked === true;
      line.movedAt = clock.epochMs();
      this.#lines.set(key, line);
    }
    this.heldKeys = holds.size;
  }

  has(key: string, event: string): boolean {
    return this.#lines.get(key)?.find(event) !== undefined;
  }

  /** Puts a delivery at its event's place, or at the end of its key's line. */
  join(history: History): Turn {
    const { key, event } = history.order!;
    let line = this.#lines.get(key);
    if (!line) this.#lines.set(key, (line = new Line(key)));
    const place = line.find(event) ?? line.append(event);
    const turn: Turn = { history, line, place, resolve: undefined };
    line.arrive(place, turn);
    this.#proceed(line);
    return turn;
  }

  /** Gives undefined when the delivery is to run, and an outcome if it must leave the window instead. */
  wait(turn: Turn): undefined | Promise<Outcome | undefined> {
    if (turn.line.current === turn) return undefined;
    return new Promise((resolve) => {
      turn.resolve = resolve;
      this.#waiting.add(turn);
      this.#alarm ??= this.#reviewLater();
      this.#review(turn);
    });
  }

  /** Stores what must be stored before the message may leave its queue. False means that it may not. */
  beforeSettling(turn: Turn, fate: Fate, hasRun: boolean): true | Promise<boolean> {
    const { line, place } = turn;
    if (fate.type === "abandoned") return true;
    if (line.current === turn && !isUnfinished(fate, hasRun && place.score !== undefined)) {
      line.leave(place, turn);
      return this.#finish(line);
    }
    this.#expectBack(turn, fate);
    if (line.current === turn) {
      this.#store(line, place);
      this.#note(line, place);
    }
    return this.#tenure.flush();
  }

  /** Lets the line react to a first event that has left unfinished. */
  afterSettling(turn: Turn, fate: Fate): void {
    const { line, place } = turn;
    // Again, since the store or the broker may have held the copy up.
    this.#expectBack(turn, fate);
    if (line.current !== turn) return;
    line.leave(place, turn);
    const isBack = fate.type === "retried" || fate.type === "postponed";
    if (!isBack && place.turns.length === 0) this.#onParked(line);
    this.#proceed(line);
    for (const waiter of [...this.#waiting]) if (waiter.line === line) this.#review(waiter);
  }

  /** Lets nothing more through. What is running can still be settled. */
  close(): void {
    this.#isClosed = true;
    this.#alarm?.cancel();
    for (const turn of this.#waiting) this.#endWait(turn, ABANDONED);
  }

  #expectBack({ line, place }: Turn, fate: Fate): void {
    if (fate.type !== "retried" && fate.type !== "postponed") return void (place.dueAt = undefined);
    const now = this.#runtime.clock.epochMs();
    const waitMs = (fate.type === "postponed" && fate.askedMs) || fate.delayMs;
    place.dueAt = now + waitMs;
    if (line.current?.place !== place) return;
    // After many short waits, the next is unlikely to be the last.
    const backoffMs = Math.min((now - (line.failingSince ??= now)) / 4, LONGEST_GUESS_MS);
    line.backoffMs = backoffMs > waitMs ? backoffMs : 0;
  }

  #proceed(line: Line<Turn>): void {
    const turn = line.first?.turns[0];
    if (!turn || line.current || this.#isClosed) return;
    line.current = turn;
    line.isParked = false;
    if (line.isHeld) line.movedAt = this.#runtime.clock.epochMs();
    if (turn.resolve) this.#endWait(turn, undefined);
  }

  /** Moves past the first event, unless a duplicate of it is still to be settled. */
  #finish(line: Line<Turn>): true | Promise<boolean> {
    const place = line.first!;
    const isStored = place.score !== undefined && place.turns.length === 0;
    if (isStored) {
      // One slow run says little of the next, so the estimate rises by at most a quarter.
      const ms = Math.min(this.#runtime.clock.epochMs() - line.movedAt, 2 * line.paceMs + 1);
      line.paceMs += (ms - line.paceMs) / 4;
      line.movedAt = this.#runtime.clock.epochMs();
      this.#tenure.note(nameOf({ key: line.key, event: place.event }), undefined);
    }
    if (place.turns.length === 0) line.shift();
    if (isStored && !line.isHeld) this.heldKeys--;
    if (line.first) this.#proceed(line);
    else this.#lines.delete(line.key);
    // The ack waits for this, so that a stored place always has a message.
    return isStored ? this.#tenure.write() : true;
  }

  #onParked(line: Line<Turn>): void {
    if (this.#runtime.consumer.onParked === "continue") return void this.#finish(line);
    line.isParked = true;
    // It tells this parking from an earlier one, which an operator may be undoing.
    line.first!.dueAt = this.#runtime.clock.epochMs();
    this.#note(line, line.first!);
    void this.#tenure.write();
  }

  /** Decides whether a delivery that waits stays in the window. */
  #review(turn: Turn): void {
    const { line, place, history } = turn;
    this.#kept.delete(turn);
    if (!turn.resolve || !line.isHeld || place === line.first) return;
    if (this.#isOverdue(line, history.notBefore)) {
      const message = `the event ${quote(idIn(line.first!.event))} has not come back, and counts as parked`;
      this.#runtime.report({ type: "warning", message });
      this.#onParked(line);
      return this.#review(turn);
    }
    if (line.isParked) {
      const message = `it is behind ${quote(idIn(line.first!.event))}, which is parked or lost`;
      return this.#leave(turn, { kind: "blocked", error: new OncehopError("BLOCKED", message) });
    }

    const rank = line.rankOf(place);
    const isUnbroken = line.isUnbrokenTo(place);
    const firstInMs = this.#firstInMs(line);
    if (isUnbroken && firstInMs + rank * line.paceMs < SHORT_MS / 2) return;
    const hasRoom = rank <= this.#capacity && this.#kept.size < this.#capacity;
    if (hasRoom && (isUnbroken || firstInMs < SHORT_MS)) return void this.#kept.add(turn);
    // Each trip through a delay queue lets about `#capacity` events be sorted, and takes a second.
    // An event that is back early costs a hop, and one that is late stops its line.
    const paceMs = Math.max(line.paceMs / 4, WAIT_MS / 2 / Math.max(this.#capacity, 1));
    this.#leave(turn, { kind: "held", waitMs: firstInMs + rank * paceMs });
  }

  /** A guess at when the first event will be done. One that is late may well be as late again. */
  #firstInMs({ first, current, movedAt, backoffMs }: Line<Turn>): number {
    const inMs =
      Math.max(current ? 0 : (first!.dueAt ?? 0), movedAt) - this.#runtime.clock.epochMs();
    return Math.max(
      backoffMs,
      inMs >= 0 ? inMs : Math.min(-inMs, LONGEST_GUESS_MS / (current ? 1 : 6)),
    );
  }

  /** The queue is first in, first out, so a message that was due at `drainedTo` came after all before it. */
  #isOverdue({ first, current, isParked, movedAt }: Line<Turn>, drainedTo: number): boolean {
    const dueAt = Math.max(first!.dueAt ?? movedAt, this.#allDueAt);
    return !current && !isParked && drainedTo > dueAt + OVERDUE_MS;
  }

  #reviewLater(): Alarm {
    const reviewAll = (): void => {
      for (const turn of [...this.#waiting]) this.#review(turn);
      this.#alarm = this.#waiting.size > 0 ? this.#reviewLater() : undefined;
    };
    return this.#runtime.clock.after(REVIEW_EVERY_MS, reviewAll, "flow");
  }

  #leave(turn: Turn, outcome: Outcome): void {
    this.#store(turn.line, turn.place);
    turn.line.leave(turn.place, turn);
    this.#endWait(turn, outcome);
  }

  #endWait(turn: Turn, outcome: Outcome | undefined): void {
    this.#waiting.delete(turn);
    this.#kept.delete(turn);
    turn.resolve!(outcome);
    turn.resolve = undefined;
  }

  #store(line: Line<Turn>, last: Place<Turn>): void {
    if (!line.isHeld) {
      this.heldKeys++;
      line.movedAt = this.#runtime.clock.epochMs();
    }
    for (const place of line.storeThrough(last)) {
      place.score = ++this.#lastScore;
      this.#note(line, place);
    }
  }

  #note({ key, first, isParked }: Line<Turn>, place: Place<Turn>): void {
    const state = place === first && { dueAt: place.dueAt, isParked: isParked || undefined };
    const member = memberOf({ key, event: place.event, ...state }, place.score!);
    this.#tenure.note(member.name, member);
  }
}

/** A conflict holds no key. But one with a recorded step shares its place with the event that recorded it. */
function isUnfinished(fate: Fate, mayShareItsPlace: boolean): boolean {
  if (fate.type === "parked") return fate.reason !== "conflict" || mayShareItsPlace;
  return fate.type === "retried" || fate.type === "postponed";
}
