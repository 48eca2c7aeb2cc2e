import * as v from "valibot";
import { quote } from "../error-text.ts";
import { type ExchangeOption, exchangeOption, type ReceivedEvent } from "../events/event.ts";
import {
  type BreakerOptions,
  breakerOption,
  type FlowOptions,
  rateLimitOption,
  type RateLimitOptions,
} from "../flow/flow-options.ts";
import type { ReceivedMessage } from "../formats/format.ts";
import { doneTtlMsOption, leaseMsOption } from "../guard/guard-options.ts";
import * as option from "../options.ts";
import type { Exchange } from "../ports/broker.ts";
import { findContradiction } from "./contradictions.ts";
import { type AnyHandler, type Handler, parseHandler } from "./handler.ts";
import { DEFAULT_DELAYS_MS, WAIT_MS } from "./topology.ts";

/** How a queue is declared and consumed. */
export interface QueueOptions {
  /** The queue's name, and the scope within which duplicates are told apart. */
  queue: string;
  /** Most handlers at once in this worker. Default: `prefetch` if that is given, and otherwise 10. */
  concurrency?: number;
  /**
   * Most unacknowledged messages. Default: it follows the work, from `concurrency` for slow handlers
   * to 1000 for quick ones. It is `concurrency` with a single active consumer or another `declare`.
   */
  prefetch?: number;
  /** The wait before each retry. Default: `[1000, 10000, 60000, 600000]`, so five attempts. */
  retryDelaysMs?: readonly number[];
  /** The longest handler run, and the longest reading of a message. Must be under `consumerTimeoutMs`. Default: 300000. */
  timeoutMs?: number;
  /** How soon a dead worker's event is taken over. Renewed during a run. Default: 30000. */
  leaseMs?: number;
  /** How long a done event is remembered. Default: 86400000, one day. */
  doneTtlMs?: number;
  /** How long an unfinished event's steps are remembered. Default: 2592000000, 30 days. */
  stepTtlMs?: number;
  /**
   * For an event whose id was used by one with another name or payload. `"skip"` takes it for a
   * duplicate, which loses it if it is not one. Default: `"park"`.
   */
  onConflict?: "park" | "skip";
  /**
   * For an event that no handler takes. `"retry"` offers it again after each of `retryDelaysMs`, in
   * case a newer release is rolling out, and then parks it. `"ignore"` drops it. Default: `"retry"`.
   */
  onUnknown?: "retry" | "ignore";
  /** What the broker's own `consumer_timeout` is set to. Default: 1800000, as the broker's. */
  consumerTimeoutMs?: number;
  /** The delay queues are named `<prefix>.<ms>`. Default: `<queue>.retry`. */
  retryQueuePrefix?: string;
  /**
   * `"side-queues"` declares only the delay and parking queues, around a queue that someone else
   * owns. `"none"` declares nothing. What is not declared must exist at start-up. Default: `"all"`.
   */
  declare?: "all" | "side-queues" | "none";
  /** For the main queue alone. Default: `"quorum"`. */
  queueType?: "quorum" | "classic";
  /** With this many messages waiting, publishes reject with `QUEUE_FULL`. Default: no limit. */
  maxLength?: number;
  /** As `maxLength`, in bytes of bodies. Default: no limit. */
  maxBytes?: number;
  /** The broker delivers to one worker at a time, and the others stand by. Default: false. */
  singleActiveConsumer?: boolean;
  /** Bindings from one exchange to another, declared with the queue. Default: none. */
  exchangeBindings?: readonly { from: ExchangeOption; to: ExchangeOption; key: string }[];
}

/** What keeps the events of one key in the queue's order. */
export interface OrderOptions<Payload = unknown> {
  /**
   * Events with the same key run one at a time, through retries, deploys and crashes. It implies
   * `singleActiveConsumer`, and makes `prefetch` 512 by default. Default: no order is kept.
   */
  orderBy?: (event: ReceivedEvent<Payload>, message: ReceivedMessage) => string | number | bigint;
  /**
   * For the events behind one that is parked. `"block"` parks them too, until it is replayed or
   * discarded. `"continue"` runs them. Default: `"block"`.
   */
  onParked?: "block" | "continue";
}

/** The same on every worker, since a queue that takes back windows of different sizes can mix them up. */
const ORDERED_PREFETCH = 512;

/** What {@link defineConsumer} takes: a queue, and one handler or several. */
export type ConsumerOptions<Payload, Tx = unknown> = QueueOptions &
  FlowOptions<Payload> &
  OrderOptions<Payload> &
  (
    | (AnyHandler<Payload, Tx> & { handlers?: never })
    | {
        /** Chosen by the AMQP `type`, or else by the routing key. Made by `defineHandler`. */
        handlers: readonly Handler<Tx>[];
      }
  );

type Limit = "maxLength" | "maxBytes" | "prefetch";

/** A queue with its handlers and every default filled in. Made by {@link defineConsumer}. */
export interface Consumer<Tx = unknown>
  extends
    Readonly<Required<Omit<QueueOptions, Limit | "exchangeBindings">>>,
    Readonly<Pick<QueueOptions, Limit>>,
    Readonly<OrderOptions> {
  readonly exchangeBindings: readonly { from: Exchange; to: Exchange; key: string }[];
  readonly handlers: readonly Handler<Tx>[];
  /** The largest batch that one of its handlers takes, or 1. */
  readonly batchSize: number;
  readonly rateLimit?: RateLimitOptions | undefined;
  readonly breaker?: Required<BreakerOptions> | undefined;
}

