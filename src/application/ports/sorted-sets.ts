/** One text in a sorted set. */
export interface Member {
  /** Unique in its set. At most 255 bytes. */
  readonly name: string;
  /** A whole number, by which the set is sorted. */
  readonly score: number;
  /** Never empty. */
  readonly text: string;
}

/** What {@link SortedSets.change} does. No name is both put and removed. */
export interface SetChange {
  /** The text that this member must have, or undefined if it must not exist. */
  readonly expected: { readonly name: string; readonly text: string | undefined };
  readonly put: readonly Member[];
  readonly remove: readonly string[];
}

/** Sets whose members never expire. As with every call to a store, one that rejects may have taken effect. */
export interface SortedSets {
  /** The first `limit` members with a score of at least `from`, lowest first. */
  range(key: string, from: number, limit: number): Promise<Member[]>;
  /** Atomically makes the whole change if its expectation holds, and says whether it did. */
  change(key: string, change: SetChange): Promise<boolean>;
}
