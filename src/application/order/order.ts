import { patienceOf } from "../consumer/consumer.ts";
import { WAIT_MS } from "../consumer/topology.ts";
import { hasCode, ignore, OncehopError } from "../errors.ts";
import { andThen } from "../events/read-event.ts";
import type { Flow } from "../flow/flow.ts";
import { type Alarm, manyWaiters, sleep, within } from "../ports/clock.ts";
import type { Fate } from "../ports/observer.ts";
import { MAX_DEFERRED_MS, type RetryLater } from "../retry-later.ts";
import { ABANDONED, type Outcome } from "../worker/fate.ts";
import type { Arrival, Job } from "../worker/read.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import { holdSetOf, readHolds } from "./holds.ts";
import { Lines, type Turn } from "./lines.ts";
import { Tenure } from "./tenure.ts";

type Found = Job | Outcome;
type Read = (arrival: Arrival) => Found | Promise<Found>;

/** One delivery, from its arrival until it is settled. */
export interface Ticket {
  readonly arrival: Arrival;
  /** Set while it is being read, or waits for earlier deliveries to be. */
  isUnsorted: boolean;
  /** Puts it in its line, once every earlier delivery is in its own. */
  join: (() => void) | undefined;
  turn: Turn | undefined;
}

/** What outlasts a subscription: since when each message has been asking to be read later. */
export type Unread = Map<string, number>;

/** Keeps the order of each key among the deliveries of one subscription, from its first to its end. */
export class Order {
  readonly #runtime: ConsumerRuntime;
  readonly #flow: Flow;
  readonly #unread: Unread;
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
    unread: Unread,
    onBroken: (reason: Error) => void,
  ) {
    const { store, consumer, clock, storeWatch, deadline } = (this.#runtime = runtime);
    this.#flow = flow;
    this.#unread = unread;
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
    const { order } = arrival.history;
    if (order && lines.has(order.key, order.event)) {
      const turn = (ticket.turn = lines.join(order.key, order.event, arrival.history));
      this.#sort(ticket);
      return andThen(lines.wait(turn), (outcome) => outcome ?? read(arrival));
    }
    return andThen(this.#readInPlace(arrival, read), (found) =>
      "kind" in found ? found : this.#join(ticket, found),
    );
  }

  #join(ticket: Ticket, job: Job): Found | Promise<Found> {
    const { history, storeKey: event, orderKey: key = "" } = job;
    const join = (): Found | Promise<Found> => {
      if (this.#ending.signal.aborted) return ABANDONED;
      history.order = { key, event };
      const waiting = this.#lines!.wait((ticket.turn = this.#lines!.join(key, event, history)));
      history.eventId = job.event.id;
      return waiting ? waiting.then((outcome) => outcome ?? job) : job;
    };
    const isNext = this.#arrivals[0] === ticket || this.#ending.signal.aborted;
    const found = isNext
      ? join()
      : new Promise<Found>((resolve) => (ticket.join = () => resolve(join())));
    this.#sort(ticket);
    return found;
  }

  /** Says that the delivery's key is known or never will be, and lets those behind it go on. */
  #sort(ticket: Ticket): void {
    ticket.isUnsorted = false;
    while (this.#arrivals[0]?.isUnsorted === false) this.#arrivals.shift()!.join?.();
  }

  /** A message that cannot be read yet may be of any key, so it must not leave the window. */
  #readInPlace(arrival: Arrival, read: Read): Found | Promise<Found> {
    const onFound = (found: Found): Found | Promise<Found> =>
      "kind" in found && (found.kind === "busy" || found.kind === "interrupted")
        ? this.#readLater(arrival, read, WAIT_MS, found)
        : found;
    const onError = (error: unknown): Promise<Found> => {
      if (!hasCode(error, "RETRY_LATER")) throw error;
      const ms = Math.min(Math.max((error as RetryLater).ms, WAIT_MS), MAX_DEFERRED_MS);
      return this.#readLater(arrival, read, ms, { kind: "failed", error });
    };
    try {
      const reading = read(arrival);
      return reading instanceof Promise ? reading.then(onFound, onError) : reading;
    } catch (error) {
      return onError(error);
    }
  }

  async #readLater(arrival: Arrival, read: Read, ms: number, outcome: Outcome): Promise<Found> {
    const { clock } = this.#runtime;
    const { delivery, history } = arrival;
    const name = `${delivery.messageId} ${delivery.body.length}`;
    const since = this.#unread.get(name) ?? clock.now();
    if (clock.now() + ms - since > MAX_DEFERRED_MS) {
      this.#unread.delete(name);
      history.deferredMs = MAX_DEFERRED_MS + 1;
      return outcome;
    }
    this.#unread.set(name, since);
    // All behind it wait too, which is how operators learn of it.
    if (outcome.kind === "failed") this.#flow.queue.retryLater(ms);
    if (!(await sleep(clock, ms, this.#ending.signal, "flow"))) return ABANDONED;
    const found = await this.#readInPlace(arrival, read);
    if (found !== ABANDONED) this.#unread.delete(name);
    return found;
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
