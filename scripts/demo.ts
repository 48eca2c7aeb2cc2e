import { EventEmitter, once } from "node:events";
import * as v from "valibot";
import { describeError } from "../src/application/error-text.ts";
import {
  type Broker,
  createPublisher,
  defineConsumer,
  defineEvent,
  type DeliveryReport,
  type IdempotencyStore,
  memoryBroker,
  memoryStore,
  startWorker,
} from "../src/index.ts";
import { rabbitmq } from "../src/infrastructure/rabbitmq/index.ts";
import { redisStore } from "../src/infrastructure/redis/index.ts";
import { ServicesUnavailable, startServices } from "./services/index.ts";

const route = { exchange: "orders", routingKey: "order.placed" };
const OrderPlaced = defineEvent({ ...route, payload: v.object({ cents: v.number() }) });
const CarelessOrder = defineEvent({ ...route, payload: v.object({ cents: v.string() }) });

const charges: string[] = [];

const billing = defineConsumer({
  queue: "billing",
  event: OrderPlaced,
  handle({ id, payload }, { attempt }) {
    if (id === "order-2" && attempt === 1) throw new Error("the payment service is down");
    charges.push(`${id} (${payload.cents} cents)`);
  },
});

function describe(report: DeliveryReport): string {
  if (report.type === "handled") return `handled on attempt ${report.attempt}`;
  if (report.type === "duplicate") return "skipped as a duplicate";
  if (report.type === "retried") {
    return `failed (${describeError(report.error).message}), retry in ${report.delayMs} ms`;
  }
  if (report.type !== "parked") return report.type;
  return `parked in billing.parked as ${report.reason}: ${describeError(report.error).message}`;
}

async function show(broker: Broker, store: IdempotencyStore): Promise<void> {
  const fates = new EventEmitter();
  const worker = await startWorker({
    broker,
    store,
    consumers: [billing],
    observers: [
      (report) => {
        if (!("attempt" in report)) return;
        console.log(`   ${report.eventId}: ${describe(report)}`);
        fates.emit(report.type);
      },
    ],
  });

  async function scene(title: string, fate: string, publish: () => Promise<string>): Promise<void> {
    console.log(`\n${title}`);
    await Promise.all([once(fates, fate, { signal: AbortSignal.timeout(20_000) }), publish()]);
  }

  const orders = createPublisher(broker, OrderPlaced);
  const first = (): Promise<string> => orders.publish({ cents: 500 }, { id: "order-1" });
  await scene("1. An event is published.", "handled", first);
  await scene("2. The same event arrives again.", "duplicate", first);
  await scene("3. The handler fails once.", "handled", () =>
    orders.publish({ cents: 1200 }, { id: "order-2" }),
  );
  await scene("4. Another service sends a message that breaks the schema.", "parked", () =>
    createPublisher(broker, CarelessOrder).publish({ cents: "lots" }, { id: "order-3" }),
  );
  await worker.stop();
  console.log(`\nFour messages, ${charges.length} charges: ${charges.join(" and ")}.`);
}

console.log("Starting throwaway RabbitMQ and Redis servers...");
const services = await startServices().catch((error: unknown) => {
  if (!(error instanceof ServicesUnavailable)) throw error;
  console.log(`${error.message}.\nRunning on the in-memory broker and store instead.`);
});
const broker = services ? rabbitmq(services.urls.rabbitmq) : memoryBroker();
const store = services ? redisStore(services.urls.redis) : memoryStore();
try {
  await show(broker, store);
} finally {
  await Promise.all([broker.close(), store.close()]);
  await services?.stop();
}
