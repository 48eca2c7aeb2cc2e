import { isFingerprint } from "../../application/events/fingerprint.ts";

// These names are a stored format. The braces are Redis Cluster's hash tag: they keep all of one
// event's keys in one slot.

export function processingKey(key: string): string {
  return `idempotency:processing:{${key}}`;
}

export function doneKey(key: string): string {
  return `idempotency:done:{${key}}`;
}

export function noteKey(key: string, name: string): string {
  return `idempotency:note:${encodeURIComponent(name)}:{${key}}`;
}

/** A sorted set's scores and its texts. */
export function setKeys(key: string): [string, string] {
  return [`idempotency:scores:{${key}}`, `idempotency:members:{${key}}`];
}

/** A record is kept as the note of this name. */
export const RECORD_NOTE = "record";

/** A done marker's value is its event's fingerprint, or this where there is none. */
export const NO_FINGERPRINT = "1";

export function fingerprintIn(marker: string | null | undefined): string | undefined {
  return isFingerprint(marker) ? marker : undefined;
}
