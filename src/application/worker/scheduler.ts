// The scheduler decides when each of a consumer's events may start. An event waits here with no lease,
// connection or transaction. It is claimed when a slot is free or about to be, and its flow has room.
//
//   waiting --claim--> claimed --slot--> running --handler returns--> finishing (its marker)

import { keepsOrder, patienceOf } from "../consumer/consumer.ts";
import { Flow } from "../flow/flow.ts";
import { Lease, type LeaseTerms } from "../guard/lease.ts";
import { type Alarm, sleep } from "../ports/clock.ts";
import { ABANDONED, BUSY, type Outcome, refusalOf, REFUSED } from "./fate.ts";
import { MemoryBudget } from "./memory-budget.ts";
import type { Arrival } from "./read.ts";
import type { ConsumerRuntime } from "./runtime.ts";
import type { Executor, Task } from "./task.ts";

interface Entry {
  readonly task: Task;
  readonly executor: Executor<Task>;
  readonly resolve: (outcome: Outcome | Promise<Outcome>) => void;
  lease: Lease | undefined;
  holdsSlot: boolean;
  /** How often its claim has been answered "busy". */
  looks: number;
  /** It was waiting already at the last look for those that have waited too long. */
  isOld: boolean;
}

/** Events are claimed as far ahead as the slots will get through in this time, to hide the round trip. */
const CLAIM_AHEAD_MS = 10;
const MAX_CLAIMED_AHEAD = 512;
/** A claim that has waited this long for its slot is given up, and made again later. */
const STALE_CLAIM_MS = 1000;
/** How long the store may refuse one claim, while it works for others, before the event is postponed. */
const CLAIM_PATIENCE_MS = 1000;

/** After this long without a turn of the event loop, markers and renewals go out before any start. */
const MAX_TURN_MS = 10;

/** A duplicate often arrives while its original is running, and that is usually soon over. */
const LOOK_AGAIN_MS = [5, 20, 75];
const LOOK_AGAIN_IN_ORDER_MS = 200;

export class Scheduler {
  readonly memory: MemoryBudget;
  readonly flow: Flow;
  readonly #runtime: ConsumerRuntime;
  readonly #terms: LeaseTerms;
  readonly #waiting: Entry[] = [];
  readonly #claimed: Entry[] = [];
  #claiming = 0;
  #running = 0;
  #finishing = 0;
  #sleeping = 0;
  #isAlone = false;
  #isAdvancing = false;
  /** A moving average. It stays infinite on a store whose every claim holds a connection. */
  #handlerMs = Infinity;
  #turnBeganAt: number | undefined;
  #staleAlarm: Alarm | undefined;
  #ageAlarm: Alarm | undefined;

