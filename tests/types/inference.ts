// Compiled by types.test.ts, and never run.
import type { Pool } from "pg";
import * as v from "valibot";
import { z } from "zod";
import {
  type Broker,
  createPublisher,
  defineConsumer,
  defineEvent,
  defineHandler,
  type EventDefinition,
  IdempotencyGuard,
  type IdempotencyStore,
  type Publisher,
  startWorker,
} from "../../src/index.ts";
import { postgresStore } from "../../src/infrastructure/postgres/index.ts";
import { TestWorker } from "../../src/testing/index.ts";

type Same<A, B> =
  (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;

/** `typeOf(value).is<T>(true)` compiles only if the type is exactly T. `any` is not. */
declare function typeOf<Actual>(value: Actual): { is<T>(same: Same<Actual, T>): void };

declare const broker: Broker;
declare const store: IdempotencyStore;
declare const transactional: IdempotencyStore<{ query(sql: string): void }>;

const toDate = (text: string) => new Date(text);
const WithValibot = defineEvent({
  routingKey: "q",
  payload: v.object({ due: v.pipe(v.string(), v.transform(toDate)), n: v.optional(v.number(), 1) }),
});
const WithZod = defineEvent({
  routingKey: "q",
  payload: z.object({ due: z.string().transform(toDate), n: z.number().default(1) }),
});

type Input = { due: string; n?: number | undefined };
type Output = { due: Date; n: number };

typeOf(WithValibot).is<EventDefinition<Input, Output>>(true);
typeOf(WithZod).is<EventDefinition<Input, Output>>(true);

// A handler gets the schema's output.
defineConsumer({
  queue: "q",
  event: WithValibot,
  key: ({ payload }) => payload.due.toISOString(),
  handle: ({ payload }) => typeOf(payload).is<Output>(true),
});
defineConsumer({
  queue: "q",
  handlers: [
    defineHandler({ event: WithZod, handle: ({ payload }) => typeOf(payload).is<Output>(true) }),
    defineHandler({
      event: defineEvent({ routingKey: "q", payload: v.string() }),
      handle: ({ payload }) => typeOf(payload).is<string>(true),
    }),
  ],
});
defineConsumer({
  queue: "q",
  event: WithZod,
  batch: { size: 500 },
  rateLimit: { max: 1, perMs: 1, key: ({ payload }) => payload.n },
  handleBatch: ([first], { of }) => [of(first!).attempt, typeOf(first!.payload).is<Output>(true)],
});
defineConsumer({ queue: "q", event: WithZod, orderBy: ({ payload }) => payload.n, handle() {} });
// @ts-expect-error One event at a time or batches, not both.
defineHandler({ event: WithZod, handle() {}, handleBatch() {} });
// @ts-expect-error A handler cannot ask for another payload.
defineConsumer({ queue: "q", event: WithZod, handle: (event: { payload: Input }) => event });
// @ts-expect-error A key is text.
defineHandler({ event: WithZod, key: ({ payload }) => payload.n, handle() {} });
// @ts-expect-error An option is misspelt.
defineConsumer({ queue: "q", event: WithZod, handle() {}, prefech: 1 });
// @ts-expect-error One handler or several, not both.
defineConsumer({ queue: "q", event: WithZod, handle() {}, handlers: [] });

// A publisher takes the schema's input.
const port: Publisher<Input> = createPublisher(broker, WithValibot);
await port.publish({ due: "2027-01-02" });
// @ts-expect-error That is the output.
await createPublisher(broker, WithValibot).publish({ due: new Date() });
// @ts-expect-error So is that.
await createPublisher(broker, WithZod).publishAll([{ payload: { due: new Date() } }]);
for (const result of await createPublisher(broker, WithZod).publishAll([])) {
  typeOf(result.ok ? result.id : result.error.id).is<string | undefined>(true);
}

// So does the test kit.
const worker = new TestWorker();
// @ts-expect-error A field is missing.
await worker.publish(WithZod, {});
typeOf((await worker.published(WithZod))[0]!.payload).is<Output>(true);
typeOf(worker.retried[0]!.delayMs).is<number>(true);

// A consumer that needs a transaction needs a store that has them.
const writes = defineConsumer<{ query(sql: string): void }>({
  queue: "q",
  event: WithZod,
  handle: (_, { tx }) => tx.query("..."),
});
await startWorker({ broker, store: transactional, consumers: [writes] });
// @ts-expect-error This one has none.
await startWorker({ broker, store, consumers: [writes] });

const guarded = await new IdempotencyGuard(store, { scope: "s" }).run("id", async () => 1);
if (guarded.ran) typeOf(guarded.value).is<number>(true);

// An outbox takes a transaction, which a pool is not.
declare const pool: Pool;
postgresStore(pool).outbox(await pool.connect());
// @ts-expect-error Each of its statements commits by itself.
postgresStore(pool).outbox(pool);
