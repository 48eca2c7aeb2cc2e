import type { HandlerContext } from "../consumer/handler.ts";
import { FollowUps } from "../effects/follow-ups.ts";
import { refuseInsideStep } from "../effects/inside-step.ts";
import { Steps } from "../effects/steps.ts";
import type { OncehopError } from "../errors.ts";
import { Received } from "../formats/format.ts";
import type { Lease } from "../guard/lease.ts";
import {
  type Headers,
  NO_HEADERS,
  type OutgoingMessage,
  type Properties,
} from "../ports/broker.ts";
import { type MiddlewareContext, runMiddleware } from "./middleware.ts";
import type { Job } from "./read.ts";
import type { ConsumerRuntime } from "./runtime.ts";

/** What the events of one run share. */
export interface RunState {
  readonly runtime: ConsumerRuntime;
  readonly lease: Lease;
  readonly now: () => Date;
  readonly whenCutOff: Promise<OncehopError>;
  /** Throws once the handler has ended. */
  refuseIfEnded(caller: string): void;
  insist<T>(call: () => Promise<T>): Promise<T>;
}

/** One event's part in a run: its context, its steps and its follow-ups. */
export class EventRun {
  readonly run: RunState;
  readonly job: Job;
  readonly context: Context;
  steps: Steps | undefined;
  #followUps: FollowUps | undefined;
  #carried: Headers = NO_HEADERS;

  constructor(run: RunState, job: Job) {
    this.run = run;
    this.job = job;
    this.context = new Context(this);
  }

  get hasEffects(): boolean {
    return this.steps !== undefined || this.#followUps !== undefined;
  }

  /** Calls `handle` inside the worker's middleware. */
  wrap(handle: () => unknown, batch?: MiddlewareContext["batch"]): Promise<void> {
    const { middleware, report } = this.run.runtime;
    const warn = (message: string): void => report({ type: "warning", message });
    Object.defineProperty(this.context, "cutOff", Context.CUT_OFF);
    return runMiddleware(
      middleware,
      this.job.event,
      Object.assign(this.context, { batch }),
      handle,
      warn,
    );
  }

  /** For a handler that has ended, and whose steps have. Rejects if the event must not be marked done. */
  async followUps(): Promise<OutgoingMessage[]> {
    if (this.steps?.conflict) throw this.steps.conflict;
    return this.#followUps?.messages(this.#carried) ?? [];
  }

  step(...[name, work]: Parameters<HandlerContext["step"]>): Promise<never> {
    const { run, job } = this;
    try {
      run.refuseIfEnded("context.step");
    } catch (error) {
      return Promise.reject(error as Error);
    }
    const { store, consumer } = run.runtime;
    this.steps ??= new Steps(run.lease, job, store.notes, run, consumer.stepTtlMs);
    return this.steps.run(name, work) as Promise<never>;
  }

  publish(...[event, payload, options = {}]: Parameters<HandlerContext["publish"]>): void {
    refuseInsideStep(this.run.lease, "context.publish");
    this.run.refuseIfEnded("context.publish");
    const { storeKey, delivery } = this.job;
    const { correlationId } = delivery;
    this.#followUps ??= new FollowUps({ eventId: this.job.event.id, storeKey, correlationId });
    this.#followUps.add(event, payload, options);
  }

  carry(headers: Headers): void {
    this.#carried = { ...this.#carried, ...headers };
  }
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
  declare readonly batch: MiddlewareContext["batch"];
  readonly #part: EventRun;

  constructor(part: EventRun) {
    const { runtime, lease, now } = part.run;
    const { delivery, history, key } = part.job;
    this.queue = runtime.consumer.queue;
    this.attempt = history.attempt;
    this.key = key;
    this.exchange = history.exchange;
    this.routingKey = history.routingKey;
    this.headers = delivery.headers;
    this.correlationId = delivery.correlationId;
    this.tx = lease.tx;
    this.step = part.step.bind(part);
    this.publish = part.publish.bind(part);
    this.carry = part.carry.bind(part);
    this.now = now;
    this.#part = part;
    Object.defineProperty(this, "signal", Context.SIGNAL);
    Object.defineProperty(this, "properties", Context.PROPERTIES);
  }

  // Getters, because they cost something and because a look at the signal decides the outcome.

  static readonly SIGNAL: PropertyDescriptor = {
    enumerable: true,
    get(this: Context): AbortSignal {
      return this.#part.run.lease.signal;
    },
  };

  static readonly PROPERTIES: PropertyDescriptor = {
    enumerable: true,
    get(this: Context): Properties {
      const { delivery, history } = this.#part.job;
      const { userId, expirationMs } = delivery;
      return { ...new Received(delivery, history).properties, userId, expirationMs };
    },
  };

  static readonly CUT_OFF: PropertyDescriptor = {
    enumerable: true,
    get(this: Context): Promise<OncehopError> {
      return this.#part.run.whenCutOff;
    },
  };
}
