import type { Binding, Broker, Exchange, Queue, Topology } from "../ports/broker.ts";
import { bindingsOf, type Handler } from "./handler.ts";

// exchange -> <queue> --retry--> <queue>.retry.<ms> --TTL--> <queue>
//                '--park--> <queue>.parked

/** The delay for a message that has not failed but must wait. Its queue always exists. */
export const WAIT_MS = 1000;

export const DEFAULT_DELAYS_MS: readonly number[] = [WAIT_MS, 10_000, 60_000, 600_000];

export interface Schedule {
  readonly orderBy?: unknown;
  readonly rateLimit?: { readonly key?: unknown } | undefined;
  readonly retryDelaysMs: readonly number[];
  readonly retryQueuePrefix: string;
}

/** The part of a consumer that decides what is declared. Every `Consumer` is one. */
export interface Layout
  extends Schedule, Pick<Queue, "maxLength" | "maxBytes" | "singleActiveConsumer"> {
  readonly queue: string;
  readonly queueType: Queue["type"];
  readonly declare: "all" | "side-queues" | "none";
  readonly exchangeBindings: readonly { from: Exchange; to: Exchange; key: string }[];
  readonly handlers: readonly Handler<never>[];
}

export function parkingQueue(queue: string): string {
  return `${queue}.parked`;
}

/** One queue per delay, since a queue expires messages only from its head. */
export function delayQueue({ retryQueuePrefix }: Schedule, delayMs: number): string {
  return `${retryQueuePrefix}.${delayMs}`;
}

/** Events that wait for their key's turn need long delays, whatever the retries have. */
export function delaysOf({ retryDelaysMs, rateLimit, orderBy }: Schedule): number[] {
  const waitsMs = rateLimit?.key || orderBy ? DEFAULT_DELAYS_MS : [WAIT_MS];
  return [...new Set([...waitsMs, ...retryDelaysMs])].sort((a, b) => a - b);
}

/** The parking queue, the main queue, then the delay queues: each after the one it feeds. */
export function queuesOf(consumer: Layout): Queue[] {
  const { queue, queueType, maxLength, maxBytes, singleActiveConsumer } = consumer;
  const parking = parkingQueue(queue);
  return [
    { name: parking, type: "quorum" },
    {
      name: queue,
      type: queueType,
      deadLetterTo: parking,
      maxLength,
      maxBytes,
      singleActiveConsumer,
    },
    ...delaysOf(consumer).map((ttlMs): Queue => {
      return { name: delayQueue(consumer, ttlMs), type: "quorum", ttlMs, deadLetterTo: queue };
    }),
  ];
}

export function topologyOf(consumer: Layout): Topology {
  const { queue, declare } = consumer;
  const isOurs = ({ name }: Queue): boolean =>
    declare === "all" || (declare === "side-queues" && name !== queue);
  const queues = queuesOf(consumer);
  return {
    ...(declare === "all" ? routesOf(consumer) : { exchanges: [], bindings: [] }),
    queues: queues.filter(isOurs),
    foreignQueues: queues.filter((other) => !isOurs(other)).map(({ name }) => name),
  };
}

function routesOf(consumer: Layout): Pick<Topology, "exchanges" | "bindings"> {
  const exchanges: Exchange[] = [];
  const bindings: Binding[] = [];
  for (const handler of consumer.handlers) {
    const { event } = handler;
    const keys = bindingsOf(handler);
    if (!event.exchange) continue;
    exchanges.push(event.exchange);
    const exchange = event.exchange.name;
    bindings.push(...keys.map((key) => ({ exchange, key, to: { queue: consumer.queue } })));
  }
  for (const { from, to, key } of consumer.exchangeBindings) {
    exchanges.push(from, to);
    bindings.push({ exchange: from.name, key, to: { exchange: to.name } });
  }
  return { exchanges, bindings };
}

/**
 * Declares what the consumers need, without consuming, and resolves to their queues' names.
 * A worker does this by itself; call it to let events queue up before the first one starts.
 */
export async function declareTopology(
  broker: Broker,
  consumers: readonly Layout[],
): Promise<string[]> {
  for (const consumer of consumers) await broker.declare(topologyOf(consumer));
  return consumers.flatMap(queuesOf).map(({ name }) => name);
}
