/**
 * Small texts that several workers change, and the clock that they share. As with every call to a
 * store, one that rejects may have taken effect.
 */
export interface Records {
  /** The record's text, and the store's own time in milliseconds since 1970. */
  read(key: string): Promise<{ text: string | undefined; now: number }>;
  /**
   * Atomically writes `text` if the record still holds `expected`, and says whether it did. An
   * undefined `expected` stands for no record. Neither text is empty.
   */
  swap(key: string, expected: string | undefined, text: string, ttlMs: number): Promise<boolean>;
}

/**
 * Replaces a record of JSON with what `change` makes of it, unless that is undefined. If another
 * worker was quicker, `change` is called again with the newer record.
 */
export async function updateRecord<Value extends object>(
  records: Records,
  key: string,
  change: (value: Partial<Value>, now: number) => { value: Value; expiresAt: number } | undefined,
): Promise<void> {
  for (;;) {
    const { text, now } = await records.read(key);
    const next = change(JSON.parse(text ?? "{}") as Partial<Value>, now);
    if (!next) return;
    const ttlMs = Math.max(Math.ceil(next.expiresAt - now), 1);
    if (await records.swap(key, text, JSON.stringify(next.value), ttlMs)) return;
  }
}
