import { namespaceOption } from "../../application/guard/guard-options.ts";
import * as option from "../../application/options.ts";
import type { Clock } from "../../application/ports/clock.ts";
import type { Records } from "../../application/ports/records.ts";
import type { Member, SortedSets } from "../../application/ports/sorted-sets.ts";
import type { IdempotencyStore, StoreOptions } from "../../application/ports/store.ts";
import { systemClock } from "../../application/system-clock.ts";
import { type KeyValueCache, storeOn } from "../cache/cache-store.ts";
import { noteKey, RECORD_NOTE } from "../cache/keys.ts";

/** What the in-memory adapters take. */
export interface MemoryOptions {
  /** Default: real time. */
  clock?: Clock;
}

/** A store for tests and demos. It guards one process, and forgets everything when that ends. */
export function memoryStore({
  clock = systemClock,
  namespace,
}: MemoryOptions & StoreOptions = {}): IdempotencyStore {
  option.parseOptions("memoryStore's namespace", namespaceOption, namespace);
  const cache = memoryCache(clock);
  const records: Records = {
    async read(key) {
      const now = clock.epochMs();
      return { text: (await cache.get(noteKey(key, RECORD_NOTE))) ?? undefined, now };
    },
    swap: (key, ...change) => cache.swap(noteKey(key, RECORD_NOTE), ...change),
  };
  return { ...storeOn(cache, namespace), records, sets: memorySets() };
}

function memorySets(): SortedSets {
  const sets = new Map<string, Map<string, Member>>();
  return {
    async range(key, from, limit) {
      const members = [...(sets.get(key)?.values() ?? [])].filter(({ score }) => score >= from);
      return members.sort((a, b) => a.score - b.score).slice(0, limit);
    },
    async change(key, { expected, put, remove }) {
      const set = sets.get(key) ?? new Map<string, Member>();
      if (set.get(expected.name)?.text !== expected.text) return false;
      for (const member of put) set.set(member.name, member);
      for (const name of remove) set.delete(name);
      sets.set(key, set);
      return true;
    },
  };
}

export function memoryCache(clock: Clock): KeyValueCache & Pick<Records, "swap"> {
  const entries = new Map<string, { value: string; expiresAt: number }>();
  let pruneAtSize = 1024;

  function read(key: string): string | undefined {
    const entry = entries.get(key);
    return entry && entry.expiresAt > clock.now() ? entry.value : undefined;
  }

  function write(key: string, value: string, ttlMs: number): true {
    entries.set(key, { value, expiresAt: clock.now() + ttlMs });
    if (entries.size >= pruneAtSize) {
      for (const other of entries.keys()) if (read(other) === undefined) entries.delete(other);
      pruneAtSize = 2 * entries.size + 1024;
    }
    return true;
  }

  return {
    get: async (key) => read(key),
    set: async (key, value, ttlMs) => write(key, value, ttlMs),
    add: async (key, value, ttlMs) => read(key) === undefined && write(key, value, ttlMs),
    extendIfValue: async (key, value, ttlMs) => read(key) === value && write(key, value, ttlMs),
    swap: async (key, expected, value, ttlMs) => read(key) === expected && write(key, value, ttlMs),
    deleteIfValue: async (key, value) => read(key) === value && entries.delete(key),
  };
}
