import { patienceOf } from "../consumer/consumer.ts";
import { ignore, OncehopError } from "../errors.ts";
import { andThen } from "../events/read-event.ts";
import type { Flow } from "../flow/flow.ts";
import { type Alarm, manyWaiters, within } from "../ports/clock.ts";
import type { Fate } from "../ports/observer.ts";
import { ABANDONED, type Outcome } from "../worker/fate.ts";
import type { Arrival } from "../worker/read.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import { holdSetOf, readHolds } from "./holds.ts";
import { Lines, type Turn } from "./lines.ts";
import type { Found, Read, ReadingInPlace } from "./reading-in-place.ts";
import { Tenure } from "./tenure.ts";

/** One delivery, from its arrival until it is settled. */
export interface Ticket {
  readonly arrival: Arrival;
  /** Set while it is being read, or waits for earlier deliveries to be. */
  isUnsorted: boolean;
  /** Puts it in its line, once every earlier delivery is in its own. */
  join: (() => void) | undefined;
  turn: Turn | undefined;
}

/** Keeps the order of each key among the deliveries of one subscription, from its first to its end. */
export class Order {
  readonly #runtime: ConsumerRuntime;
  readonly #flow: Flow;
  readonly #inPlace: ReadingInPlace;
  readonly #onBroken: (reason: Error) => void;
  readonly #tenure: Tenure;
  readonly #loading: Promise<unknown>;
  /** Aborts when no more events may start. */
  readonly #ending = manyWaiters(new AbortController());
  readonly #closing = new AbortController();
  /** In the order of arrival. Only the first that is unsorted keeps the others from their lines. */
  readonly #arrivals: Ticket[] = [];
  /** Those that have had to wait, each with whether it was waiting at the last look. */
  readonly #waiting = new Map<Ticket, boolean>();
  #lines: Lines | undefined;
  #alarm: Alarm | undefined;

