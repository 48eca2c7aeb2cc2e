// What the store keeps for a consumer with `orderBy`: one sorted set, with a member for each event that
// has left the window unfinished or is ahead of one that has. Bodies stay in RabbitMQ.

import { stableId } from "../effects/stable-id.ts";
import { keyPrefix, reservedKey } from "../guard/store-key.ts";
import type { Member, SortedSets } from "../ports/sorted-sets.ts";
import type { IdempotencyStore } from "../ports/store.ts";

/** A stored format: see docs/formats.md. */
export interface Hold {
  /** What `orderBy` gave. */
  readonly key: string;
  /** The event's key in the store. */
  readonly event: string;
  /** For a key's first event: when its retry is due, or when it was parked. In Unix ms. */
  readonly dueAt?: number | undefined;
  readonly isParked?: true | undefined;
}

export interface StoredHold extends Hold {
  readonly member: Member;
}

/** Where one queue's holds are. */
export interface HoldSet {
  readonly sets: SortedSets;
  readonly key: string;
}

const PAGE = 2000;

export function holdSetOf(store: IdempotencyStore<unknown>, queue: string): HoldSet {
  return { sets: store.sets!, key: reservedKey(keyPrefix(store.namespace, queue), "order") };
}

export function nameOf({ key, event }: Hold): string {
  return stableId(key, event);
}

/** `place` counts from 1, across all keys. */
export function memberOf(hold: Hold, place: number): Member {
  const { key, event, dueAt, isParked } = hold;
  return {
    name: nameOf(hold),
    score: place,
    text: JSON.stringify({ key, event, dueAt, isParked }),
  };
}

/** Each held key's events, in their order. */
export async function readHolds({ sets, key }: HoldSet): Promise<Map<string, StoredHold[]>> {
  const holds = new Map<string, StoredHold[]>();
  for (let from = 1; ;) {
    const members = await sets.range(key, from, PAGE);
    for (const member of members) {
      const hold = { ...(JSON.parse(member.text) as Hold), member };
      if (!holds.get(hold.key)?.push(hold)) holds.set(hold.key, [hold]);
    }
    if (members.length < PAGE) return holds;
    from = members.at(-1)!.score + 1;
  }
}

/** The id or the business key within an event's key in the store, whose prefix ends at its first colon. */
export function idIn(storeKey: string): string {
  return storeKey.slice(storeKey.indexOf(":") + 1);
}
