import { Bag, type InBag } from "../bag.ts";
import type { HandlerContext } from "../consumer/handler.ts";
import { FollowUps, sendFollowUps } from "../effects/follow-ups.ts";
import { refuseInsideStep } from "../effects/inside-step.ts";
import { Steps } from "../effects/steps.ts";
import { describeError } from "../error-text.ts";
import { ignore, OncehopError, PermanentError } from "../errors.ts";
import { Received } from "../formats/format.ts";
import { type Guarded, type Result, runClaimed } from "../guard/guard.ts";
import { BLOCKED_MS, type Lease } from "../guard/lease.ts";
import {
  type Headers,
  NO_HEADERS,
  type OutgoingMessage,
  type Properties,
} from "../ports/broker.ts";
import type { Alarm } from "../ports/clock.ts";
import type { Outcome } from "./fate.ts";
import { type MiddlewareContext, runMiddleware } from "./middleware.ts";
import type { Job } from "./read.ts";
import type { ConsumerRuntime } from "./runtime.ts";
import type { Executor, FreeSlot } from "./task.ts";

/** Runs one consumer's handlers, and cuts off those that are still running at the shutdown deadline. */
export class Runner implements Executor<Job> {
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

  execute(job: Job, lease: Lease, freeSlot: FreeSlot): Promise<Outcome> {
    return new Run(this, job, lease, freeSlot).start();
  }
}

/** One run of a handler under a claimed lease: its timeout, its steps and its follow-ups. */
class Run implements Guarded<void>, InBag {
  place = -1;
  readonly job: Job;
  readonly lease: Lease;
  onCutOff: ((reason: OncehopError) => void) | undefined;

  readonly #runner: Runner;
  readonly #freeSlot: FreeSlot;
  #resolve: (outcome: Outcome) => void = ignore;
  #timeout: Alarm | undefined;
  #startedAt: number | undefined;
  #handlerMs: number | undefined;
  /** The handler itself blocked the event loop, before its first `await`. */
  #hasBlocked = false;
  #handlerHasEnded = false;
  #steps: Steps | undefined;
  #followUps: FollowUps | undefined;
  #carried: Headers = NO_HEADERS;
  #messages: readonly OutgoingMessage[] | undefined;

  constructor(runner: Runner, job: Job, lease: Lease, freeSlot: FreeSlot) {
    this.#runner = runner;
    this.job = job;
    this.lease = lease;
    this.#freeSlot = freeSlot;
  }

