import * as v from "valibot";
import { ignore, type OncehopError } from "../errors.ts";
import * as option from "../options.ts";
import type { OutgoingMessage, Sink } from "../ports/broker.ts";
import { within } from "../ports/clock.ts";
import type { Observer } from "../ports/observer.ts";
import { observedPublish, reportTo } from "../reporting.ts";
import { systemClock } from "../system-clock.ts";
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
   * other. Resolves to a result for each, in their order. If `events` or `onResult` throws, it reads
   * no further, lets those in flight finish, and rejects with that error.
   */
  publishAll(
    events: Iterable<Publication<Payload>> | AsyncIterable<Publication<Payload>>,
    options?: PublishAllOptions,
  ): Promise<PublishResult[]>;
}

/** What {@link createPublisher} takes. */
export interface PublisherOptions {
  /** Each gets a `published` report for every message that is sent. Default: none. */
  observers?: readonly Observer[];
}

/** One event for {@link BulkPublisher.publishAll}. */
export interface Publication<Payload> extends PublishOptions {
  payload: Payload;
}

/** What {@link BulkPublisher.publishAll} takes. */
export interface PublishAllOptions {
  /** Most events unconfirmed at once. Default: 256. */
  concurrency?: number;
  /** Called, and awaited, as each result comes in, with the event's position. Default: none. */
  onResult?: (result: PublishResult, index: number) => unknown;
}

/** What became of one event of a bulk publish. */
export type PublishResult =
  { readonly ok: true; readonly id: string } | { readonly ok: false; readonly error: OncehopError };

export const sinkOption: v.GenericSchema<Sink> = option.objectWith<Sink>(
  "publish",
  "a broker, such as rabbitmq(url), or an outbox",
);

const publisherArguments = v.object({ broker: sinkOption, event: eventOption });

const publisherOptions = option.optionsOf({
  observers: v.optional(option.listOf(option.callback<Observer>())),
});

const publishAllOptions = option.optionsOf({
  concurrency: v.optional(option.wholeNumber(1), 256),
  onResult: v.optional(option.callback<NonNullable<PublishAllOptions["onResult"]>>()),
});

/** Makes a publisher for one event. It declares nothing: queues belong to their consumers. */
export function createPublisher<Input>(
  broker: Sink,
  event: EventDefinition<Input, unknown>,
  options: PublisherOptions = {},
): BulkPublisher<Input> {
  option.parseOptions("createPublisher", publisherArguments, { broker, event });
  const { observers } = option.parseOptions("createPublisher", publisherOptions, options);
  const sink = observers ? { publish: observedPublish(broker, reportTo(observers)) } : broker;

  /** A close that follows in the same tick must wait for what has yet to reach the broker. */
  const expected = <T>(publishing: Promise<T>): Promise<T> =>
    broker.expect?.(publishing) ?? publishing;

  async function send(message: OutgoingMessage): Promise<string> {
    await sink.publish(message);
    return message.messageId;
  }

  function publish(payload: Input, options: PublishOptions = {}): Promise<string> {
    try {
      const written = writeEvent(event, payload, options);
      const mustWait = written instanceof Promise || preparing.has(broker);
      return mustWait ? expected(inOrder(broker, written, send)) : send(written);
    } catch (error) {
      return Promise.reject(error as Error);
    }
  }

  return {
    publish,
    publishAll: (events, options) => expected(publishAll({ publish }, events, options)),
  };
}

/** For each sink: resolves once every publish that an async schema or codec has held up is handed over. */
const preparing = new WeakMap<Sink, Promise<unknown>>();

/** How long a publish waits for an earlier one's schema or codec, which may hang, or itself publish. */
const PREPARE_PATIENCE_MS = 10_000;

/** Sends a message once it is written, and after those that were published before it. */
function inOrder(
  sink: Sink,
  written: OutgoingMessage | Promise<OutgoingMessage>,
  send: (message: OutgoingMessage) => Promise<string>,
): Promise<string> {
  const earlier = preparing.get(sink);
  const ready = Promise.allSettled([written, earlier]);
  // In an array, so that the next publish waits for the call and not for the confirm.
  const handing = ready.then(() => written).then((message) => [send(message)] as const);
  const latest = within(systemClock, PREPARE_PATIENCE_MS, handing.catch(ignore), ignore).then(
    () => {
      if (preparing.get(sink) === latest) preparing.delete(sink);
    },
  );
  preparing.set(sink, latest);
  return handing.then(([sending]) => sending);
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
  let unfinished = 0;
  let wake: (() => void) | undefined;

  async function send(publication: Publication<Payload>, index: number): Promise<void> {
    unfinished++;
    results[index] = await resultOf(publisher, publication);
    try {
      await onResult?.(results[index], index);
    } catch (error) {
      listenerErrors.push(error);
    }
    unfinished--;
    wake?.();
  }

  const nextResult = (): Promise<void> => new Promise((resolve) => (wake = resolve));

  try {
    for await (const publication of events) {
      void send(publication, started++);
      while (unfinished >= concurrency) await nextResult();
      if (listenerErrors.length > 0) break;
    }
  } finally {
    // Even when `events` throws, nothing is left in flight behind the caller's back.
    while (unfinished > 0) await nextResult();
  }
  if (listenerErrors.length > 0) throw listenerErrors[0];
  return results;
}

async function resultOf<Payload>(
  publisher: Publisher<Payload>,
  publication: Publication<Payload>,
): Promise<PublishResult> {
  try {
    if (!("payload" in Object(publication))) {
      throw option.invalidOptions("publishAll", "give each event as { payload }");
    }
    const { payload, ...options } = publication;
    return { ok: true, id: await publisher.publish(payload, options) };
  } catch (error) {
    return { ok: false, error: error as OncehopError };
  }
}
