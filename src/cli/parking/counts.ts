import { quote } from "../../application/error-text.ts";
import type { Broker, QueueCounts } from "../../application/ports/broker.ts";
import { sleep } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";
import { CommandError, EXIT } from "../../infrastructure/command.ts";

const PATIENCE_MS = 10_000;

/** The counts of a queue that must exist. */
export async function countQueue(broker: Broker, queue: string): Promise<QueueCounts> {
  const counts = await broker.inspect(queue);
  if (counts === "missing") {
    const fix = "check the vhost, and give the name of the consumer's own queue";
    throw new CommandError(`there is no queue ${quote(queue)}; ${fix}`, EXIT.notFound);
  }
  if (counts === "unknown") {
    throw new Error(`this user may not count ${quote(queue)}; it needs the configure right on it`);
  }
  return counts;
}

/** Counts again until `suffices`, but not for long. Gives the last counts. */
export async function countUntil(
  broker: Broker,
  queue: string,
  suffices: (counts: QueueCounts) => boolean,
): Promise<QueueCounts> {
  const deadline = systemClock.now() + PATIENCE_MS;
  for (let pauseMs = 2; ; pauseMs = Math.min(2 * pauseMs, 200)) {
    const isLast = systemClock.now() > deadline;
    const counts = await countQueue(broker, queue);
    if (isLast || suffices(counts)) return counts;
    await sleep(systemClock, pauseMs);
  }
}
