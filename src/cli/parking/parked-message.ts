import { createHash } from "node:crypto";
import * as v from "valibot";
import type { Consumer } from "../../application/consumer/consumer.ts";
import type { OncehopError } from "../../application/errors.ts";
import { idAsText, normalizeId } from "../../application/events/id.ts";
import { readEvent } from "../../application/events/read-event.ts";
import { valueAt } from "../../application/events/schema.ts";
import { parseTimestamp } from "../../application/events/timestamp.ts";
import { keyPrefix, storeKey } from "../../application/guard/store-key.ts";
import { HEADER } from "../../application/headers.ts";
import { idIn } from "../../application/order/holds.ts";
import { type Delivery, NO_HEADERS } from "../../application/ports/broker.ts";
import { PARK_REASONS } from "../../application/ports/observer.ts";
import { systemClock } from "../../application/system-clock.ts";
import { deathIn, type History, readHistory } from "../../application/worker/history.ts";
import { jobReader } from "../../application/worker/read.ts";

/** The worker's reasons, the broker's, and the one for a message that says neither. */
export const REASONS: readonly string[] = [
  ...PARK_REASONS,
  ...["rejected", "expired", "maxlen", "delivery_limit"],
  "unstated",
];

/** What can be told of a parked message. */
export interface Facts {
  /** The event's id. A message with none gets a digest of its body, so that it can be chosen. */
  readonly id: string;
  /** Its key in the store, unless it could not be read that far. */
  readonly key: string | undefined;
  readonly reason: string;
  readonly error: string;
  readonly attempts: number | undefined;
  readonly parkedAt: Date | undefined;
}

export interface ParkedMessage {
  readonly facts: Facts;
  readonly delivery: Delivery;
  readonly history: History;
}

export function parkedReader(
  consumer: Consumer,
  namespace: string | undefined,
): (delivery: Delivery) => Promise<ParkedMessage> {
  const readJob = jobReader(consumer, namespace, systemClock);
  const { signal } = new AbortController();
  const anyEvent = { ...consumer.handlers[0]!.event, payload: v.unknown() };

  /** As the worker would have found them. Without --config, every event is an unknown one. */
  const identify = (delivery: Delivery, history: History): Promise<Pick<Facts, "id" | "key">> =>
    Promise.resolve({ delivery, history, signal })
      .then(readJob)
      .then(({ event, storeKey }) => ({ id: event.id, key: storeKey }))
      .catch(async (error: OncehopError) => {
        if (error.code !== "UNKNOWN_EVENT") throw error;
        const { id } = await readEvent(anyEvent, delivery);
        return { id, key: storeKey(keyPrefix(namespace, consumer.queue), id) };
      })
      .catch(({ id }: OncehopError) => ({
        id: id || delivery.messageId || digestOf(delivery),
        key: undefined,
      }));

  return async (delivery) => {
    const history = readHistory(delivery, consumer.queue);
    // The broker's record is the newer one, since a worker's copy drops it.
    const death = deathIn(consumer.queue, delivery);
    const ours = death ? NO_HEADERS : delivery.headers;
    const id = textIn(ours[HEADER.eventId]);
    const error = [ours[HEADER.errorClass], ours[HEADER.errorMessage]].map(textIn).filter(Boolean);
    const attempts = ours[HEADER.attempts];
    const time = valueAt(death, ["time"]);
    const facts: Facts = {
      ...(id ? { id, key: textIn(ours[HEADER.key]) } : await identify(delivery, history)),
      reason: textIn(ours[HEADER.reason] ?? valueAt(death, ["reason"])) ?? "unstated",
      error: death ? "dead-lettered by the broker" : error.join(": "),
      attempts: typeof attempts === "number" ? attempts : undefined,
      parkedAt: time instanceof Date ? time : parseTimestamp(ours[HEADER.parkedAt]),
    };
    return { facts, delivery, history };
  };
}

/** Messages must match each filter that is given. */
interface Filter {
  readonly id?: readonly string[] | undefined;
  readonly reason?: string | undefined;
  readonly error?: string | undefined;
}

export function matcher(filter: Filter): (message: { facts: Facts }) => boolean {
  const ids = filter.id && new Set(filter.id.map(normalizeId));
  const errorPart = filter.error?.toLowerCase() ?? "";
  return ({ facts: { id, key, reason, error } }) =>
    (!ids || ids.has(normalizeId(id)) || ids.has(idIn(key ?? ""))) &&
    (!filter.reason || reason === filter.reason) &&
    error.toLowerCase().includes(errorPart);
}

function textIn(value: unknown): string | undefined {
  const text = idAsText(value);
  return typeof text === "string" ? text : undefined;
}

function digestOf({ body }: Delivery): string {
  return `body-${createHash("sha256").update(body).digest("hex").slice(0, 12)}`;
}
