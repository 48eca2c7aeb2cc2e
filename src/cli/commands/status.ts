import { delayQueue, delaysOf, parkingQueue } from "../../application/consumer/topology.ts";
import { quote } from "../../application/error-text.ts";
import { readStates } from "../../application/flow/queue-record.ts";
import { recordedVirtualHost } from "../../application/guard/virtual-host.ts";
import { FLOW_STATES, type FlowState } from "../../application/ports/observer.ts";
import { type Answer, roughly, table } from "../answer.ts";
import type { Context } from "../context.ts";
import { countQueue } from "../parking/counts.ts";
import { holdsOf } from "../parking/release.ts";

const NOTES: Partial<Record<FlowState, (leftMs: number) => string>> = {
  paused: () => 'until "oncehop resume"',
  "retry-later": (leftMs) => `for ${roughly(leftMs)} more, as a handler asked`,
  "breaker-open": () => "on at least one worker, whose log has the error",
  "rate-limited": () => "events are waiting for the limit",
};

export async function status(context: Context): Promise<Answer> {
  const { broker, store, consumer, progress } = context;
  const { queue } = consumer;
  const { messages: waiting, consumers } = await countQueue(broker, queue);
  const missing: string[] = [];

  async function count(name: string): Promise<number | null> {
    const counts = await broker.inspect(name);
    if (typeof counts === "object") return counts.messages;
    if (counts === "missing") missing.push(name);
    else progress.warn(`this user may not count ${name}`);
    return null;
  }

  const delays: { queue: string; delayMs: number; messages: number | null }[] = [];
  for (const delayMs of delaysOf(consumer)) {
    const name = delayQueue(consumer, delayMs);
    delays.push({ queue: name, delayMs, messages: await count(name) });
  }
  const retrying = delays.reduce((sum, { messages }) => sum + (messages ?? 0), 0);
  const parked = await count(parkingQueue(queue));
  if (missing.length > 0) {
    progress.warn(
      `there is no queue ${missing.join(", ")}, so "retrying" may be too low; if the consumer ` +
        "has delays of its own, set RETRY_DELAYS_MS or give --config",
    );
  }
  // The queues' counts are worth having while the store is down.
  const outbox = await store.inspectOutbox?.().catch((error: Error) => {
    progress.warn(`cannot count the outbox: ${error.message}`);
    return null;
  });
  /** Asks no more of a store that has failed once. */
  async function ask<T>(
    what: string,
    question: () => Promise<T> | undefined,
  ): Promise<T | undefined> {
    return isDown
      ? undefined
      : question()?.catch((error: Error) => {
          isDown = true;
          progress.warn(`cannot tell ${what}: ${error.message}`);
          return undefined;
        });
  }
  let isDown = outbox === null;
  const virtualHost = await ask("which virtual host the keys belong to", () =>
    recordedVirtualHost(store, queue),
  );
  const states = await ask(
    "whether the queue is paused",
    () => store.records && readStates(store, queue),
  );
  const lines = await ask("which keys are held", async () => [
    ...(await holdsOf(context)).values(),
  ]);
  const held = lines && {
    keys: lines.length,
    blocked: lines.filter(([first]) => first!.isParked).length,
    events: lines.reduce((sum, { length }) => sum + length, 0),
  };
  const flow = states ? FLOW_STATES.filter((state) => states[state]) : undefined;

  const rows = [
    ["consumers", consumers, ""],
    ["waiting", waiting, queue],
    ...delays.map((delay) => ["retrying", delay.messages ?? "?", delay.queue]),
    ["parked", parked ?? "?", parkingQueue(queue)],
  ];
  if (held?.keys)
    rows.push([
      "held keys",
      held.keys,
      `with ${held.events} events; ${held.blocked} behind a parked one`,
    ]);
  for (const state of flow ?? []) rows.push([state, "", NOTES[state]!(states![state]!)]);
  if (virtualHost && virtualHost !== broker.virtualHost) {
    rows.push(["keys", "", `of another virtual host, ${quote(virtualHost)}`]);
  }
  if (outbox) {
    const why = outbox.error ? `: ${outbox.error}` : "";
    rows.push(["outbox", outbox.waiting, `${outbox.failing} failing${why}`]);
  }
  const data = {
    queue,
    consumers,
    waiting,
    retrying,
    parked,
    delays,
    outbox,
    virtualHost,
    flow,
    held,
  };
  return { data, lines: table(rows) };
}
