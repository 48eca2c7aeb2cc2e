import { Bag, type InBag } from "../bag.ts";
import { type BatchRun, callBatch } from "../batch/batch-call.ts";
import { sendFollowUps } from "../effects/follow-ups.ts";
import { describeError } from "../error-text.ts";
import { ignore, OncehopError, PermanentError } from "../errors.ts";
import { type Guarded, type Result, runClaimed } from "../guard/guard.ts";
import { BLOCKED_MS, type Lease } from "../guard/lease.ts";
import type { OutgoingMessage } from "../ports/broker.ts";
import type { Alarm } from "../ports/clock.ts";
import { EventRun } from "./event-run.ts";
import type { Outcome } from "./fate.ts";
import type { Job } from "./read.ts";
import type { ConsumerRuntime } from "./runtime.ts";
import type { Call, Executor, FreeSlot } from "./task.ts";

/** Runs one consumer's handlers, and cuts off those that are still running at the shutdown deadline. */
export class Runner implements Executor<Call> {
  readonly runtime: ConsumerRuntime;
  /** The runs whose handlers have not returned. */
  readonly awaited = new Bag<Run>();
  /** The latest run's token, if no other was going on when it started. */
  soleRun: string | undefined;
  readonly now = (): Date => new Date(this.runtime.clock.epochMs());

  constructor(runtime: ConsumerRuntime) {
    this.runtime = runtime;
    runtime.deadline.addEventListener("abort", () => {
      const reason = new OncehopError("SHUTDOWN", "the worker's shutdown deadline has passed");
      for (const run of [...this.awaited.members]) run.cutOff(reason);
    });
  }

  execute(call: Call, lease: Lease, freeSlot: FreeSlot): Promise<Outcome> {
    return new Run(this, call, lease, freeSlot).start();
  }
}

/** One call of a handler under a claimed lease, for one event or a batch: its timeout and its effects. */
class Run implements Guarded<void>, BatchRun, InBag {
  place = -1;
  readonly runtime: ConsumerRuntime;
  readonly jobs: readonly Job[];
  readonly lease: Lease;
  readonly now: () => Date;
  /** The events that have failed by themselves, each with its error. */
  failures: Map<Job, unknown> | undefined;

  readonly #runner: Runner;
  readonly #call: Call;
  readonly #freeSlot: FreeSlot;
  /** Those that have been given a context. In a batch, that can be none. */
  readonly #parts: EventRun[] = [];
  #resolve: (outcome: Outcome) => void = ignore;
  #timeout: Alarm | undefined;
  #startedAt: number | undefined;
  #handlerMs: number | undefined;
  /** The handler itself blocked the event loop, before its first `await`. */
  #hasBlocked = false;
  #handlerHasEnded = false;
  /** It succeeded for some events, but its transaction holds the markers of the others too. */
  #mustRunAgain = false;
  #messages: readonly OutgoingMessage[] | undefined;
  #whenCutOff: Promise<OncehopError> | undefined;
  #onCutOff: ((reason: OncehopError) => void) | undefined;

  constructor(runner: Runner, call: Call, lease: Lease, freeSlot: FreeSlot) {
    this.#runner = runner;
    this.#call = call;
    this.#freeSlot = freeSlot;
    this.runtime = runner.runtime;
    this.jobs = call.batch?.jobs ?? [call];
    this.lease = lease;
    this.now = runner.now;
  }

