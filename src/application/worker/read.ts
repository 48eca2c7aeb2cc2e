import type { Consumer } from "../consumer/consumer.ts";
import type { Handler } from "../consumer/handler.ts";
import { isStableId } from "../effects/stable-id.ts";
import { OncehopError } from "../errors.ts";
import { inflatedSize } from "../events/compression.ts";
import type { ReceivedEvent } from "../events/event.ts";
import { fingerprintOf } from "../events/fingerprint.ts";
import { andThen, idOf, validate } from "../events/read-event.ts";
import { type Contents, Received } from "../formats/format.ts";
import { keyPrefix } from "../guard/store-key.ts";
import { CAUSATION_HEADER } from "../headers.ts";
import type { Delivery } from "../ports/broker.ts";
import { type Clock, within } from "../ports/clock.ts";
import { dispatch, nameOf } from "./dispatch.ts";
import type { Outcome } from "./fate.ts";
import type { History } from "./history.ts";
import { keyFrom, numbersAsText, withLazyId } from "./keys.ts";
import { type Reading, Readings } from "./readings.ts";

/** A delivery that has not been read yet. */
export interface Arrival {
  readonly delivery: Delivery;
  readonly history: History;
  /** Aborts when the delivery should no longer start: at a pause, a stop or a lost subscription. */
  readonly signal: AbortSignal;
}

/** A delivery that has been understood, and the handler that it is for. */
export interface Job extends Arrival {
  readonly handler: Handler;
  readonly event: ReceivedEvent<unknown>;
  readonly key: string;
  readonly storeKey: string;
  /** Undefined for an event that is known by its key alone. */
  readonly fingerprint: string | undefined;
  /** Under a rate limit with a `key`. */
  readonly rateKey: string | undefined;
  /** With `orderBy`. */
  readonly orderKey: string | undefined;
  /** With `handleBatch`: how long the last batch that it was in ran, and who waits for its outcome. */
  handlerMs: number | undefined;
  onOutcome: ((outcome: Outcome) => void) | undefined;
}

export type Reader = (arrival: Arrival) => Job | Promise<Job>;

/**
 * The reader fails with `INVALID_MESSAGE` if no attempt at a delivery could ever succeed, with
 * `UNKNOWN_EVENT` if no handler takes it, with `TIMEOUT` if a codec or a schema takes too long, with
 * the signal's reason if that aborts first, and with a `RetryLater` that the user's code throws.
 */
export function jobReader(consumer: Consumer, namespace: string | undefined, clock: Clock): Reader {
  const { queue, handlers, onConflict, timeoutMs, rateLimit, orderBy } = consumer;
  const orderKeyOf = orderBy && numbersAsText(orderBy);
  const rateKeyOf = rateLimit?.key && numbersAsText(rateLimit.key);
  const prefixes = new Map(
    handlers.map((handler) => [
      handler,
      keyPrefix(namespace, queue, handler.key && handler.event.name),
    ]),
  );

  function inTime<T>(reading: Promise<T>, signal: AbortSignal): Promise<T> {
    const fault = `reading the message took over timeoutMs (${timeoutMs})`;
    const late = (): Promise<never> =>
      Promise.reject(
        signal.aborted ? (signal.reason as Error) : new OncehopError("TIMEOUT", fault),
      );
    return within(clock, timeoutMs, reading, late, signal, "timeout");
  }

  function jobOf(
    arrival: Arrival,
    reading: Reading,
    contents: Contents,
    { message }: Readings,
  ): Job | Promise<Job> {
    const { delivery, history, signal } = arrival;
    const { handler } = reading;
    const id = idOf(handler.event, contents);
    const hasId = typeof id === "string";
    if (!hasId && !handler.key) throw id();
    const isCompared =
      hasId && !handler.key && onConflict === "park" && !isFollowUp(id, handler, delivery);
    // Before the schema, which may change the payload in place.
    const fingerprint = !isCompared
      ? undefined
      : (history.fingerprint ??
        fingerprintOf(nameOf(reading, history), contents.payload, delivery.body));
    return andThen(
      validate(handler.event.payload, hasId ? id : "", contents, message),
      (checked) => {
        const key = handler.key
          ? keyFrom("key", handler.key, handler, withLazyId(checked, id), message)
          : checked.id;
        const event = hasId ? checked : { ...checked, id: key };
        const storeKey = prefixes.get(handler)! + key;
        const rateKey = rateKeyOf && keyFrom("rateLimit.key", rateKeyOf, handler, event, message);
        const orderKey = orderKeyOf && keyFrom("orderBy", orderKeyOf, handler, event, message);
        return {
          delivery,
          history,
          signal,
          handler,
          event,
          key,
          storeKey,
          fingerprint,
          rateKey,
          orderKey,
          handlerMs: undefined,
          onOutcome: undefined,
        };
      },
    );
  }

  return (arrival) => {
    const readings = new Readings(
      arrival.delivery,
      new Received(arrival.delivery, arrival.history),
    );
    const job = andThen(dispatch(consumer, readings), (reading) =>
      andThen(readings.contents(reading), (contents) =>
        jobOf(arrival, reading, contents, readings),
      ),
    );
    return job instanceof Promise ? inTime(job, arrival.signal) : job;
  };
}

/** The most bytes that reading the delivery will give, before it is known which event it is. */
export function decodedSize({ handlers }: Consumer, delivery: Delivery): number {
  const { length } = delivery.body;
  const inflated = inflatedSize(delivery);
  if (inflated === length) return length;
  return Math.min(
    inflated,
    Math.max(...handlers.map(({ event }) => event.limits.maxInflatedBytes)),
  );
}

/** A handler that runs again sends the same follow-up, though its payload may hold a newer time. */
function isFollowUp(id: string, { event }: Handler, delivery: Delivery): boolean {
  if (!(CAUSATION_HEADER in delivery.headers) || event.format.idField) return false;
  // A format may put something before the id that it was given, as CloudEvents does its source.
  return isStableId(id.slice(id.lastIndexOf("#") + 1));
}
