import * as v from "valibot";
import * as option from "../options.ts";
import type { Broker } from "../ports/broker.ts";
import { type EventDefinition, eventOption } from "./event.ts";
import { type PublishOptions, writeEvent } from "./write-event.ts";

/** Sends one kind of event. This is the port for use cases to depend on. */
export interface Publisher<Payload> {
  /**
   * Resolves to the event's id once the broker has routed and confirmed it. After `UNCONFIRMED`,
   * try again with the error's `id`: consumers then see one event, however many copies arrive.
   */
  publish(payload: Payload, options?: PublishOptions): Promise<string>;
}

/** A {@link Publisher} that also sends in bulk. */
export interface BulkPublisher<Payload> extends Publisher<Payload> {
  /**
   * Publishes each event, reading `events` no faster than the broker confirms. One failure stops no
   * other. Resolves to a result for each, in their order.
   */
  publishAll(
    events: Iterable<Publication<Payload>> | AsyncIterable<Publication<Payload>>,
    options?: PublishAllOptions,
  ): Promise<PublishResult[]>;
}

/** One event for {@link BulkPublisher.publishAll}. */
export interface Publication<Payload> extends PublishOptions {
  payload: Payload;
}

/** What {@link BulkPublisher.publishAll} takes. */
export interface PublishAllOptions {
  /** Most events unconfirmed at once. Default: 256. */
  concurrency?: number;
  /** Called as each result comes in, with the event's position. Default: none. */
  onResult?: (result: PublishResult, index: number) => void;
}

/** What became of one event of a bulk publish. */
export type PublishResult =
  { readonly ok: true; readonly id: string } | { readonly ok: false; readonly error: Error };

export const brokerOption: v.GenericSchema<Broker> = option.objectWith<Broker>(
  "consume",
  "a broker, such as rabbitmq(url)",
);

const publisherArguments = v.object({ broker: brokerOption, event: eventOption });

const publishAllOptions = option.optionsOf({
  concurrency: v.optional(option.wholeNumber(1), 256),
  onResult: v.optional(option.callback<NonNullable<PublishAllOptions["onResult"]>>()),
});

/** Makes a publisher for one event. It declares nothing: queues belong to their consumers. */
export function createPublisher<Input>(
  broker: Broker,
  event: EventDefinition<Input, unknown>,
): BulkPublisher<Input> {
  option.parseOptions("createPublisher", publisherArguments, { broker, event });

  async function publish(payload: Input, options: PublishOptions = {}): Promise<string> {
    const message = await writeEvent(event, payload, options);
    await broker.publish(message);
    return message.messageId;
  }

  return { publish, publishAll: (events, options) => publishAll({ publish }, events, options) };
}

async function publishAll<Payload>(
  publisher: Publisher<Payload>,
  events: Iterable<Publication<Payload>> | AsyncIterable<Publication<Payload>>,
  options: PublishAllOptions = {},
): Promise<PublishResult[]> {
  const { concurrency, onResult } = option.parseOptions("publishAll", publishAllOptions, options);
  const results: PublishResult[] = [];
  const listenerErrors: unknown[] = [];
  let started = 0;
  let unconfirmed = 0;
  let wake: (() => void) | undefined;

  function record(index: number, result: PublishResult): void {
    results[index] = result;
    unconfirmed--;
    wake?.();
    try {
      onResult?.(result, index);
    } catch (error) {
      listenerErrors.push(error);
    }
  }

  const nextResult = (): Promise<void> => new Promise((resolve) => (wake = resolve));

  try {
    for await (const { payload, ...publishOptions } of events) {
      const index = started++;
      unconfirmed++;
      publisher.publish(payload, publishOptions).then(
        (id) => record(index, { ok: true, id }),
        (error: Error) => record(index, { ok: false, error }),
      );
      while (unconfirmed >= concurrency) await nextResult();
      if (listenerErrors.length > 0) break;
    }
  } finally {
    // Even when `events` throws, nothing is left in flight behind the caller's back.
    while (unconfirmed > 0) await nextResult();
  }
  if (listenerErrors.length > 0) throw listenerErrors[0];
  return results;
}
