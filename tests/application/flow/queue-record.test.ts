import assert from "node:assert/strict";
import { test } from "node:test";
import { pauseQueue, readStates, resumeQueue } from "../../../src/application/flow/queue-record.ts";
import { RetryLater } from "../../../src/index.ts";
import { statesOf } from "../../support/flow.ts";
import { onEveryStore } from "../../support/postgres.ts";
import { publishMany, withRig } from "../../support/rig.ts";
import { gate, until } from "../../support/until.ts";
import { virtualRig } from "../../support/virtual-time.ts";

/** Asks the whole queue to wait `n` ms, once for each event whose `n` is over 999. */
function asksOnce() {
  const asked = new Set();
  return ({ id, payload: { n } }) => {
    if (n > 999 && !asked.has(id) && asked.add(id)) throw new RetryLater(n, { scope: "queue" });
  };
}

test("RetryLater for the queue stops every worker within a second, new ones too, until its end", async () => {
  const rig = virtualRig();
  const options = { handle: asksOnce() };
  const workers = [await rig.start(options), await rig.start(options)];
  await rig.publish(30_000);
  await rig.pass(1000);
  workers.push(await rig.start(options));
  await publishMany(rig, 100);
  await rig.pass(28_999);
  assert.equal(rig.of("started").length, 1);
  assert.deepEqual(
    workers.map((each) => [each.health().ready, each.health().queues[0].state]),
    Array(3).fill([true, "retry-later"]),
  );
  assert.equal(rig.of("flow")[0].forMs, 30_000);
  await rig.pass(1001);
  assert.deepEqual([rig.of("handled").length, rig.of("retried")], [101, []]);
});

test("the worker that was asked starts none of the events that it has claimed ahead", async () => {
  const rig = virtualRig();
  let calls = 0;
  const handle = () => {
    if (++calls > 3000) throw new RetryLater(5000, { scope: "queue" });
  };
  await rig.start({ handle });
  await publishMany(rig, 5000);
  await rig.pass(4000);
  assert.ok(calls <= 3010, String(calls));
});

test("a shorter wait does not cut a longer one, and a resume ends both", async () => {
  const rig = virtualRig();
  const options = { handle: asksOnce(), concurrency: 1 };
  await Promise.all([rig.start(options), rig.start(options)]);
  await Promise.all([rig.publish(60_000), rig.publish(2000)]);
  await rig.pass(10_000);
  assert.deepEqual(
    [rig.of("started").length, await readStates(rig.store, rig.queue)],
    [2, { "retry-later": 50_000 }],
  );
  await resumeQueue(rig.store, rig.queue);
  await rig.pass(1000);
  assert.equal(rig.of("handled").length, 1);
  assert.throws(
    () => new RetryLater(1, { scope: "all" as any }),
    /scope must be event or queue, not "all"/,
  );
});

test("on a store with no records the wait is this worker's alone, and it says so", async () => {
  const rig = virtualRig();
  await rig.start({ handle: asksOnce() }, { store: { ...rig.store, records: undefined } });
  await rig.publish(5000);
  await rig.pass(0);
  await rig.publish(1);
  await rig.pass(4999);
  assert.equal(rig.of("handled").length, 0);
  await rig.pass(1);
  assert.equal(rig.of("handled").length, 2);
  assert.match(rig.of("warning")[0].message, /no records/);
});

test("a worker that cannot read the record starts nothing, since it may have been paused", async () => {
  const rig = virtualRig();
  const worker = await rig.start({ handle() {} });
  await pauseQueue(rig.store, rig.queue);
  rig.down.add("read");
  await rig.pass(500);
  await rig.publish(1);
  await rig.pass(10_000);
  assert.deepEqual([rig.of("started"), worker.health().ready], [[], false]);
  rig.down.clear();
  await rig.pass(10_000);
  assert.deepEqual([rig.of("started"), worker.health().ready], [[], true]);
});

test("the worker's own pause and the store's each hold until undone", async () => {
  const rig = virtualRig();
  const worker = await rig.start({ handle() {} });
  const consumers = async () => (
    await rig.pass(2000),
    (await rig.broker.inspect(rig.queue)).consumers
  );
  await Promise.all([worker.pause(), pauseQueue(rig.store, rig.queue)]);
  await rig.pass(2000);
  await worker.resume();
  assert.equal(await consumers(), 0);
  await Promise.all([worker.pause(), resumeQueue(rig.store, rig.queue)]);
  assert.equal(await consumers(), 0);
  await worker.resume();
  assert.equal(await consumers(), 1);
});

test("an open breaker shows in the record for as long as it is open", async () => {
  const rig = virtualRig();
  let isDown = true;
  await rig.start({ breaker: { failures: 1 }, handle: () => assert.ok(!isDown) });
  await rig.publish(1);
  await rig.pass(60_000);
  assert.deepEqual(Object.keys(await readStates(rig.store, rig.queue)), ["breaker-open"]);
  isDown = false;
  await rig.pass(2000);
  assert.deepEqual(await readStates(rig.store, rig.queue), {});
});

onEveryStore("a pause through the store", (adapters) => {
  test(
    "reaches every worker, lets handlers finish, and outlasts a restart",
    withRig(adapters, async (rig) => {
      const held = gate();
      const options = { handle: () => held.opened };
      const workers = [await rig.start(options), await rig.start(options)];
      await rig.publish(1);
      await rig.seen("started");
      await pauseQueue(rig.store, rig.queue);
      await rig.seen("flow", 2);
      await publishMany(rig, 20);
      held.open();
      await rig.seen("handled");
      await Promise.all(workers.map((each) => each.stop()));

      const { ready, queues } = (await rig.start(options)).health();
      assert.deepEqual(
        [ready, queues],
        [true, [{ queue: rig.queue, consuming: false, state: "paused", heldKeys: 0 }]],
      );
      await until(
        "all are in the queue",
        async () => (await rig.broker.inspect(rig.queue)).messages === 20,
      );
      assert.equal(rig.of("started").length, 1);
      await resumeQueue(rig.store, rig.queue);
      await rig.seen("handled", 21);
      assert.deepEqual(statesOf(rig), ["paused", "paused", "paused", "flowing"]);
    }),
  );
});
