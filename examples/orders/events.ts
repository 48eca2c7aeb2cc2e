import * as v from "valibot";
import { defineEvent } from "../../src/index.ts";

export const Order = v.object({
  orderId: v.pipe(v.string(), v.regex(/^[\w-]{1,64}$/)),
  cents: v.pipe(v.number(), v.integer(), v.minValue(1), v.maxValue(100_000_000)),
});

export const OrderPlaced = defineEvent({
  exchange: "orders",
  routingKey: "order.placed",
  payload: Order,
});

export const OrderPaid = defineEvent({
  exchange: "orders",
  routingKey: "order.paid",
  payload: v.object({ ...Order.entries, chargeId: v.string() }),
});
