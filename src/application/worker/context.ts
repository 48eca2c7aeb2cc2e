import type { Consumer } from "../consumer/consumer.ts";
import type { HandlerContext } from "../consumer/handler.ts";
import { FollowUps } from "../effects/follow-ups.ts";
import { refuseInsideStep } from "../effects/inside-step.ts";
import { Steps } from "../effects/steps.ts";
import { type OncehopError, PermanentError } from "../errors.ts";
import type { Finish } from "../guard/guard.ts";
import type { Lease } from "../guard/lease.ts";
import { type Headers, NO_HEADERS } from "../ports/broker.ts";
import type { Job } from "./job.ts";
import type { MiddlewareContext } from "./runtime.ts";

/** What a run leaves to be done once its handler has ended. Each part is made on first use. */
export class Effects {
  steps: Steps | undefined;
  followUps: FollowUps | undefined;
  carried: Headers = NO_HEADERS;
  cutOff: Promise<OncehopError> | undefined;
  onCutOff: ((reason: OncehopError) => void) | undefined;
  handlerHasEnded = false;
}

/** A handler's view of its run. Whatever costs something is a getter, paid for only when read. */
export class RunContext implements MiddlewareContext {
  readonly queue: string;
  readonly attempt: number;
  readonly key: string;
  readonly routingKey: string;
  readonly #consumer: Consumer;
  readonly #job: Job;
  readonly #lease: Lease;
  readonly #finish: Finish<unknown>;
  readonly #effects: Effects;

  constructor(
    consumer: Consumer,
    job: Job,
    lease: Lease,
    finish: Finish<unknown>,
    effects: Effects,
  ) {
    this.queue = consumer.queue;
    this.attempt = job.history.attempt;
    this.key = job.key;
    this.routingKey = job.history.routingKey;
    this.#consumer = consumer;
    this.#job = job;
    this.#lease = lease;
    this.#finish = finish;
    this.#effects = effects;
  }

  get signal(): AbortSignal {
    return this.#lease.signal;
  }

  get tx(): unknown {
    return this.#lease.tx;
  }

  get headers(): Headers {
    return this.#job.delivery.headers;
  }

  get correlationId(): string | undefined {
    return this.#job.delivery.correlationId;
  }

  get exchange(): string {
    return this.#job.history.exchange;
  }

  get cutOff(): Promise<OncehopError> {
    return (this.#effects.cutOff ??= new Promise((resolve) => (this.#effects.onCutOff = resolve)));
  }

  // These give closures, so that a handler can take them out of the context by destructuring.

  get step(): HandlerContext["step"] {
    return async (name, work) => {
      const effects = this.#openEffects("context.step");
      effects.steps ??= new Steps(this.#lease, this.#finish, this.#consumer.stepTtlMs);
      return effects.steps.run(name, work);
    };
  }

  get publish(): HandlerContext["publish"] {
    return (event, payload, options = {}) => {
      refuseInsideStep(this.#lease, "context.publish");
      const { event: handled, storeKey } = this.#job;
      const cause = { eventId: handled.id, storeKey, correlationId: this.correlationId };
      const effects = this.#openEffects("context.publish");
      (effects.followUps ??= new FollowUps(cause)).add(event, payload, options);
    };
  }

  get carry(): HandlerContext["carry"] {
    return (headers) => void (this.#effects.carried = { ...this.#effects.carried, ...headers });
  }

  #openEffects(caller: string): Effects {
    if (!this.#effects.handlerHasEnded) return this.#effects;
    throw new PermanentError(`${caller} was called after the handler ended; is an await missing?`);
  }
}
