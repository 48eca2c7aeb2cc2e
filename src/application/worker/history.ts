import { describeError } from "../error-text.ts";
import { isFingerprint } from "../events/fingerprint.ts";
import { idAsText } from "../events/id.ts";
import { valueAt } from "../events/schema.ts";
import { HEADER } from "../headers.ts";
import {
  type Delivery,
  type HeaderChanges,
  type HeaderValue,
  MAX_PRIORITY,
  NO_HEADERS,
} from "../ports/broker.ts";
import type { Fate, ParkReason } from "../ports/observer.ts";

/** What a message has been through. It travels in headers, from each copy to the next. */
export interface History {
  /** The attempt that this delivery is, from 1. */
  readonly attempt: number;
  /** It was once in the hands of a worker that never settled it, and may be what killed it. */
  suspect: boolean;
  /** Its runs that an outage of the store ended, which spent no attempt. */
  readonly interruptions: number;
  /** How often it came to a worker that had no handler for it, which spent no attempt either. */
  readonly unknown: number;
  /** How long its handlers have asked it to wait in all. */
  deferredMs: number;
  /** The largest batch that it may join, once one that it was in has failed. */
  batchSize: number | undefined;
  /** When it first failed, if its consumer has a breaker. */
  failingSince: number | undefined;
  /** When it is due. A policy's shorter TTL, or one hop of a long wait, brings it back earlier. */
  readonly notBefore: number;
  /** For a copy that is back before its time or its turn, whose body is not read. */
  eventId: string | undefined;
  /** With `orderBy`: its key, and its own key in the store, which together name its place. */
  order: { readonly key: string; readonly event: string } | undefined;
  /** The one that it was parked with, so that it is the same event after someone edits its body. */
  readonly fingerprint: string | undefined;
  /** Where the producer sent it. */
  readonly exchange: string;
  readonly routingKey: string;
  /** The one that the producer gave it. */
  readonly priority: number | undefined;
}

export function readHistory(delivery: Delivery, queue: string): History {
  const { headers } = delivery;
  // The broker's own parking keeps our counts. A message that is back from there starts afresh.
  const death = deathIn(queue, delivery);
  const counts = death ? NO_HEADERS : headers;
  const exchange = headers[HEADER.exchange] ?? valueAt(death, ["exchange"]);
  const routingKey = headers[HEADER.routingKey] ?? valueAt(death, ["routing-keys", 0]);
  const key = headers[HEADER.orderKey];
  const event = headers[HEADER.key];
  const order = typeof key === "string" && typeof event === "string" ? { key, event } : undefined;
  const eventId = (order ? headers : counts)[HEADER.eventId];
  const priority = headers[HEADER.priority];
  const fingerprint = idAsText(headers[HEADER.fingerprint]);
  return {
    attempt: countIn(counts[HEADER.attempt]) || 1,
    interruptions: countIn(counts[HEADER.interruptions]),
    unknown: countIn(counts[HEADER.unknown]),
    eventId:
      typeof eventId === "string" && (order ?? counts[HEADER.notBefore]) ? eventId : undefined,
    order,
    fingerprint: isFingerprint(fingerprint) ? fingerprint : undefined,
    deferredMs: countIn(counts[HEADER.deferredMs]),
    batchSize: countIn(counts[HEADER.batchSize]) || undefined,
    failingSince: countIn(counts[HEADER.failingSince]) || undefined,
    notBefore: countIn(counts[HEADER.notBefore]),
    suspect: delivery.redelivered || headers[HEADER.suspect] === true,
    exchange: typeof exchange === "string" ? exchange : delivery.exchange,
    routingKey: typeof routingKey === "string" ? routingKey : delivery.routingKey,
    priority:
      priority === undefined ? delivery.priority : Math.min(countIn(priority), MAX_PRIORITY),
  };
}

/** A tool that moves messages may have turned a number into text, or into nonsense. */
function countIn(value: HeaderValue | undefined): number {
  const count = typeof value === "string" ? Number(value) : value;
  return Number.isSafeInteger(count) ? Math.max(count as number, 0) : 0;
}

