import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import * as v from "valibot";
import { createPublisher, defineConsumer, defineEvent, PermanentError } from "../../src/index.ts";
import { TestWorker } from "../../src/testing/index.ts";
import { gate } from "../support/until.ts";

const payload = v.object({ n: v.number() });
const Placed = defineEvent({ exchange: "orders", routingKey: "order.placed", payload });
const Billed = defineEvent({ exchange: "billing", routingKey: "order.billed", payload });

const consumer = (options) => defineConsumer({ queue: "billing", event: Placed, ...options });
const start = (options) => new TestWorker().start([consumer(options)]);
const counts = ({ handled, duplicates, retried, parked }) =>
  [handled, duplicates, retried, parked].map(({ length }) => length);
const fail = () => {
  throw new Error("it broke");
};

describe("TestWorker", () => {
  test("runs a published event, and skips its redelivery", async () => {
    const worker = await start({ handle() {} });
    const id = await worker.publish(Placed, { n: 1 });
    await worker.runUntilIdle();
    await worker.redeliver(id.toUpperCase());
    await worker.runUntilIdle();
    assert.deepEqual(counts(worker), [1, 1, 0, 0]);
    assert.deepEqual(worker.handled[0].event.payload, { n: 1 });
    await assert.rejects(worker.redeliver("other"), /no event "other" was published/);
  });

  test("keeps the default schedule to the millisecond, the ten-minute retry included", async () => {
    const worker = await start({ handle: fail });
    await worker.publish(Placed, { n: 1 });
    for (const [index, delayMs] of [1000, 10_000, 60_000, 600_000].entries()) {
      await worker.advance(delayMs - 1);
      assert.deepEqual(counts(worker), [0, 0, index + 1, 0]);
      await worker.advance(1);
    }
    assert.deepEqual(counts(worker), [0, 0, 4, 1]);
    assert.deepEqual([worker.parked[0].reason, worker.parked[0].attempt], ["exhausted", 5]);
  });

  test("is idle while events wait for a rate limit, which only advance lets pass", async () => {
    const worker = await start({ handle() {}, rateLimit: { max: 2, perMs: 100 } });
    for (let n = 0; n < 50; n++) await worker.publish(Placed, { n });
    await worker.runUntilIdle();
    assert.equal(worker.handled.length, 2);
    await worker.advance(1000);
    assert.equal(worker.handled.length, 22);
    await worker.stop();
  });

  test("spares events behind an open breaker for an hour, and keeps a pause through a restart", async () => {
    let isDown = true;
    const guarded = consumer({ breaker: true, handle: () => isDown && fail() });
    const worker = await new TestWorker().start([guarded]);
    for (let n = 0; n < 30; n++) await worker.publish(Placed, { n });
    await worker.advance(3_600_000);
    await worker.pause("billing");
    isDown = false;
    await worker.advance(60_000);
    await worker.stop();
    await worker.start([guarded]);
    await worker.advance(86_400_000);
    assert.deepEqual(counts(worker), [0, 0, 9, 0]);
    await worker.resume("billing");
    await worker.runUntilIdle();
    assert.deepEqual(counts(worker), [30, 0, 9, 0]);
  });

  test("goes through several retries in one advance", async () => {
    const worker = await start({ handle: (_, { attempt }) => attempt < 5 && fail() });
    await worker.publish(Placed, { n: 1 });
    await worker.advance(671_000);
    assert.deepEqual(counts(worker), [1, 0, 4, 0]);
  });

  test("leaves even a short retry waiting until time is advanced", async () => {
    const worker = await start({ retryDelaysMs: [5], handle: fail });
    await Promise.all([1, 2].map((n) => worker.publish(Placed, { n })));
    await worker.runUntilIdle();
    assert.deepEqual(counts(worker), [0, 0, 2, 0]);
  });

  test("forgets a done event after doneTtlMs", async () => {
    const worker = await start({ handle() {} });
    const id = await worker.publish(Placed, { n: 1 });
    await worker.advance(86_400_000);
    await worker.redeliver(id);
    await worker.runUntilIdle();
    assert.deepEqual(counts(worker), [2, 0, 0, 0]);
  });

  test("waits for handlers and schemas that do real I/O, which takes no virtual time", async () => {
    const io = () => sleep(3).then(() => readFile(new URL(import.meta.url)));
    const checked = v.checkAsync(async () => (await io()).length > 0);
    const event = defineEvent({ routingKey: "billing", payload: v.pipeAsync(payload, checked) });
    const worker = await start({ event, prefetch: 4, timeoutMs: 1, handle: io });
    for (let n = 0; n < 20; n++) await worker.publish(event, { n: n >> 1 }, { id: `e${n >> 1}` });
    await worker.runUntilIdle();
    assert.deepEqual(counts(worker), [10, 10, 0, 0]);
  });

  test("times a handler out when time passes while it runs", async () => {
    let signal;
    const worker = await start({
      handle: (_, context) => context.attempt === 1 && new Promise(() => (signal = context.signal)),
    });
    await worker.publish(Placed, { n: 1 });
    await worker.advance(299_999, { whileRunning: true });
    assert.equal(signal.aborted, false);
    await worker.advance(1, { whileRunning: true });
    assert.equal(signal.reason.code, "TIMEOUT");
    assert.deepEqual(counts(worker), [0, 0, 1, 0]);
    // The retry must outwait the lease of the run that never ended.
    await worker.advance(35_000);
    assert.deepEqual(counts(worker), [1, 0, 1, 0]);
  });

  test("shows why a message was parked", async () => {
    const worker = await start({ handle: () => Promise.reject(new PermanentError("no card")) });
    await worker.publish(Placed, { n: 1 });
    await worker.runUntilIdle();
    await worker.publishRaw("billing", '{"payload":{"n":1}}');
    await worker.runUntilIdle();
    assert.deepEqual(
      worker.parked.map(({ reason, error }: any) => [reason, error.message]),
      [
        ["permanent", "no card"],
        ["invalid", "no id: event_id or message_id must be set"],
      ],
    );
  });

  test("plays another producer, on a queue that someone else would declare", async () => {
    const event = defineEvent({ routingKey: "billing", payload, bare: { idHeader: "order" } });
    const worker = await start({ event, declare: "none", handle() {} });
    await worker.publishRaw("billing", '{"n":1}', { headers: { order: "o-1" } });
    await worker.runUntilIdle();
    assert.equal(worker.handled[0].eventId, "o-1");
  });

  test("records what handlers publish, and runs its own consumers of it", async () => {
    const worker = new TestWorker();
    const Mailed = defineEvent({ exchange: "mail", routingKey: "order.billed", payload });
    const bills = createPublisher(worker.broker, Billed);
    await worker.start([
      consumer({ handle: ({ id, payload }) => bills.publish(payload, { correlationId: id }) }),
      consumer({
        ...{ queue: "mail", event: Billed },
        handle: ({ id, payload }, { publish }) => publish(Mailed, payload, { correlationId: id }),
      }),
    ]);
    const id = await worker.publish(Placed, { n: 7 });
    await worker.runUntilIdle();
    const [billed, mailed] = [await worker.published(Billed), await worker.published(Mailed)];
    assert.deepEqual(
      [...billed, ...mailed].map(({ payload, correlationId }) => [payload.n, correlationId]),
      [
        [7, id],
        [7, billed[0].id],
      ],
    );
    assert.deepEqual(await worker.published(Placed), []);
  });

  test("refuses an event that no consumer takes, a bad payload and a misspelt option", async () => {
    const worker = await start({ handle() {} });
    await assert.rejects(worker.publish(Billed, { n: 1 }), { code: "UNROUTABLE" });
    await assert.rejects(worker.publish(Placed, {} as any), { code: "INVALID_PAYLOAD" });
    await assert.rejects(worker.advance(1, { running: true } as any), /running is not an option/);
    await assert.rejects(worker.advance(-1), /ms must be a whole number/);
  });

  test("a restart finds the done markers, and the message that the stop cut off", async () => {
    const running = gate();
    const hang = () => new Promise(() => running.open());
    const worker = await start({ handle: ({ id }) => id === "slow" && hang() });
    await worker.publish(Placed, { n: 1 }, { id: "quick" });
    await worker.runUntilIdle();
    await worker.publish(Placed, { n: 2 }, { id: "slow" });
    await running.opened;
    await Promise.all([worker.runUntilIdle(), worker.stop()]);

    await worker.start([consumer({ handle() {} })]);
    await worker.redeliver("quick");
    await worker.advance(35_000);
    assert.deepEqual(counts(worker), [2, 1, 0, 0]);
  });

  test("works under the test runner's fake timers", async (t) => {
    t.mock.timers.enable();
    const worker = await start({ handle: (_, { attempt }) => attempt < 2 && fail() });
    await worker.publish(Placed, { n: 1 });
    await worker.advance(1000);
    await worker.stop();
    t.mock.timers.reset();
    assert.deepEqual(counts(worker), [1, 0, 1, 0]);
  });
});
