import { normalizeId } from "../events/id.ts";

/**
 * The start of every key in one scope: `<scope>:`, or `<scope>/<event name>:` for business keys.
 * The separators are escaped inside each part, so no two scopes and ids spell the same key. So are
 * braces, which would end a Redis Cluster hash tag before it began.
 */
export function keyPrefix(scope: string, eventName?: string): string {
  const parts = eventName === undefined ? [scope] : [scope, eventName];
  return `${parts.map((part) => part.replace(/[%:/{}]/g, encodeURIComponent)).join("/")}:`;
}

export function storeKey(prefix: string, id: string): string {
  return prefix + normalizeId(id);
}
