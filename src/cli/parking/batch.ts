import { ignore } from "../../application/errors.ts";
import type { Broker, Delivery, Subscription } from "../../application/ports/broker.ts";
import { within } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";

/** With no delivery for this long, the messages that were counted have gone elsewhere. */
const QUIET_MS = 10_000;

/** Messages that are held until they are acknowledged, or until the subscription is closed. */
export interface Batch {
  readonly subscription: Subscription;
  readonly deliveries: Delivery[];
}

/** Takes the next `size` messages, or fewer if they do not come. Acks will bring no more. */
export async function takeBatch(broker: Broker, queue: string, size: number): Promise<Batch> {
  const deliveries: Delivery[] = [];
  let fill = ignore;
  const filled = new Promise<void>((resolve) => (fill = resolve));
  const subscription = await broker.consume(queue, size, (delivery) => {
    if (deliveries.push(delivery) === size) fill();
  });
  for (let before = -1; before < deliveries.length && deliveries.length < size;) {
    before = deliveries.length;
    const end = Promise.race([filled, subscription.lost]);
    const loss = await within(systemClock, QUIET_MS, end, ignore);
    if (loss) throw loss;
  }
  await subscription.cancel();
  // The subscription refers to the array for as long as it is open, but need not keep the bodies.
  return { subscription, deliveries: deliveries.splice(0) };
}
