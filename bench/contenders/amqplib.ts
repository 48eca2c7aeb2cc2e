// Variants: "stock", "tuned", "inbox" (Postgres), "unguarded" and "ceiling" (not even parsed).

import { connect, type ConsumeMessage } from "amqplib";
import { RETRY_DELAY_MS } from "../job.ts";
import { inboxGuard } from "./inbox.ts";
import { handle, job, report, settled, start } from "./meter.ts";
import { type PeerGuard, readEnvelope, stockGuard, tunedGuard } from "./peer-guards.ts";

const guards: Record<string, () => Promise<PeerGuard>> = {
  stock: stockGuard,
  tuned: tunedGuard,
  inbox: inboxGuard,
};
const guard = await guards[job.variant!]?.();
const connection = await connect(job.rabbitmq, { noDelay: job.variant !== "stock" });
const channel = await connection.createConfirmChannel();
await channel.prefetch(job.width);

function ack(message: ConsumeMessage): void {
  channel.ack(message);
  settled();
}

async function receive(message: ConsumeMessage): Promise<void> {
  try {
    const { id, payload } = readEnvelope(JSON.parse(message.content.toString()));
    await (guard ? guard.run(id, () => handle(payload)) : handle(payload));
    ack(message);
  } catch {
    const options = { ...message.properties, mandatory: true, headers: { attempt: 2 } };
    channel.sendToQueue(
      `${job.queue}.retry.${RETRY_DELAY_MS}`,
      message.content,
      options,
      (error) => {
        if (error) throw error;
        ack(message);
      },
    );
  }
}

start();
await channel.consume(job.queue, (message) =>
  job.variant === "ceiling" ? ack(message!) : void receive(message!),
);
await report(async () => {
  await channel.close();
  await Promise.all([connection.close(), guard?.close()]);
});