  start(): Promise<Outcome> {
    return new Promise((resolve) => {
      this.#resolve = resolve;
      void runClaimed(this.lease, this).then(async (result) => {
        if (result.ok && this.#steps) await this.#steps.forget();
        resolve(this.#outcomeOf(result));
      });
    });
  }

  /** Once the lease is over, waiting for a store that works for every other key has no point. */
  insist<T>(call: () => Promise<T>): Promise<T> {
    const { storeWatch, deadline } = this.#runner.runtime;
    return storeWatch.insist(call, deadline, this.lease.leaseMs);
  }

  /** The guard's step 4. A handler that returns at once needs no timer. */
  work(): Promise<void> | void {
    const { consumer, clock, report } = this.#runner.runtime;
    report({ type: "started", queue: consumer.queue, eventId: this.job.event.id });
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
    if (typeof returned !== "object" && !this.#steps && !this.#followUps) {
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
    const { consumer, store, sink, clock, brokerOutage, deadline } = this.#runner.runtime;
    if (!this.#messages || store.startRelay) return this.#messages;
    const lateAt = clock.now() + consumer.timeoutMs;
    return sendFollowUps(this.#messages, sink, brokerOutage, deadline, () => clock.now() >= lateAt);
  }

  /** Aborts the handler and stops waiting for it. It goes on, and may yet mark its event done. */
  cutOff(reason: OncehopError): void {
    this.lease.abort(reason);
    this.onCutOff?.(reason);
    this.#stopTiming(this.#runner.runtime.clock.now() - this.#startedAt!);
    this.#resolve(
      this.#outcomeOf({ ok: false, error: reason, outage: this.lease.loss === "outage" }),
    );
  }

  onLeaseLost(): void {
    const { consumer, report } = this.#runner.runtime;
    report({ type: "lease-lost", queue: consumer.queue, eventId: this.job.event.id });
  }

  readonly step: HandlerContext["step"] = this.#step.bind(this);
  readonly publish: HandlerContext["publish"] = this.#publish.bind(this);
  readonly carry: HandlerContext["carry"] = this.#carry.bind(this);

  #step(...[name, work]: Parameters<HandlerContext["step"]>): Promise<never> {
    if (this.#handlerHasEnded) return Promise.reject(tooLateFor("context.step"));
    const { store, consumer } = this.#runner.runtime;
    this.#steps ??= new Steps(this.lease, store.notes, this, consumer.stepTtlMs);
    return this.#steps.run(name, work) as Promise<never>;
  }

  #publish(...[event, payload, options = {}]: Parameters<HandlerContext["publish"]>): void {
    refuseInsideStep(this.lease, "context.publish");
    if (this.#handlerHasEnded) throw tooLateFor("context.publish");
    const { storeKey, delivery } = this.job;
    const { correlationId } = delivery;
    this.#followUps ??= new FollowUps({ eventId: this.job.event.id, storeKey, correlationId });
    this.#followUps.add(event, payload, options);
  }

  #carry(headers: Headers): void {
    this.#carried = { ...this.#carried, ...headers };
  }

  #invoke(): unknown {
    const { handler, event } = this.job;
    const { middleware, report } = this.#runner.runtime;
    const context = new Context(this.#runner, this);
    if (middleware.length === 0) return handler.handle(event, context);
    const warn = (message: string): void => report({ type: "warning", message });
    Object.defineProperty(context, "cutOff", Context.CUT_OFF);
    return runMiddleware(middleware, event, context, () => handler.handle(event, context), warn);
  }

  /** The timeout covers the steps that the handler left running, and the check of its follow-ups. */
  async #awaitHandler(returned: unknown): Promise<void> {
    try {
      await returned;
      if (this.#steps) await this.#steps.finished();
    } finally {
      this.#handlerHasEnded = true;
      if (this.#steps) await this.#steps.settled();
    }
    if (this.#steps?.conflict) throw this.#steps.conflict;
    if (this.#followUps) this.#messages = await this.#followUps.messages(this.#carried);
  }

  #stopTiming(ms: number): number {
    this.#timeout?.cancel();
    this.#runner.awaited.delete(this);
    return (this.#handlerMs ??= ms);
  }

  #outcomeOf(result: Result<void>): Outcome {
    const handlerMs = this.#handlerMs;
    if (result.ok && !result.unmarked) return { kind: "succeeded", handlerMs };
    if (this.#runner.runtime.deadline.aborted) return { kind: "abandoned", handlerMs };
    if (handlerMs === undefined) return { kind: "not-started" };
    if (result.ok) {
      // A retry would repeat the effects, and an ack would hide that duplicates of it can.
      const fault = `the handler succeeded, but the store refuses its marker: ${describeError(result.unmarked).message}`;
      return { kind: "failed", error: new PermanentError(fault), handlerMs };
    }
    if (this.#steps?.conflict) return { kind: "conflict", error: this.#steps.conflict, handlerMs };
    if (result.outage) return { kind: "interrupted", error: result.error, handlerMs };
    return { kind: "failed", error: result.error, handlerMs, loopBlocked: this.#blame() };
  }

  /** Whether a blocked event loop had a part in the failure, and whether this run is known to have blocked it. */
  #blame(): Outcome["loopBlocked"] {
    const { wasBlocked, loss } = this.lease;
    if (!wasBlocked) return undefined;
    if (this.#hasBlocked || this.#runner.soleRun === this.lease.token) return "by-it";
    return loss !== undefined || !this.job.delivery.live ? "by-any" : undefined;
  }
}

function tooLateFor(caller: string): PermanentError {
  return new PermanentError(`${caller} was called after the handler ended; is an await missing?`);
}

/** A handler's view of its run. Every member is its own, so that `{ ...context }` has them all. */
class Context implements MiddlewareContext {
  readonly queue: string;
  readonly attempt: number;
  readonly key: string;
  readonly exchange: string;
  readonly routingKey: string;
  readonly headers: Headers;
  readonly correlationId: string | undefined;
  readonly tx: unknown;
  readonly step: HandlerContext["step"];
  readonly publish: HandlerContext["publish"];
  readonly carry: HandlerContext["carry"];
  readonly now: HandlerContext["now"];
  declare readonly signal: AbortSignal;
  declare readonly properties: Properties;
  declare readonly cutOff: Promise<OncehopError>;
  readonly #run: Run;
  #cutOff: Promise<OncehopError> | undefined;

  constructor({ runtime, now }: Runner, run: Run) {
    const { delivery, history, key } = run.job;
    this.queue = runtime.consumer.queue;
    this.attempt = history.attempt;
    this.key = key;
    this.exchange = history.exchange;
    this.routingKey = history.routingKey;
    this.headers = delivery.headers;
    this.correlationId = delivery.correlationId;
    this.tx = run.lease.tx;
    this.step = run.step;
    this.publish = run.publish;
    this.carry = run.carry;
    this.now = now;
    this.#run = run;
    Object.defineProperty(this, "signal", Context.SIGNAL);
    Object.defineProperty(this, "properties", Context.PROPERTIES);
  }

  // Getters, because they cost something and because a look at the signal decides the outcome.

  static readonly SIGNAL: PropertyDescriptor = {
    enumerable: true,
    get(this: Context): AbortSignal {
      return this.#run.lease.signal;
    },
  };

  static readonly PROPERTIES: PropertyDescriptor = {
    enumerable: true,
    get(this: Context): Properties {
      const { delivery, history } = this.#run.job;
      const { userId, expirationMs } = delivery;
      return { ...new Received(delivery, history).properties, userId, expirationMs };
    },
  };

  static readonly CUT_OFF: PropertyDescriptor = {
    enumerable: true,
    get(this: Context): Promise<OncehopError> {
      return (this.#cutOff ??= new Promise((resolve) => (this.#run.onCutOff = resolve)));
    },
  };
}