/** The broker's record of having dead-lettered the message from `queue`, with the route it came by. */
export function deathIn(queue: string, { headers }: Delivery): unknown {
  const deaths = headers["x-death"];
  if (!Array.isArray(deaths)) return undefined;
  return deaths.findLast((death) => valueAt(death, ["queue"]) === queue);
}

export const ALL_REMOVED: HeaderChanges = Object.fromEntries(
  Object.values(HEADER).map((name) => [name, undefined]),
);

/** Headers for a copy with no past but its origin. */
export function freshHeaders(history: History): HeaderChanges {
  const { exchange, routingKey, fingerprint, order, eventId } = history;
  return {
    ...ALL_REMOVED,
    [HEADER.exchange]: exchange,
    [HEADER.routingKey]: routingKey,
    [HEADER.fingerprint]: fingerprint,
    [HEADER.orderKey]: order?.key,
    [HEADER.key]: order?.event,
    [HEADER.eventId]: order && eventId,
  };
}

/** Headers for a copy that will come back. */
export function retryHeaders(
  history: History,
  fate: Fate & { type: "retried" | "postponed" },
  eventId: string | undefined,
  epochMs: number,
): HeaderChanges {
  const askedMs = fate.type === "postponed" ? fate.askedMs : undefined;
  const reason = fate.type === "postponed" ? fate.reason : undefined;
  const isOneHop = fate.type === "retried" || reason === "unknown" || reason === "held";
  const dueInMs = isOneHop ? fate.delayMs : askedMs;
  const notBefore = dueInMs === undefined ? history.notBefore : epochMs + dueInMs;
  // A wait counts for at least the delay that it really takes, or RetryLater(0) could go on for ever.
  const isDeferred = askedMs !== undefined && reason === "retry-later";
  const deferredMs = isDeferred ? Math.max(askedMs, fate.delayMs) : 0;
  const interrupted = reason === "interrupted" && "error" in fate;
  return {
    ...freshHeaders(history),
    [HEADER.interruptions]: history.interruptions + (interrupted ? 1 : 0) || undefined,
    [HEADER.unknown]: history.unknown + (reason === "unknown" ? 1 : 0) || undefined,
    [HEADER.attempt]: history.attempt + (fate.type === "retried" ? 1 : 0),
    [HEADER.priority]: history.priority,
    [HEADER.suspect]: history.suspect || undefined,
    [HEADER.notBefore]: notBefore > epochMs ? notBefore : undefined,
    [HEADER.eventId]: history.order || notBefore > epochMs ? eventId : undefined,
    [HEADER.batchSize]: history.batchSize,
    [HEADER.failingSince]: history.failingSince,
    [HEADER.deferredMs]: history.deferredMs + deferredMs || undefined,
  };
}

export interface Parking {
  readonly reason: ParkReason;
  readonly error: unknown;
  readonly eventId: string | undefined;
  readonly storeKey: string | undefined;
  readonly fingerprint: string | undefined;
}

/** Headers for a parked copy. No running count is among them, so one moved back starts afresh. */
export function parkedHeaders(history: History, parking: Parking): HeaderChanges {
  const { name, message, stack } = describeError(parking.error);
  const handlerRan = parking.reason === "exhausted" || parking.reason === "permanent";
  return {
    ...freshHeaders(history),
    [HEADER.reason]: parking.reason,
    [HEADER.attempts]: handlerRan ? history.attempt : history.attempt - 1,
    [HEADER.parkedAt]: new Date().toISOString(),
    [HEADER.eventId]: parking.eventId,
    [HEADER.key]: history.order?.event ?? parking.storeKey,
    [HEADER.fingerprint]: parking.fingerprint ?? history.fingerprint,
    [HEADER.errorClass]: name,
    [HEADER.errorMessage]: message,
    [HEADER.errorStack]: handlerRan ? stack : undefined,
  };
}
