import { Batches } from "../batch/batches.ts";
import { hasCode } from "../errors.ts";
import type { Order } from "../order/order.ts";
import type { Delivery } from "../ports/broker.ts";
import type { DeliveryReport, Fate } from "../ports/observer.ts";
import { MAX_DEFERRED_MS } from "../retry-later.ts";
import { ABANDONED, decideFate, type Outcome } from "./fate.ts";
import { readHistory } from "./history.ts";
import { type Arrival, decodedSize, type Job, jobReader } from "./read.ts";
import { Runner } from "./run.ts";
import type { ConsumerRuntime } from "./runtime.ts";
import type { Scheduler } from "./scheduler.ts";
import { settle } from "./settle.ts";
import { Suspects } from "./suspects.ts";

/** `signal` aborts when the delivery should no longer start. It rejects only if its headers are broken. */
export type Pipeline = (
  delivery: Delivery,
  signal: AbortSignal,
  order: Order | undefined,
) => Promise<DeliveryReport>;

const LEFT: Fate = { type: "abandoned" };

/** The life of one delivery: read, admit, claim, run, settle. */
export function pipeline(runtime: ConsumerRuntime, scheduler: Scheduler): Pipeline {
  const { consumer, store, clock } = runtime;
  const { queue } = consumer;
  const { memory, flow } = scheduler;
  const read = jobReader(consumer, store.namespace, clock);
  const runner = flow.gate(new Runner(runtime));
  const suspects = new Suspects(runtime, scheduler, read, runner);
  const batches = new Batches(runtime, scheduler, runner);
  const longestWaitMs = Math.max(MAX_DEFERRED_MS, ...consumer.retryDelaysMs);

  function readOnce(arrival: Arrival): Job | Outcome | Promise<Job | Outcome> {
    if (!arrival.history.suspect) return read(arrival);
    return batches.shrinkSuspect(arrival.history) ?? suspects.read(arrival);
  }

  function run(job: Job): Promise<Outcome> {
    if (job.history.suspect) return suspects.run(job);
    return job.handler.batch ? batches.run(job) : scheduler.run(job, runner);
  }

  return async (delivery, signal, order) => {
    const history = readHistory(delivery, queue);
    const arrival: Arrival = { delivery, history, signal };
    const ticket = order?.arrive(arrival);
    let job: Job | undefined;
    let eventId: string | undefined;
    let fate: Fate = LEFT;
    let outcome: Outcome;
    let reserved = 0;

    try {
      // Before reading, since it may be the codec that asked for the wait.
      const waitMs = history.notBefore && history.notBefore - clock.epochMs();
      const isEarly = waitMs > 0 && waitMs <= longestWaitMs;
      const bytes = decodedSize(consumer, delivery);
      const hasRoom = !isEarly && memory.reserve(bytes);
      if (hasRoom === true || (await hasRoom)) {
        reserved = bytes;
        const reading = ticket ? order!.admit(ticket, readOnce) : readOnce(arrival);
        const found = reading instanceof Promise ? await reading : reading;
        job = "kind" in found ? undefined : found;
        outcome = job ? await run(job) : (found as Outcome);
      } else {
        outcome = isEarly ? { kind: "early", waitMs } : ABANDONED;
      }
    } catch (error) {
      flow.heed(error);
      if (hasCode(error, "INVALID_MESSAGE")) eventId = error.id || undefined;
      outcome = signal.aborted && error === signal.reason ? ABANDONED : outcomeOfError(error);
    }

    try {
      eventId = job?.event.id ?? eventId ?? history.eventId ?? delivery.messageId;
      if (job && outcome.loopBlocked) outcome = await suspects.afterBlock(job, outcome);
      const decided = decideFate(outcome, history, consumer);
      const mayLeave = !ticket || order!.beforeSettling(ticket, decided, outcome);
      if (mayLeave === true || (await mayLeave)) {
        const moving = settle(runtime, arrival, decided, eventId, job, scheduler.backlog);
        fate = moving ? await moving : decided;
      }
      if (outcome.onSettled && fate.type !== "abandoned") await outcome.onSettled();
      const { attempt } = history;
      return { queue, eventId, event: job?.event, attempt, handlerMs: outcome.handlerMs, ...fate };
    } finally {
      memory.release(reserved);
      if (ticket) order!.afterSettling(ticket, fate);
    }
  };
}

/** A handler's errors are outcomes already. These come from reading, or from a fault of ours. */
function outcomeOfError(error: unknown): Outcome {
  if (hasCode(error, "INVALID_MESSAGE")) return { kind: "invalid", error };
  if (hasCode(error, "UNKNOWN_EVENT")) return { kind: "unknown", error };
  return { kind: "failed", error };
}
