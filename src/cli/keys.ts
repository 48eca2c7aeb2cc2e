import { keyPrefix, storeKey } from "../application/guard/store-key.ts";
import type { KeyState } from "../application/ports/store.ts";
import type { Context } from "./context.ts";

/** Every key that the id on the command line could stand for in the store. */
export function keysOf({ consumer, id, flags }: Context): string[] {
  const keyedEvents = consumer.handlers.filter(({ key }) => key).map(({ event }) => event.name);
  const scopes = flags.event === undefined ? [undefined, ...keyedEvents] : [flags.event];
  return scopes.map((eventName) => storeKey(keyPrefix(consumer.queue, eventName), id));
}

export function inspectKeys(
  { store }: Context,
  keys: readonly string[],
): Promise<(KeyState & { key: string })[]> {
  if (!store.inspect) throw new Error("this store has no inspect(key), which the command needs");
  return Promise.all(keys.map(async (key) => ({ key, ...(await store.inspect!(key)) })));
}

export const BUSINESS_KEY_HINT =
  "If its consumer has a key(), give that business key, with --config or --event <name>.";
