import type { HeaderValue } from "./ports/broker.ts";

export const OUR_HEADER_PREFIX = "x-oncehop-";

/** The headers that oncehop writes. They are a stored format: see docs/formats.md. */
export const HEADER = {
  // On every copy.
  exchange: "x-oncehop-exchange",
  routingKey: "x-oncehop-routing-key",
  // On a copy in a delay queue, of a message that had one.
  priority: "x-oncehop-priority",
  // On a parked copy, and on each copy of that.
  fingerprint: "x-oncehop-fingerprint",
  // On every copy of an event that has a place in its key's line, as are `key` and `eventId`.
  orderKey: "x-oncehop-order-key",
  // On a copy that will come back.
  attempt: "x-oncehop-attempt",
  suspect: "x-oncehop-suspect",
  interruptions: "x-oncehop-interruptions",
  unknown: "x-oncehop-unknown",
  notBefore: "x-oncehop-not-before",
  deferredMs: "x-oncehop-deferred-ms",
  batchSize: "x-oncehop-batch-size",
  failingSince: "x-oncehop-failing-since",
  // On a parked copy.
  reason: "x-oncehop-reason",
  attempts: "x-oncehop-attempts",
  parkedAt: "x-oncehop-parked-at",
  eventId: "x-oncehop-event-id",
  key: "x-oncehop-key",
  errorClass: "x-oncehop-error-class",
  errorMessage: "x-oncehop-error-message",
  errorStack: "x-oncehop-error-stack",
  droppedHeaders: "x-oncehop-dropped-headers",
} as const;

/** On a follow-up: the id of the event whose handler published it. Copies keep it. */
export const CAUSATION_HEADER = "x-oncehop-causation-id";

/** Headers that would make the broker drop or reroute a copy, or that describe another queue. */
export function isDroppedFromCopies(name: string): boolean {
  return /^(?:B?CC|x-death|x-(?:first|last)-death-.+|x-(?:delivery|acquired)-count)$/.test(name);
}

/** Roughly how many bytes a value takes on the wire. */
export function headerWeight(value: HeaderValue): number {
  if (typeof value === "string" || value instanceof Uint8Array) return 5 + value.length;
  if (typeof value !== "object" || value === null || value instanceof Date) return 9;
  const entries = Object.entries<HeaderValue>(value as Record<string, HeaderValue>);
  return entries.reduce((sum, [name, item]) => sum + name.length + headerWeight(item), 5);
}
