import { type Consumer, defineConsumer, type QueueOptions } from "../../src/index.ts";
import type { Transaction } from "../../src/infrastructure/postgres/index.ts";
import { OrderPaid } from "./events.ts";

/** Ships each paid order once. */
export function shipping(tuning: Partial<QueueOptions>): Consumer<Transaction> {
  return defineConsumer({
    ...tuning,
    queue: "shipping",
    event: OrderPaid,
    handle: ({ payload }, { tx }) =>
      tx.query("INSERT INTO shipments VALUES ($1)", [payload.orderId]),
  });
}
