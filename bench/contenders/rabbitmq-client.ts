import { Connection } from "rabbitmq-client";
import { handle, job, report, settled, start } from "./meter.ts";
import { readEnvelope, stockGuard } from "./peer-guards.ts";

const guard = await stockGuard();
const connection = new Connection(job.rabbitmq);
await connection.onConnect();

start();
const consumer = connection.createConsumer(
  { queue: job.queue, queueOptions: { passive: true }, qos: { prefetchCount: job.width } },
  async (message) => {
    // The library has parsed the JSON, and acks when this returns.
    const { id, payload } = readEnvelope(message.body);
    await guard.run(id, () => handle(payload));
    settled();
  },
);
await report(async () => {
  await consumer.close();
  await Promise.all([connection.close(), guard.close()]);
});