  get whenCutOff(): Promise<OncehopError> {
    return (this.#whenCutOff ??= new Promise((resolve) => (this.#onCutOff = resolve)));
  }

  start(): Promise<Outcome> {
    return new Promise((resolve) => {
      this.#resolve = resolve;
      void runClaimed(this.lease, this).then(async (result) => {
        if (result.ok && this.#parts.some(hasSteps)) await this.#forgetSteps();
        resolve(this.#outcomeOf(result));
      });
    });
  }

  /** Once the lease is over, waiting for a store that works for every other key has no point. */
  insist<T>(call: () => Promise<T>): Promise<T> {
    const { storeWatch, deadline } = this.runtime;
    return storeWatch.insist(call, deadline, this.lease.leaseMs);
  }

  /** The guard's step 4. A handler that returns at once needs no timer. */
  work(): Promise<void> | void {
    const { consumer, clock, report } = this.runtime;
    for (const { event, handlerMs } of this.jobs) {
      if (handlerMs === undefined)
        report({ type: "started", queue: consumer.queue, eventId: event.id });
    }
    this.lease.watcher = this;
    this.#runner.soleRun = this.#runner.awaited.members.length === 0 ? this.lease.token : undefined;
    const startedAt = (this.#startedAt = clock.now());
    let returned: unknown;
    try {
      returned = this.#invoke();
    } catch (error) {
      // eslint-disable-next-line @typescript-eslint/prefer-promise-reject-errors -- as it was thrown
      returned = Promise.reject(error);
    }
    const ms = clock.now() - startedAt;
    this.#hasBlocked = ms >= BLOCKED_MS;
    if (typeof returned !== "object" && !this.failures && !this.#parts.some(hasEffects)) {
      this.#handlerHasEnded = true;
      return this.#freeSlot(this.#stopTiming(ms));
    }
    const { timeoutMs } = consumer;
    this.#runner.awaited.add(this);
    const timeOut = (): void =>
      this.cutOff(new OncehopError("TIMEOUT", `the handler ran past timeoutMs (${timeoutMs})`));
    this.#timeout = clock.after(timeoutMs - ms, timeOut, "timeout");
    return this.#awaitHandler(returned).then(
      () => this.#freeSlot(this.#stopTiming(clock.now() - startedAt)),
      (error: unknown) => {
        this.#stopTiming(clock.now() - startedAt);
        throw error;
      },
    );
  }

  /** Sends follow-ups, unless the store has an outbox. Gives those that are left for it to commit. */
  beforeDone(): Promise<undefined> | readonly OutgoingMessage[] | undefined {
    const { consumer, store, sink, clock, brokerOutage, deadline } = this.runtime;
    if (!this.#messages || store.startRelay) return this.#messages;
    const lateAt = clock.now() + consumer.timeoutMs;
    return sendFollowUps(this.#messages, sink, brokerOutage, deadline, () => clock.now() >= lateAt);
  }

  /** Aborts the handler and stops waiting for it. It goes on, and may yet mark its event done. */
  cutOff(reason: OncehopError): void {
    this.lease.abort(reason);
    this.#onCutOff?.(reason);
    this.#stopTiming(this.runtime.clock.now() - this.#startedAt!);
    this.#resolve(
      this.#outcomeOf({ ok: false, error: reason, outage: this.lease.loss === "outage" }),
    );
  }

  onLeaseLost(): void {
    const { consumer, report } = this.runtime;
    for (const { event } of this.jobs)
      report({ type: "lease-lost", queue: consumer.queue, eventId: event.id });
  }

  partOf(job: Job): EventRun {
    const part = new EventRun(this, job);
    this.#parts.push(part);
    return part;
  }

  fail(job: Job, error: unknown): void {
    (this.failures ??= new Map()).set(job, error);
    if (this.#call.batch) this.#call.batch.failures = this.failures;
  }

  refuseIfEnded(caller: string): void {
    if (!this.#handlerHasEnded) return;
    throw new PermanentError(`${caller} was called after the handler ended; is an await missing?`);
  }

  #invoke(): unknown {
    const { handler, event } = this.#call;
    if (handler.batch) return callBatch(this);
    const part = this.partOf(this.#call);
    if (this.runtime.middleware.length === 0) return handler.handle!(event, part.context);
    return part.wrap(() => handler.handle!(event, part.context));
  }

  /** The timeout covers the steps that the handler left running, and the check of its follow-ups. */
  async #awaitHandler(returned: unknown): Promise<void> {
    try {
      await returned;
      for (const { job, steps } of this.#parts) {
        if (steps) await steps.finished().catch((error: unknown) => this.#failFirst(job, error));
      }
    } finally {
      this.#handlerHasEnded = true;
      for (const { steps } of this.#parts) if (steps) await steps.settled();
    }
    const messages: OutgoingMessage[] = [];
    for (const part of this.#parts) {
      if (!part.hasEffects || this.failures?.has(part.job)) continue;
      messages.push(
        ...((await part.followUps().catch((error: unknown) => this.fail(part.job, error))) ?? []),
      );
    }
    if (messages.length > 0) this.#messages = messages;
    if (!this.failures) return;
    const isPartial = this.failures.size < this.jobs.length;
    this.#mustRunAgain = isPartial && this.lease.tx !== undefined;
    if (!isPartial || this.#mustRunAgain) throw this.failures.values().next().value;
  }

  #failFirst(job: Job, error: unknown): void {
    if (!this.failures?.has(job)) this.fail(job, error);
  }

  #forgetSteps(): Promise<unknown> {
    const done = this.#parts.filter((part) => hasSteps(part) && !this.failures?.has(part.job));
    return Promise.all(done.map(({ steps }) => steps!.forget()));
  }

  #stopTiming(ms: number): number {
    this.#timeout?.cancel();
    this.#runner.awaited.delete(this);
    return (this.#handlerMs ??= ms);
  }

  #outcomeOf(result: Result<void>): Outcome {
    const handlerMs = this.#handlerMs;
    for (const { job, steps } of this.#parts) if (steps?.conflict) this.fail(job, steps.conflict);
    const { failures } = this;
    if (result.ok && !result.unmarked) return { kind: "succeeded", handlerMs, failures };
    if (this.runtime.deadline.aborted) return { kind: "abandoned", handlerMs };
    if (handlerMs === undefined) return { kind: "not-started" };
    if (result.ok) {
      // A retry would repeat the effects, and an ack would hide that duplicates of it can.
      const fault = `the handler succeeded, but the store refuses its marker: ${describeError(result.unmarked).message}`;
      const [error, unmarked] = [new PermanentError(fault), this.#call.batch?.unmarked];
      if (!unmarked) return { kind: "failed", error, handlerMs };
      for (const job of unmarked.keys()) this.fail(job, error);
      return { kind: "succeeded", handlerMs, failures: this.failures };
    }
    const { error, outage } = result;
    const conflict = this.jobs.length === 1 && this.#parts[0]?.steps?.conflict;
    if (conflict) return { kind: "conflict", error: conflict, handlerMs };
    if (outage) return { kind: "interrupted", error, handlerMs };
    if (this.#mustRunAgain) return { kind: "rolled-back", error, handlerMs, failures };
    return { kind: "failed", error, handlerMs, failures, loopBlocked: this.#blame() };
  }

  /** Whether a blocked event loop had a part in the failure, and whether this run is known to have blocked it. */
  #blame(): Outcome["loopBlocked"] {
    const { wasBlocked, loss } = this.lease;
    if (!wasBlocked) return undefined;
    if (this.#hasBlocked || this.#runner.soleRun === this.lease.token) return "by-it";
    return loss !== undefined || !this.#call.delivery.live ? "by-any" : undefined;
  }
}

const hasSteps = ({ steps }: EventRun): boolean => steps !== undefined;
const hasEffects = (part: EventRun): boolean => part.hasEffects;
