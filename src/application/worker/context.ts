import type { HandlerContext } from "../consumer/handler.ts";
import type { Lease } from "../guard/lease.ts";
import type { Headers } from "../ports/broker.ts";
import type { Job } from "./job.ts";

/** A handler's view of its run. Whatever costs something is a getter, paid for only when read. */
export class RunContext implements HandlerContext {
  readonly queue: string;
  readonly attempt: number;
  readonly key: string;
  readonly routingKey: string;
  readonly #job: Job;
  readonly #lease: Lease;

  constructor(queue: string, job: Job, lease: Lease) {
    this.queue = queue;
    this.attempt = job.history.attempt;
    this.key = job.key;
    this.routingKey = job.history.routingKey;
    this.#job = job;
    this.#lease = lease;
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
}