  /** After `onBroken`, the subscription must be ended, so that all it holds goes back in order. */
  constructor(
    runtime: ConsumerRuntime,
    flow: Flow,
    inPlace: ReadingInPlace,
    onBroken: (reason: Error) => void,
  ) {
    const { store, consumer, clock, storeWatch, deadline } = (this.#runtime = runtime);
    this.#flow = flow;
    this.#inPlace = inPlace;
    this.#onBroken = onBroken;
    const holdSet = holdSetOf(store, consumer.queue);
    const patience = AbortSignal.any([deadline, this.#closing.signal]);
    const insist = <T>(call: () => Promise<T>): Promise<T> =>
      storeWatch.insist(call, patience, Infinity);
    const onLost = (): void => this.#break("another worker or an operator has changed its order");
    const tenure = (this.#tenure = new Tenure({ ...holdSet, clock, insist, onLost }));
    const load = async (): Promise<void> => {
      if (!(await tenure.take(this.#ending.signal))) return;
      const holds = await insist(() => readHolds(holdSet));
      if (this.#ending.signal.aborted) return;
      this.#lines = new Lines(runtime, tenure, holds);
      flow.follow(tenure);
    };
    this.#loading = load().catch(onLost);
  }

  get heldKeys(): number {
    return this.#lines?.heldKeys ?? 0;
  }

  /** Fixes a delivery's place. It must be called before anything that takes time. */
  arrive(arrival: Arrival): Ticket {
    const ticket = { arrival, isUnsorted: true, join: undefined, turn: undefined };
    this.#arrivals.push(ticket);
    return ticket;
  }

  /** Reads the delivery. Gives its job once it is its turn, or else an outcome. */
  admit(ticket: Ticket, read: Read): Found | Promise<Found> {
    const found = this.#admit(ticket, read);
    if (!(found instanceof Promise)) return found;
    this.#waiting.set(ticket, false);
    this.#alarm ??= this.#watchWaiting();
    return found.finally(() => this.#waiting.delete(ticket));
  }

  /** Resolves to false if the message must stay in its queue. */
  beforeSettling(ticket: Ticket, fate: Fate, { handlerMs }: Outcome): true | Promise<boolean> {
    this.#checkFate(fate);
    this.#sort(ticket);
    const { turn } = ticket;
    const mayLeave = !turn || this.#lines!.beforeSettling(turn, fate, handlerMs !== undefined);
    // A stop does not wait for the store on behalf of an event that has not run.
    if (mayLeave === true || handlerMs !== undefined) return mayLeave;
    return within(this.#runtime.clock, Infinity, mayLeave, () => false, this.#ending.signal);
  }

  afterSettling(ticket: Ticket, fate: Fate): void {
    this.#checkFate(fate);
    if (ticket.turn && !isGivenBack(fate)) this.#lines!.afterSettling(ticket.turn, fate);
  }

  /** Starts nothing more. */
  end(): void {
    this.#ending.abort();
    this.#alarm?.cancel();
    this.#lines?.close();
    for (const { join } of this.#arrivals.splice(0)) join?.();
  }

  /** Hands over to the next worker. All its deliveries must have ended. */
  async close(): Promise<void> {
    await this.#tenure.release();
    this.#closing.abort();
    this.#flow.unfollow(this.#tenure);
  }

  #admit(ticket: Ticket, read: Read): Found | Promise<Found> {
    const { signal } = this.#ending;
    if (signal.aborted) return ABANDONED;
    const lines = this.#lines;
    if (!lines || !this.#tenure.check()) {
      const ready = lines ? this.#tenure.write() : this.#loading;
      const again = (): Found | Promise<Found> => this.#admit(ticket, read);
      return within(this.#runtime.clock, Infinity, ready, ignore, signal).then(again);
    }

    // A copy names its place, so it is read only when its turn has come.
    const { arrival } = ticket;
    const { history } = arrival;
    if (history.order && lines.has(history.order.key, history.order.event)) {
      return andThen(this.#join(ticket), (outcome) => outcome ?? read(arrival));
    }
    return andThen(this.#inPlace.read(arrival, read, signal), (found) => {
      if ("kind" in found) return found;
      history.order = { key: found.orderKey!, event: found.storeKey };
      history.eventId = found.event.id;
      return andThen(this.#join(ticket), (outcome) => outcome ?? found);
    });
  }

  /** Gives undefined once it is the delivery's turn. */
  #join(ticket: Ticket): Outcome | undefined | Promise<Outcome | undefined> {
    const { history } = ticket.arrival;
    const { signal } = this.#ending;
    const join = (): Outcome | undefined | Promise<Outcome | undefined> =>
      signal.aborted ? ABANDONED : this.#lines!.wait((ticket.turn = this.#lines!.join(history)));
    const joined =
      this.#arrivals[0] === ticket || signal.aborted
        ? join()
        : new Promise<Outcome | undefined>((resolve) => (ticket.join = () => resolve(join())));
    this.#sort(ticket);
    return joined;
  }

  /** Says that the delivery's key is known or never will be, and lets those behind it go on. */
  #sort(ticket: Ticket): void {
    ticket.isUnsorted = false;
    while (this.#arrivals[0]?.isUnsorted === false) this.#arrivals.shift()!.join?.();
  }

  /** The broker takes everything back at its consumer timeout, while handlers are still running. */
  #watchWaiting(): Alarm {
    const { clock, consumer } = this.#runtime;
    const look = (): void => {
      if ([...this.#waiting.values()].includes(true))
        return this.#break("an event has waited too long");
      for (const ticket of this.#waiting.keys()) this.#waiting.set(ticket, true);
      this.#alarm = this.#waiting.size > 0 ? this.#watchWaiting() : undefined;
    };
    return clock.after(patienceOf(consumer), look, "flow");
  }

  #checkFate(fate: Fate): void {
    if (isGivenBack(fate)) this.#break("an event must go back to the queue");
  }

  #break(why: string): void {
    if (this.#ending.signal.aborted) return;
    this.end();
    this.#onBroken(new OncehopError("UNAVAILABLE", `the queue is subscribed to afresh: ${why}`));
  }
}

/** One that has an error cannot be moved at all, and stays in the window. */
function isGivenBack(fate: Fate): boolean {
  return fate.type === "abandoned" && fate.error === undefined;
}
