import type { Consumer } from "../consumer/consumer.ts";
import type { OncehopError } from "../errors.ts";
import type { Delivery } from "../ports/broker.ts";
import { decideFate, type Outcome } from "./fate.ts";
import { readHistory } from "./history.ts";
import { type Job, jobReader } from "./job.ts";
import type { Mover } from "./mover.ts";
import type { Runner } from "./runner.ts";
import type { Runtime } from "./runtime.ts";

/** The life of one delivery: read it, run it, decide its fate, settle it, report it. */
export function pipeline(
  consumer: Consumer,
  { report }: Runtime,
  runner: Runner,
  mover: Mover,
): (delivery: Delivery) => Promise<void> {
  const { queue } = consumer;
  const readJob = jobReader(consumer);

  return async (delivery) => {
    const history = readHistory(delivery, queue);
    let job: Job | undefined;
    let eventId: string | undefined;
    let outcome: Outcome;
    try {
      job = await readJob(delivery, history);
      eventId = job.event.id;
      outcome = await runner.run(job);
    } catch (error) {
      eventId = (error as OncehopError).id ?? delivery.messageId;
      outcome = { kind: "invalid", error };
    }

    let fate = decideFate(outcome, history, consumer);
    if (fate.type === "handled" || fate.type === "duplicate") {
      delivery.ack();
    } else if (fate.type !== "abandoned") {
      fate = await mover.move(delivery, history, fate, { eventId, storeKey: job?.storeKey });
    }
    // Only once it is safely parked, or two such messages could keep resetting each other's count.
    if (job && outcome.kind === "crashed" && fate.type === "parked")
      await runner.crashes.clear(job);

    const { attempt } = history;
    report({ queue, eventId, event: job?.event, attempt, handlerMs: job?.handlerMs, ...fate });
  };
}
