// Persistent, mandatory, confirmed publishing of a checked payload. The variant names the client.

import { Buffer } from "node:buffer";
import * as v from "valibot";
import { Order, order } from "../order.ts";
import { inParallel, job, report } from "./meter.ts";

interface Client {
  publish(payload: Order): Promise<unknown>;
  close(): Promise<unknown>;
}

function envelope(payload: Order): { event_id: string; created_at: string; payload: Order } {
  const checked = v.parse(Order, payload);
  return { event_id: crypto.randomUUID(), created_at: new Date().toISOString(), payload: checked };
}

const clients: Record<string, () => Promise<Client>> = {
  async oncehop() {
    const { createPublisher, defineEvent } = await import("../../src/index.ts");
    const { rabbitmq } = await import("../../src/infrastructure/rabbitmq/index.ts");
    const broker = rabbitmq(job.rabbitmq);
    const publisher = createPublisher(
      broker,
      defineEvent({ routingKey: job.queue, payload: Order }),
    );
    return { publish: (payload) => publisher.publish(payload), close: () => broker.close() };
  },

  async amqplib() {
    const connection = await (await import("amqplib")).connect(job.rabbitmq, { noDelay: true });
    const channel = await connection.createConfirmChannel();
    const publish = (payload: Order): Promise<unknown> =>
      new Promise((resolve, reject) => {
        const body = envelope(payload);
        channel.sendToQueue(
          job.queue,
          Buffer.from(JSON.stringify(body)),
          {
            persistent: true,
            mandatory: true,
            messageId: body.event_id,
            contentType: "application/json",
          },
          (error) => (error ? reject(error as Error) : resolve(undefined)),
        );
      });
    return { publish, close: () => connection.close() };
  },

  async "rabbitmq-client"() {
    const { Connection } = await import("rabbitmq-client");
    const connection = new Connection({ url: job.rabbitmq, noDelay: true });
    const publisher = connection.createPublisher({ confirm: true });
    function publish(payload: Order): Promise<unknown> {
      const body = envelope(payload);
      const options = { routingKey: job.queue, durable: true, mandatory: true };
      return publisher.send({ ...options, messageId: body.event_id }, body);
    }
    return { publish, close: () => publisher.close().then(() => connection.close()) };
  },
};

const client = await clients[job.variant!]!();
// Some clients connect on first use. The round counts this message too.
await client.publish(order(0));
inParallel((n) => client.publish(order(n, job.lines)));
await report(() => client.close());