  /** `onFlow` is called whenever the flow's state may have changed. */
  constructor(runtime: ConsumerRuntime, onFlow: () => void) {
    const { store, clock, consumer, consumerCount: among } = (this.#runtime = runtime);
    const { queue, leaseMs, doneTtlMs } = consumer;
    this.#terms = { store, clock, leaseMs, doneTtlMs, consumer: { queue, among } };
    this.memory = new MemoryBudget(among);
    this.flow = new Flow(
      runtime,
      () => this.#claimed.length,
      () => (onFlow(), this.#advance()),
    );
  }

  /** How many tasks are in hand and have not started. */
  get backlog(): number {
    return this.#waiting.length + this.#claiming + this.#claimed.length;
  }

  /** Executes the task in its turn, or says why not. */
  run<T extends Task>(task: T, executor: Executor<T>): Promise<Outcome> {
    return new Promise((resolve) => {
      const entry = {
        task,
        executor,
        resolve,
        lease: undefined,
        holdsSlot: false,
        looks: 0,
        isOld: false,
      };
      if (task.signal.aborted) resolve(ABANDONED);
      else if (task.alone) this.#waiting.unshift(entry);
      else this.#waiting.push(entry);
      this.#advance();
    });
  }

  /** Refuses the task, if it is first in line and only its flow keeps it waiting. */
  withdraw(task: Task): void {
    if (this.#waiting[0]?.task === task && this.flow.room <= 0)
      this.#waiting.shift()!.resolve(REFUSED);
  }

  /** Abandons everything that has not started. */
  dismiss(): void {
    this.memory.dismiss();
    this.#ageAlarm &&= void this.#ageAlarm.cancel();
    for (const entry of [...this.#claimed.splice(0), ...this.#waiting.splice(0)]) abandon(entry);
    this.#advance();
  }

  /** Starts and claims whatever may be. Everything that changes the counts ends by calling this. */
  #advance(): void {
    if (this.#isAdvancing) return;
    this.#isAdvancing = true;
    const { concurrency } = this.#runtime.consumer;
    while (this.#claimed.length > 0 && this.#running < concurrency && !this.#mustYield()) {
      this.#start(this.#claimed.shift()!);
    }
    while (this.#waiting.length > 0 && this.#mayClaim(this.#waiting[0]!.task)) {
      void this.#claim(this.#waiting.shift()!);
    }
    this.#watchClaimed();
    this.#watchWaiting();
    this.#isAdvancing = false;
  }

  #mayClaim({ alone }: Task): boolean {
    const unstarted = this.#claiming + this.#claimed.length;
    if (unstarted >= this.flow.room) return false;
    const admitted = unstarted + this.#running;
    if (alone || this.#isAlone) return admitted + this.#finishing === 0;
    const { concurrency } = this.#runtime.consumer;
    const ahead = Math.min((concurrency * CLAIM_AHEAD_MS) / this.#handlerMs, MAX_CLAIMED_AHEAD);
    return admitted + 1 <= concurrency + ahead;
  }

  async #claim(entry: Entry): Promise<void> {
    const { storeWatch } = this.#runtime;
    const { storeKey, fingerprint, leaseMs, alone = false, batch, signal } = entry.task;
    if (isUnwanted(entry.task)) return abandon(entry);
    const lease = new Lease(
      leaseMs
        ? { ...this.#terms, leaseMs }
        : batch
          ? { ...this.#terms, store: batch }
          : this.#terms,
      storeKey,
      batch ? undefined : fingerprint,
    );
    this.#isAlone = alone;
    this.#claiming++;
    try {
      const state = await storeWatch.insist(() => lease.claim(), signal, CLAIM_PATIENCE_MS);
      if (state === "claimed") {
        entry.lease = lease;
        this.#claimed.push(entry);
      } else if (state === "busy") void this.#lookAgain(entry);
      else entry.resolve(refusalOf(state));
    } catch (error) {
      entry.resolve(signal.aborted ? ABANDONED : { kind: "interrupted", error });
    }
    this.#claiming--;
    this.#advance();
  }

  /** A busy event holds no slot. It soon leaves the window too, unless that would break the order. */
  async #lookAgain(entry: Entry): Promise<void> {
    const { clock, consumer } = this.#runtime;
    const isCrowded = entry.looks > 0 && this.#sleeping >= consumer.concurrency / 4;
    let ms = isCrowded ? undefined : LOOK_AGAIN_MS[entry.looks];
    const mayStillBeHeld =
      entry.looks * LOOK_AGAIN_IN_ORDER_MS < consumer.timeoutMs + 2 * consumer.leaseMs;
    if (keepsOrder(consumer) && mayStillBeHeld) ms ??= LOOK_AGAIN_IN_ORDER_MS;
    if (ms === undefined) return entry.resolve(BUSY);
    entry.looks++;
    this.#sleeping++;
    await sleep(clock, ms, entry.task.signal);
    this.#sleeping--;
    this.#putFirst([entry]);
  }

  #start(entry: Entry): void {
    if (isUnwanted(entry.task)) return abandon(entry);
    entry.holdsSlot = true;
    this.#running++;
    entry.executor
      .execute(entry.task, entry.lease!, (ms) => this.#freeSlot(entry, ms))
      .then(
        (outcome) => this.#finish(entry, outcome),
        (error: unknown) => this.#finish(entry, { kind: "failed", error }),
      );
  }

  #freeSlot(entry: Entry, handlerMs?: number): void {
    if (!entry.holdsSlot) return;
    entry.holdsSlot = false;
    this.#running--;
    this.#finishing++;
    if (handlerMs !== undefined && entry.lease!.tx === undefined) {
      const before = this.#handlerMs === Infinity ? handlerMs : this.#handlerMs;
      this.#handlerMs = before + (handlerMs - before) / 16;
    }
    this.#advance();
  }

  #finish(entry: Entry, outcome: Outcome): void {
    this.#freeSlot(entry, outcome.handlerMs);
    this.#finishing--;
    if (outcome === REFUSED) void this.#takeBack(entry);
    else entry.resolve(outcome);
    this.#advance();
  }

  async #takeBack(entry: Entry): Promise<void> {
    const outcome = await this.flow.wait(entry.task);
    if (outcome) entry.resolve(outcome);
    else this.#putFirst([entry]);
  }

  /** The broker takes back all that a worker holds once one message is older than its consumer timeout. */
  #watchWaiting(): void {
    if (this.#ageAlarm || this.#waiting.length === 0) return;
    const { clock, consumer } = this.#runtime;
    // Other windows follow the handlers' pace, or are the user's own choice.
    if (this.flow.room > 0 && !consumer.orderBy && consumer.batchSize === 1) return;
    this.#ageAlarm = clock.after(patienceOf(consumer), () => this.#releaseOld(), "flow");
  }

  #releaseOld(): void {
    // A copy goes to the back of the queue, and a message that is given back keeps its place.
    const outcome: Outcome = keepsOrder(this.#runtime.consumer) ? ABANDONED : { kind: "waited" };
    for (const entry of this.#waiting.splice(0)) {
      if (entry.isOld) entry.resolve(outcome);
      else this.#waiting.push(entry);
      entry.isOld = true;
    }
    this.#ageAlarm = undefined;
    this.#advance();
  }

  /** Handlers that block would otherwise run back to back, while their markers wait to be sent. */
  #mustYield(): boolean {
    const { clock } = this.#runtime;
    if (this.#turnBeganAt !== undefined) return clock.now() - this.#turnBeganAt > MAX_TURN_MS;
    if (!clock.afterIo) return false;
    this.#turnBeganAt = clock.now();
    clock.afterIo(() => {
      this.#turnBeganAt = undefined;
      this.#advance();
    });
    return false;
  }

  /** When handlers turn slow, what was claimed ahead of them must not stay locked to this worker. */
  #watchClaimed(): void {
    if (this.#claimed.length > 0) {
      this.#staleAlarm ??= this.#runtime.clock.after(STALE_CLAIM_MS, () => void this.#unclaim());
    } else if (this.#staleAlarm) {
      this.#staleAlarm.cancel();
      this.#staleAlarm = undefined;
    }
  }

  async #unclaim(): Promise<void> {
    const staleBefore = this.#runtime.clock.now() - STALE_CLAIM_MS;
    const stale = this.#claimed.splice(
      0,
      this.#claimed.findLastIndex(({ lease }) => lease!.claimedAt <= staleBefore) + 1,
    );
    if (stale.length > 0) this.#handlerMs = Infinity;
    this.#staleAlarm = undefined;
    this.#watchClaimed();
    await Promise.all(stale.map(({ lease }) => lease!.release()));
    this.#putFirst(stale);
  }

  #putFirst(entries: readonly Entry[]): void {
    for (const entry of entries.toReversed()) {
      entry.lease = undefined;
      if (isUnwanted(entry.task)) abandon(entry);
      else this.#waiting.unshift(entry);
    }
    this.#advance();
  }
}

function isUnwanted({ signal, delivery }: Arrival): boolean {
  return signal.aborted || !delivery.live;
}

function abandon({ lease, resolve }: Entry): void {
  resolve(lease ? lease.release().then(() => ABANDONED) : ABANDONED);
}
