import * as v from "valibot";

/** The event of every scenario. Its payload tells the handler how to behave. */
export function choreEvent(queue, defineEvent) {
  return defineEvent({
    routingKey: queue,
    payload: v.object({
      /** How long the handler takes. */
      ms: v.optional(v.number(), 0),
      /** How many attempts throw. */
      throws: v.optional(v.number(), 0),
      /** The handler stops when `context.signal` aborts. */
      heeds: v.optional(v.boolean(), false),
      /** The handler does not end before `crew.release()`. */
      held: v.optional(v.boolean(), false),
      /** The handler throws until `crew.release()`. */
      down: v.optional(v.boolean(), false),
      /** Until `crew.release()`, the handler asks the whole queue to wait this long. */
      waitMs: v.optional(v.number()),
      /** For a limit or an order by key. */
      key: v.optional(v.string()),
      /** The handler ends its process. */
      kills: v.optional(v.boolean(), false),
    }),
  });
}

/** More attempts than any scenario allows. */
export const ALWAYS = 99;

export const isHealthy = (chore) => chore.throws !== ALWAYS && !chore.kills;
