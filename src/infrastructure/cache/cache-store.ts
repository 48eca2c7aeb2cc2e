import * as v from "valibot";
import * as option from "../../application/options.ts";
import type { IdempotencyStore, Ticket } from "../../application/ports/store.ts";
import { doneKey, noteKey, processingKey } from "./keys.ts";

/**
 * What the guard needs from a cache. Each call must be atomic, must see every earlier write, and
 * must reject when the cache cannot be reached. Entries may expire, but must not be evicted early.
 */
export interface KeyValueCache {
  /** The value, or null or undefined if there is none. */
  get(key: string): Promise<string | null | undefined>;
  /** Writes, whatever is there. */
  set(key: string, value: string, ttlMs: number): Promise<unknown>;
  /** Writes only if the key is absent, and says whether it did. */
  add(key: string, value: string, ttlMs: number): Promise<boolean>;
  /** Sets a new expiry only if the key holds `value`, and says whether it did. */
  extendIfValue(key: string, value: string, ttlMs: number): Promise<boolean>;
  /** Deletes only if the key holds `value`. */
  deleteIfValue(key: string, value: string): Promise<unknown>;
}

const method = option.callback<unknown>();
const cacheShape = v.object(
  { get: method, set: method, add: method, extendIfValue: method, deleteIfValue: method },
  "is required of a KeyValueCache",
);

/** A store on any cache, performing the guard's steps one by one. It never closes the cache. */
export function cacheStore(cache: KeyValueCache): IdempotencyStore {
  option.parseOptions("cacheStore", cacheShape, cache);
  const read = async (key: string): Promise<string | undefined> =>
    (await cache.get(key)) ?? undefined;
  const isDone = async ({ key }: Ticket): Promise<boolean> =>
    (await read(doneKey(key))) !== undefined;

  function renew({ key, token, leaseMs }: Ticket): Promise<boolean> {
    return cache.extendIfValue(processingKey(key), token, leaseMs);
  }

  async function release({ key, token }: Ticket): Promise<void> {
    await cache.deleteIfValue(processingKey(key), token); // 6
  }

  return {
    async claim(ticket) {
      if (await isDone(ticket)) return { state: "done" }; // 1
      const added = await cache.add(processingKey(ticket.key), ticket.token, ticket.leaseMs); // 2
      // The key may be our own, from a claim whose answer was lost.
      if (!added && !(await renew(ticket))) return { state: "busy" };
      if (!(await isDone(ticket))) return { state: "claimed", tx: undefined }; // 3
      await release(ticket);
      return { state: "done" };
    },
    async complete(ticket, doneTtlMs) {
      await cache.set(doneKey(ticket.key), "1", doneTtlMs); // 5
      await release(ticket);
      return "done";
    },
    renew,
    release,
    notes: {
      get: (key, name) => read(noteKey(key, name)),
      async set(key, name, text, ttlMs) {
        await cache.set(noteKey(key, name), text, ttlMs);
      },
      async delete(key, names) {
        for (const name of names) {
          const text = await read(noteKey(key, name));
          if (text !== undefined) await cache.deleteIfValue(noteKey(key, name), text);
        }
      },
    },
    // A KeyValueCache does not tell how long an entry has left.
    async inspect(key) {
      const running = (await read(processingKey(key))) !== undefined;
      return { running, done: (await read(doneKey(key))) !== undefined };
    },
    async forget(key) {
      const marker = await read(doneKey(key));
      if (marker !== undefined) await cache.deleteIfValue(doneKey(key), marker);
      return marker !== undefined;
    },
    async check() {
      await cache.set(noteKey("", "check"), "1", 1000);
      return [];
    },
    async close() {},
  };
}
