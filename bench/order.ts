import * as v from "valibot";

/** The payload that every contender parses and checks. */
export const Order = v.object({
  n: v.number(),
  customer: v.string(),
  cents: v.pipe(v.number(), v.integer()),
  note: v.string(),
  lines: v.array(v.object({ sku: v.string(), quantity: v.number(), gift: v.boolean() })),
  /** On the machine's monotonic clock, which all its processes share. */
  sentAtMs: v.optional(v.number()),
});

export type Order = v.InferOutput<typeof Order>;

/** With one line, an event has about 300 bytes. Each further line adds 48. */
export function order(n: number, lines = 1): Order {
  return {
    n,
    customer: `customer-${n % 9973}@example.com`,
    cents: 100 + (n % 50_000),
    note: "Leave it with the neighbour at number twelve if nobody is in, please.",
    lines: Array.from({ length: lines }, (_, line) => {
      return {
        sku: `sku-${100_000 + ((n + line) % 900_000)}`,
        quantity: 1 + (line % 9),
        gift: false,
      };
    }),
  };
}

export function monotonicMs(): number {
  return Number(process.hrtime.bigint()) / 1e6;
}
