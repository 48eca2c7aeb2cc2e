import { ignore, OncehopError } from "../../application/errors.ts";
import type { Receiver, Subscription } from "../../application/ports/broker.ts";
import { Acks } from "./acks.ts";
import type { Connection } from "./connection.ts";
import { type Origin, RabbitDelivery } from "./delivery.ts";
import type { Sender } from "./sender.ts";

/** One consumer on a channel of its own, so that its tags and its end are its own too. */
export async function subscribe(
  connection: Connection,
  sender: Sender,
  { queue, prefetch, receive }: { queue: string; prefetch: number; receive: Receiver },
): Promise<Subscription> {
  const channel = await connection.openChannel();
  const acks = new Acks(channel);
  const origin: Origin = { channel, acks, sender };
  let reportLoss: (reason: Error) => void;
  const lost = new Promise<Error>((resolve) => (reportLoss = resolve));
  const stopWatching = channel.onEnd((failure) => reportLoss(failure));

  let cancelled = false;

  async function close(): Promise<void> {
    stopWatching();
    if (cancelled) await acks.linger();
    acks.flush();
    await channel.close();
  }

  channel.listen({
    delivered(message) {
      acks.delivered(message.tag);
      receive(new RabbitDelivery(message, origin));
    },
    cancelled() {
      void close();
      const message = "RabbitMQ cancelled the consumer: its queue was deleted, or it timed out";
      reportLoss(new OncehopError("UNAVAILABLE", message));
    },
  });

  await channel.call((raw) => raw.basicQos(prefetch));
  const { tag } = await channel.call((raw) => raw.basicConsume(queue, { noAck: false }, ignore));
  async function cancel(): Promise<void> {
    cancelled = true;
    await channel.call((raw) => raw.basicCancel(tag)).catch(ignore);
  }
  return { lost, cancel, close, requeueOldest: () => acks.requeueOldest() };
}
