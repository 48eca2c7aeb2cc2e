import { json } from "node:stream/consumers";
import type { Pool } from "pg";
import * as v from "valibot";
import { createPublisher } from "../../src/index.ts";
import type { PostgresStore } from "../../src/infrastructure/postgres/index.ts";
import { Order, OrderPlaced } from "./events.ts";
import { listen, type Listening } from "./http.ts";

/** `POST /orders` writes an order and its event in one transaction. It never talks to RabbitMQ. */
export function startShop(pool: Pool, store: PostgresStore): Promise<Listening> {
  return listen(async (request) => {
    if (request.method !== "POST" || request.url !== "/orders") {
      return { status: 404, text: "POST /orders" };
    }
    const order = v.safeParse(Order, await json(request).catch(() => undefined));
    if (!order.success) return { status: 400, text: 'send {"orderId": "o-1", "cents": 500}' };
    const isNew = await placeOrder(pool, store, order.output);
    return isNew ? { status: 201, text: "placed" } : { status: 200, text: "already placed" };
  });
}

async function placeOrder(
  pool: Pool,
  store: PostgresStore,
  order: v.InferOutput<typeof Order>,
): Promise<boolean> {
  const client = await pool.connect();
  // pg ends the process if a connection drops while nobody listens. The query fails all the same.
  const ignore = (): void => {};
  client.on("error", ignore);
  try {
    await client.query("BEGIN");
    const insert = "INSERT INTO orders VALUES ($1, $2) ON CONFLICT DO NOTHING";
    const isNew = (await client.query(insert, [order.orderId, order.cents])).rowCount === 1;
    const orderPlaced = createPublisher(store.outbox(client), OrderPlaced);
    if (isNew) await orderPlaced.publish(order, { id: order.orderId });
    await client.query("COMMIT");
    client.off("error", ignore).release();
    return isNew;
  } catch (error) {
    client.release(true);
    throw error;
  }
}
