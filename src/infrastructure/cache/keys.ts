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
