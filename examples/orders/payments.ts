import { json } from "node:stream/consumers";
import * as v from "valibot";
import { Order } from "./events.ts";
import { listen, type Listening } from "./http.ts";

export type Charge = v.InferOutput<typeof Order> & { chargeId: string };

/**
 * Stands in for a payment provider on a bad day. It honours `Idempotency-Key`, but is sometimes too
 * busy, and sometimes fails before or after it has charged. `PUT /outage` takes it down altogether,
 * and `DELETE /outage` brings it back.
 */
export async function startPayments(
  flakiness: number,
  random: () => number = Math.random,
): Promise<Listening & { charges: ReadonlyMap<string, Charge> }> {
  const charges = new Map<string, Charge>();
  const unlucky = (): boolean => random() < flakiness / 3;
  let down = false;

  const server = await listen(async (request) => {
    if (request.url === "/outage") {
      down = request.method === "PUT";
      return { status: 200, text: down ? "down\n" : "up\n" };
    }
    const key = request.headers["idempotency-key"];
    const order = v.safeParse(Order, await json(request));
    if (typeof key !== "string" || !order.success) return { status: 400, text: "bad request" };
    if (down || unlucky()) return { status: 503, text: "unavailable" };
    if (unlucky()) return { status: 429, text: "slow down", headers: { "retry-after": "1" } };

    if (!charges.has(key))
      charges.set(key, { ...order.output, chargeId: `ch_${charges.size + 1}` });
    if (unlucky()) return { status: 502, text: "the answer was lost" };
    return { status: 200, text: charges.get(key)!.chargeId };
  });
  return { ...server, charges };
}
