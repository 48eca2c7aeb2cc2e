import { WAIT_MS } from "../consumer/topology.ts";
import { hasCode } from "../errors.ts";
import type { Flow } from "../flow/flow.ts";
import { sleep } from "../ports/clock.ts";
import { MAX_DEFERRED_MS, type RetryLater } from "../retry-later.ts";
import { ABANDONED, type Outcome } from "../worker/fate.ts";
import type { Arrival, Job } from "../worker/read.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";

export type Found = Job | Outcome;
export type Read = (arrival: Arrival) => Found | Promise<Found>;

/**
 * A message that cannot be read yet may be of any key, so it is tried again without leaving the window.
 * No copy carries its counts, so they are kept here, where they outlast a subscription.
 */
export class ReadingInPlace {
  readonly #runtime: ConsumerRuntime;
  readonly #flow: Flow;
  readonly #unread = new Map<string, { readonly since: number; timeouts: number }>();

  constructor(runtime: ConsumerRuntime, flow: Flow) {
    this.#runtime = runtime;
    this.#flow = flow;
  }

  read(arrival: Arrival, read: Read, signal: AbortSignal): Found | Promise<Found> {
    const onFound = (found: Found): Found | Promise<Found> => {
      if ("kind" in found && (found.kind === "busy" || found.kind === "interrupted"))
        return this.#readLater(arrival, read, signal, found);
      if (this.#unread.size > 0 && found !== ABANDONED) this.#unread.delete(nameOf(arrival));
      return found;
    };
    const onError = (error: unknown): Promise<Found> => {
      if (hasCode(error, "RETRY_LATER", "TIMEOUT"))
        return this.#readLater(arrival, read, signal, { kind: "failed", error });
      if (!signal.aborted) this.#unread.delete(nameOf(arrival));
      throw error;
    };
    try {
      const reading = read(arrival);
      return reading instanceof Promise ? reading.then(onFound, onError) : onFound(reading);
    } catch (error) {
      return onError(error);
    }
  }

  async #readLater(
    arrival: Arrival,
    read: Read,
    signal: AbortSignal,
    outcome: Outcome,
  ): Promise<Found> {
    const { clock, consumer } = this.#runtime;
    const error = outcome.kind === "failed" ? outcome.error : undefined;
    const askedMs = hasCode(error, "RETRY_LATER") ? (error as RetryLater).ms : undefined;
    const ms = Math.max(askedMs ?? 0, WAIT_MS);
    const name = nameOf(arrival);
    const counts = this.#unread.get(name) ?? { since: clock.now(), timeouts: 0 };
    if (hasCode(error, "TIMEOUT")) counts.timeouts++;
    if (
      clock.now() + ms - counts.since > MAX_DEFERRED_MS ||
      counts.timeouts > consumer.retryDelaysMs.length
    ) {
      this.#unread.delete(name);
      // So that it is parked as any event is that has run out of attempts or of time.
      Object.assign(arrival.history, {
        attempt: counts.timeouts || 1,
        deferredMs: MAX_DEFERRED_MS + 1,
      });
      return outcome;
    }
    this.#unread.set(name, counts);
    // All behind it wait too, and this is how operators learn of that.
    if (askedMs !== undefined) this.#flow.queue.retryLater(ms);
    return (await sleep(clock, ms, signal, "flow")) ? this.read(arrival, read, signal) : ABANDONED;
  }
}

function nameOf({ delivery }: Arrival): string {
  return `${delivery.messageId} ${delivery.body.length}`;
}
