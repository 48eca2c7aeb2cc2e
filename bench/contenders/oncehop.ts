// Variants: none, "metrics", "skip" for no fingerprints, "order", "batch", and the names in formats.ts.

import {
  type BatchContext,
  defineConsumer,
  type HandlerContext,
  type IdempotencyStore,
  type Observer,
  type ReceivedEvent,
  startWorker,
} from "../../src/index.ts";
import type { Transaction } from "../../src/infrastructure/postgres/index.ts";
import { rabbitmq } from "../../src/infrastructure/rabbitmq/index.ts";
import { redisStore } from "../../src/infrastructure/redis/index.ts";
import { eventOf } from "../formats.ts";
import { BATCH_SIZE, RETRY_DELAY_MS } from "../job.ts";
import type { Order } from "../order.ts";
import { handle, job, report, settled, start } from "./meter.ts";

async function openStore(): Promise<IdempotencyStore<unknown>> {
  if (job.handler !== "insert") return redisStore(job.redis);
  const { default: pg } = await import("pg");
  const { postgresStore } = await import("../../src/infrastructure/postgres/index.ts");
  const pool = new pg.Pool({ connectionString: job.postgres, allowExitOnIdle: true });
  return postgresStore(pool, { schema: job.filledSchema });
}

const handlers: Record<string, (event: ReceivedEvent<Order>, context: HandlerContext) => unknown> =
  {
    plain: ({ payload }) => handle(payload),
    step: ({ payload }, { step }) => step("only", () => handle(payload)),
    insert({ id, payload }, { tx }) {
      void handle(payload);
      return (tx as Transaction).query("INSERT INTO ledger VALUES ($1)", [id]);
    },
  };

function handleBatch(events: ReceivedEvent<Order>[], { tx }: BatchContext): Promise<unknown> {
  const ids = events.map(({ id, payload }) => (void handle(payload), id));
  return (tx as Transaction).query("INSERT INTO ledger SELECT unnest($1::text[])", [ids]);
}

const observers: Observer[] = [
  ({ type }) => {
    if (type === "handled" || type === "duplicate" || type === "retried") settled();
    else if (type === "consuming") start();
  },
];
if (job.variant === "metrics") {
  const { prometheusMetrics } = await import("../../src/infrastructure/prometheus/index.ts");
  observers.push(prometheusMetrics().observe);
}

const consumer = defineConsumer({
  queue: job.queue,
  event: eventOf(job.queue, job.variant),
  ...(job.width > 0 && { prefetch: job.width }),
  onConflict: job.variant === "skip" ? "skip" : undefined,
  orderBy: job.variant === "order" ? ({ payload }) => payload.customer : undefined,
  retryDelaysMs: job.handler === "fails" ? [RETRY_DELAY_MS] : undefined,
  ...(job.variant === "batch"
    ? { batch: { size: BATCH_SIZE }, handleBatch }
    : { handle: handlers[job.handler] ?? handlers.plain! }),
});
const broker = rabbitmq(job.rabbitmq);
const store = await openStore();
const worker = await startWorker({ broker, store, consumers: [consumer], observers });
await report(async () => {
  await worker.stop();
  await Promise.all([broker.close(), store.close()]);
});
