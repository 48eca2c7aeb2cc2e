import { quote } from "../error-text.ts";
import type { RateLimitOptions } from "../flow/flow-options.ts";
import { isShortText, MAX_NAME_BYTES } from "../options.ts";
import { delaysOf, type Layout, queuesOf, topologyOf } from "./topology.ts";

interface Options extends Layout {
  readonly rateLimit?: RateLimitOptions | undefined;
  readonly onParked?: unknown;
  readonly concurrency: number;
  readonly prefetch?: number;
  readonly timeoutMs: number;
  readonly consumerTimeoutMs: number;
  readonly doneTtlMs: number;
}

const OPTION_NAMES = {
  queue: "queue",
  retryQueuePrefix: "retryQueuePrefix",
  retryDelaysMs: "retryDelaysMs",
  concurrency: "concurrency",
  prefetch: "prefetch",
  timeoutMs: "timeoutMs",
  consumerTimeoutMs: "consumerTimeoutMs",
  doneTtlMs: "doneTtlMs",
};

/** The first way in which a consumer's options defeat each other, with the fix. */
export function findContradiction(consumer: Options): string | undefined {
  if (consumer.handlers.length === 0) return "handlers is empty";
  return (
    findBatchContradiction(consumer) ??
    findOrderContradiction(consumer) ??
    findQueueContradiction(consumer, OPTION_NAMES) ??
    findRoutingContradiction(consumer)
  );
}

function findBatchContradiction(consumer: Options): string | undefined {
  const { handlers, orderBy, prefetch = Infinity, timeoutMs, consumerTimeoutMs } = consumer;
  for (const { size, waitMs } of handlers.flatMap(({ batch }) => batch ?? [])) {
    if (orderBy) return "orderBy cannot be combined with handleBatch; use one of them";
    if (prefetch < size)
      return `prefetch (${prefetch}) is too small for a batch of ${size}; raise it or leave it out`;
    if (waitMs > (consumerTimeoutMs - timeoutMs) / 4 && timeoutMs < consumerTimeoutMs) {
      return `batch.waitMs (${waitMs}) must be at most a quarter of what timeoutMs leaves of consumerTimeoutMs, or the broker could take the batch back`;
    }
  }
  return undefined;
}

function findOrderContradiction(consumer: Options): string | undefined {
  const { orderBy, onParked, declare, singleActiveConsumer, rateLimit, concurrency, prefetch } =
    consumer;
  const isOrdered = orderBy || (singleActiveConsumer && (prefetch ?? concurrency) === 1);
  if (isOrdered && rateLimit?.key) {
    return `a rateLimit with a key changes the order, so it cannot be combined with ${orderBy ? "orderBy" : "a single active consumer of one event at a time"}; use one limit for all`;
  }
  if (!orderBy) return onParked ? "onParked has no effect without orderBy" : undefined;
  if (declare !== "all" || !singleActiveConsumer) {
    return (
      "orderBy needs a queue with a single active consumer, and can be sure of one only by declaring " +
      "it; leave out declare and singleActiveConsumer, and see docs/migrating.md for a queue that exists"
    );
  }
  if (concurrency > prefetch!)
    return `with orderBy, a concurrency over ${prefetch} needs a prefetch at least as large`;
  return undefined;
}

/** Checks the times and the queues' names. `names` is what the reader calls each option. */
export function findQueueContradiction(
  consumer: Options,
  names: typeof OPTION_NAMES,
): string | undefined {
  const { timeoutMs, consumerTimeoutMs, doneTtlMs } = consumer;
  const { concurrency, prefetch = concurrency } = consumer;
  if (prefetch < concurrency) {
    return (
      `${names.prefetch} (${prefetch}) is under ${names.concurrency} (${concurrency}), which could ` +
      `then never be reached; raise ${names.prefetch} or leave it out`
    );
  }
  if (timeoutMs >= consumerTimeoutMs) {
    return (
      `${names.timeoutMs} (${timeoutMs}) must be under ${names.consumerTimeoutMs} ` +
      `(${consumerTimeoutMs}), or the broker takes a slow message back for ever; lower it, or ` +
      `raise the broker's consumer_timeout and ${names.consumerTimeoutMs} with it`
    );
  }

  const longestDelay = Math.max(...delaysOf(consumer));
  if (doneTtlMs <= longestDelay) {
    return (
      `${names.doneTtlMs} (${doneTtlMs}) must be over the longest delay (${longestDelay}), or a ` +
      "duplicate that waits there outlives the done marker; " +
      `raise ${names.doneTtlMs} or shorten ${names.retryDelaysMs}`
    );
  }

  const queues = queuesOf(consumer).map(({ name }) => name);
  const tooLong = queues.find((name): boolean => !isShortText(name));
  if (tooLong) {
    return (
      `${names.queue} or ${names.retryQueuePrefix} must be shorter: the queue name ` +
      `${quote(tooLong)} is over ${MAX_NAME_BYTES} bytes long`
    );
  }
  if (firstRepeat(queues)) {
    return `a delay queue has the queue's own name; change ${names.retryQueuePrefix}`;
  }
  return undefined;
}

function findRoutingContradiction(consumer: Layout): string | undefined {
  const { queue, handlers, declare } = consumer;
  const twice = firstRepeat(handlers.map(({ event }) => event.name));
  if (twice) return `two handlers take events named ${quote(twice)}; give each event its own name`;

  if (declare === "all") {
    const stray = handlers.find(({ event }) => !event.exchange && event.routingKey !== queue);
    if (!stray) return undefined;
    return (
      `the event has no exchange, so it goes to the queue ${quote(stray.event.routingKey)} and ` +
      `not to this one; give it an exchange, or the routingKey ${quote(queue)}`
    );
  }

  const { maxLength, maxBytes, singleActiveConsumer, exchangeBindings } = consumer;
  if (maxLength || maxBytes || singleActiveConsumer || exchangeBindings.length > 0) {
    return (
      "maxLength, maxBytes, singleActiveConsumer and exchangeBindings are for the queue's owner " +
      `to set; leave them out, or use declare: "all"`
    );
  }
  return undefined;
}

/** The first way in which the consumers of one worker get in each other's way. */
export function findClash(consumers: readonly Options[]): string | undefined {
  const shared =
    firstRepeat(consumers.map(({ queue }) => queue)) ??
    firstRepeat(consumers.flatMap(queuesOf).map(({ name }) => name));
  if (shared) {
    return (
      `two consumers use the queue ${quote(shared)}; give each its own queue and ` +
      "retryQueuePrefix, or make them one consumer with several handlers"
    );
  }
  const limits = consumers.flatMap(({ rateLimit }) => (rateLimit?.name ? [rateLimit] : []));
  const relimited = firstRepeat([
    ...new Map(
      limits.map(({ name, max, perMs, key }) => [`${max} ${perMs} ${!key} ${name}`, name!]),
    ).values(),
  ]);
  if (relimited) {
    return `the rateLimit ${quote(relimited)} is given in two ways; use the same max and perMs, and a key in all or none`;
  }
  const exchanges = consumers.flatMap((consumer) => topologyOf(consumer).exchanges);
  const retyped = firstRepeat([
    ...new Map(exchanges.map(({ name, type }) => [`${type} ${name}`, name])).values(),
  ]);
  return retyped && `the exchange ${quote(retyped)} is given two types; choose one`;
}

function firstRepeat(names: readonly string[]): string | undefined {
  const seen = new Set<string>();
  return names.find((name) => seen.has(name) || !seen.add(name));
}