const consumerOptions = option.optionsOf({
  queue: option.name,
  event: v.optional(v.unknown()),
  handle: v.optional(v.unknown()),
  handleBatch: v.optional(v.unknown()),
  batch: v.optional(v.unknown()),
  key: v.optional(v.unknown()),
  bindings: v.optional(v.unknown()),
  handlers: v.optional(option.listOf(option.objectWith<Handler>("bindings", "a defineHandler()"))),
  concurrency: v.optional(option.wholeNumber(1, 65_535)),
  prefetch: v.optional(option.wholeNumber(1, 65_535)),
  retryDelaysMs: v.optional(
    option.listOf(option.wholeNumber(1, option.MAX_TTL_MS)),
    DEFAULT_DELAYS_MS,
  ),
  rateLimit: rateLimitOption,
  breaker: breakerOption,
  orderBy: v.optional(option.callback<OrderOptions["orderBy"]>()),
  onParked: v.optional(option.oneOf("block", "continue")),
  timeoutMs: v.optional(option.wholeNumber(1), 300_000),
  leaseMs: leaseMsOption,
  doneTtlMs: doneTtlMsOption,
  stepTtlMs: v.optional(option.wholeNumber(1), 2_592_000_000),
  onConflict: v.optional(option.oneOf("park", "skip"), "park"),
  onUnknown: v.optional(option.oneOf("retry", "ignore"), "retry"),
  consumerTimeoutMs: v.optional(option.wholeNumber(1), 1_800_000),
  retryQueuePrefix: v.optional(option.name),
  declare: v.optional(option.oneOf("all", "side-queues", "none"), "all"),
  queueType: v.optional(option.oneOf("quorum", "classic"), "quorum"),
  maxLength: v.optional(option.wholeNumber(1)),
  maxBytes: v.optional(option.wholeNumber(1)),
  singleActiveConsumer: v.optional(v.boolean("must be true or false")),
  exchangeBindings: v.optional(
    option.listOf(
      option.optionsOf({ from: exchangeOption, to: exchangeOption, key: option.shortText }),
    ),
    [],
  ),
});

/** Describes a queue and what to do with its events. Nothing runs until `startWorker`. */
export function defineConsumer<Tx = unknown, Payload = unknown>(
  options: ConsumerOptions<Payload, Tx>,
): Consumer<Tx> {
  const consumer = parseConsumer(options);
  const fault = findContradiction(consumer);
  if (fault) throw option.invalidOptions(`defineConsumer ${quote(consumer.queue)}`, fault);
  return consumer;
}

/** Checks each option by itself, and fills in the defaults. */
export function parseConsumer(options: QueueOptions & { handlers?: unknown }): Consumer {
  const parsed = option.parseOptions("defineConsumer", consumerOptions, options);
  const {
    event,
    handle,
    handleBatch,
    batch,
    key,
    bindings,
    handlers: given,
    ...queueOptions
  } = parsed;
  const where = `defineConsumer ${quote(parsed.queue)}`;
  if (given && (event ?? handle ?? handleBatch ?? batch ?? key ?? bindings) !== undefined) {
    throw option.invalidOptions(
      where,
      "with handlers, event, handle, key and bindings go in each, and so do batches",
    );
  }
  const handlers = given ?? [
    parseHandler(where, { event, handle, handleBatch, batch, key, bindings }),
  ];
  const batchSize = Math.max(1, ...handlers.map((each) => each.batch?.size ?? 1));
  return {
    ...queueOptions,
    batchSize,
    singleActiveConsumer: parsed.singleActiveConsumer ?? parsed.orderBy !== undefined,
    prefetch: parsed.prefetch ?? (parsed.orderBy && ORDERED_PREFETCH),
    concurrency: parsed.concurrency ?? defaultConcurrency(parsed, batchSize),
    retryQueuePrefix: parsed.retryQueuePrefix ?? `${parsed.queue}.retry`,
    handlers,
  };
}

function defaultConcurrency(
  { prefetch, declare, singleActiveConsumer }: QueueOptions,
  batchSize: number,
): number {
  if (prefetch) return Math.ceil(prefetch / batchSize);
  // A window that cannot adapt holds a batch for every slot, however large the messages are.
  return batchSize > 1 && (declare !== "all" || singleActiveConsumer) ? 2 : 10;
}

/** Whether the consumer promises order: by key, or by taking one message at a time from the whole queue. */
export function keepsOrder(consumer: Consumer): boolean {
  const { orderBy, singleActiveConsumer, prefetch, concurrency, batchSize } = consumer;
  return (
    orderBy !== undefined || (singleActiveConsumer && (prefetch ?? concurrency * batchSize) === 1)
  );
}

/**
 * How often to look for messages that have waited in the window since the last look. One can wait
 * twice this long for its key, as long for its flow, and still run within the broker's consumer timeout.
 */
export function patienceOf({ consumerTimeoutMs, timeoutMs }: Consumer): number {
  return Math.max((consumerTimeoutMs - timeoutMs) / 4, WAIT_MS);
}
