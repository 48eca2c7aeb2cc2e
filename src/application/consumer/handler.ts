import * as v from "valibot";
import type { FollowUpOptions } from "../effects/follow-ups.ts";
import type { Stored } from "../effects/step-result.ts";
import { type EventDefinition, eventOption, type ReceivedEvent } from "../events/event.ts";
import type { ReceivedMessage } from "../formats/format.ts";
import type { GuardContext } from "../guard/lease.ts";
import * as option from "../options.ts";
import type { Headers, Properties } from "../ports/broker.ts";

/** What a handler is told about its run. */
export interface HandlerContext<Tx = unknown> extends GuardContext<Tx> {
  /** The queue that the message came from. */
  readonly queue: string;
  /** Counts from 1. Only failures raise it: a redelivery or an outage does not. */
  readonly attempt: number;
  /** What tells duplicates apart: the business key, or else the event's id. */
  readonly key: string;
  /** The routing key that the producer used, on a retry too. */
  readonly routingKey: string;
  /** The message's AMQP headers. */
  readonly headers: Headers;
  /** The AMQP `correlation_id`, if the producer set one. */
  readonly correlationId: string | undefined;
  /** The AMQP properties that the producer set, such as `replyTo` and `appId`. */
  readonly properties: Properties;
  /**
   * Runs `work` and records its result, unless an earlier attempt has: then gives the record. `work`
   * gets a key that is the same on every attempt, to pass to an API as its idempotency key. The
   * result has been through JSON, on the first attempt too.
   */
  readonly step: <T>(name: string, work: (key: string) => T | Promise<T>) => Promise<Stored<T>>;
  /**
   * Queues a follow-up event, sent only if the handler succeeds. Its id is the same on every
   * attempt, so a repeat is a duplicate downstream.
   */
  readonly publish: <Input>(
    event: EventDefinition<Input, unknown>,
    payload: NoInfer<Input>,
    options?: FollowUpOptions,
  ) => void;
  /** Adds headers to every follow-up of this run. For middleware, to pass on a trace or a tenant. */
  readonly carry: (headers: Headers) => void;
  /** The worker's time, which in `TestWorker` is virtual. */
  readonly now: () => Date;
}

/** One kind of event and what to do with it. */
export interface HandlerOptions<Payload, Tx = unknown> {
  /** What arrives. Made by `defineEvent`. */
  event: EventDefinition<unknown, Payload>;
  /** Return to mark the event done. Throw to retry it, or throw `PermanentError` to park it. */
  handle: (event: ReceivedEvent<Payload>, context: HandlerContext<Tx>) => unknown;
  /**
   * A business key: events of this name with the same key are duplicates, and need no id of their
   * own. Default: the id.
   */
  key?: (event: ReceivedEvent<Payload>, message: ReceivedMessage) => string;
  /**
   * Binding keys, with `*` and `#` on a topic exchange. The handler takes all that they match, even
   * under a type that no handler names. Default: the event's routing key, for this event alone.
   */
  bindings?: readonly string[];
}

/** What `handleBatch` is told about its run. `tx` and `signal` are those of the whole batch. */
export interface BatchContext<Tx = unknown>
  extends GuardContext<Tx>, Pick<HandlerContext, "queue" | "now"> {
  /** One event's own context, with its attempt, headers, `step` and `publish`. */
  readonly of: (event: ReceivedEvent<unknown>) => HandlerContext<Tx>;
  /** Fails one event as if its handler had thrown `error`. With `tx`, the others then run again. */
  readonly fail: (event: ReceivedEvent<unknown>, error: unknown) => void;
}

/** How events are gathered for `handleBatch`. */
export interface BatchOptions {
  /** Most events in one call, up to 10000. Default: 100. */
  size?: number;
  /** How long a batch that is not full waits for more, from its first event. Default: 50. */
  waitMs?: number;
}

/** One kind of event, and what to do with several of it at once. */
export interface BatchHandlerOptions<Payload, Tx = unknown> extends Omit<
  HandlerOptions<Payload, Tx>,
  "handle"
> {
  /** Return to mark each event done. If it throws, the batch is halved until the culprit is alone. */
  handleBatch: (events: ReceivedEvent<Payload>[], context: BatchContext<Tx>) => unknown;
  /** Default: up to 100 events, gathered for up to 50 ms. */
  batch?: BatchOptions;
}

/** A handler for one event at a time, or for batches. */
export type AnyHandler<Payload, Tx> =
  | (HandlerOptions<Payload, Tx> & { handleBatch?: never; batch?: never })
  | (BatchHandlerOptions<Payload, Tx> & { handle?: never });

/** One entry of a consumer's `handlers`. Made by {@link defineHandler}. */
export type Handler<Tx = unknown> = Readonly<
  Omit<HandlerOptions<unknown, Tx>, "handle"> & {
    handle?: HandlerOptions<unknown, Tx>["handle"];
    handleBatch?: BatchHandlerOptions<unknown, Tx>["handleBatch"];
    batch?: Required<BatchOptions> | undefined;
  }
>;

export function bindingsOf({ bindings, event }: Handler<never>): readonly string[] {
  return bindings ?? [event.routingKey];
}

const handlerOptions = option.optionsOf({
  event: eventOption,
  handle: v.optional(option.callback<Handler["handle"]>()),
  handleBatch: v.optional(option.callback<Handler["handleBatch"]>()),
  batch: v.optional(
    option.optionsOf({
      size: v.optional(option.wholeNumber(1, 10_000)),
      waitMs: v.optional(option.wholeNumber(0)),
    }),
  ),
  key: v.optional(option.callback<Handler["key"]>()),
  bindings: v.optional(option.listOf(option.shortText)),
});

/** Pairs an event with its typed handler, for a queue that carries several kinds of event. */
export function defineHandler<Tx = unknown, Payload = unknown>(
  options: AnyHandler<Payload, Tx>,
): Handler<Tx> {
  return parseHandler("defineHandler", options);
}

export function parseHandler(where: string, options: unknown): Handler {
  const { batch, ...handler } = option.parseOptions(where, handlerOptions, options);
  const { event, handle, handleBatch, bindings } = handler;
  if (!handle && !handleBatch)
    throw option.invalidOptions(where, "handle must be a function, unless there is a handleBatch");
  if (handle && (handleBatch ?? batch))
    throw option.invalidOptions(where, "give either handle, or handleBatch and its batch");
  if (bindings && !event.exchange) {
    throw option.invalidOptions(where, "bindings need an exchange; set one in defineEvent");
  }
  const wildcard = bindings?.find((binding) => /(?:^|\.)[*#](?:\.|$)/.test(binding));
  if (wildcard && event.exchange?.type === "direct") {
    const fault = `the binding "${wildcard}" has a wildcard, which only a topic exchange reads`;
    throw option.invalidOptions(where, fault);
  }
  const { size = 100, waitMs = 50 } = batch ?? {};
  return { ...handler, bindings, batch: handleBatch && { size, waitMs } };
}
