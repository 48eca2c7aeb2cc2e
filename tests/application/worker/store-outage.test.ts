import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { untilAborted, virtualRig } from "../../support/virtual-time.ts";

describe("a store outage", () => {
  test("holds messages, spends no attempt and shows in health", async () => {
    const rig = virtualRig();
    const worker = await rig.start({ retryDelaysMs: [], handle() {} });
    rig.down.add("claim");
    await rig.publish(1);
    await rig.publish(2);
    await rig.pass(600_000);
    assert.deepEqual(worker.health(), {
      ready: false,
      reasons: ["store: no route"],
      stopping: false,
      storeUp: false,
      queues: [{ queue: rig.queue, consuming: true, state: "flowing", heldKeys: 0 }],
    });
    assert.deepEqual([rig.fates(), rig.of("waiting").length], [[], 1]);
    rig.down.clear();
    await rig.pass(2000);
    assert.deepEqual(rig.fates(), ["handled 1", "handled 1"]);
    assert.deepEqual([worker.health().ready, rig.of("recovered").length], [true, 1]);
  });

  test("shows in an idle worker's health too", async () => {
    const rig = virtualRig();
    const worker = await rig.start({ handle() {} });
    rig.down.add("check");
    await rig.pass(5000);
    assert.equal(worker.health().ready, false);
    rig.down.clear();
    await rig.pass(2000);
    assert.equal(worker.health().ready, true);
  });

  test("after the handler succeeded delays the ack, and never repeats the handler", async () => {
    const rig = virtualRig();
    let runs = 0;
    await rig.start({ timeoutMs: 1000, handle: () => runs++ });
    rig.down.add("complete").add("renew");
    await rig.publish(1);
    await rig.pass(60_000);
    assert.deepEqual(rig.fates(), []);
    rig.down.clear();
    await rig.pass(2000);
    assert.deepEqual([rig.fates(), runs], [["handled 1"], 1]);
  });

  test("that costs a handler its lease spends no attempt", async () => {
    const rig = virtualRig();
    const handle = (_, { signal }) => rig.down.size > 0 && untilAborted(signal);
    await rig.start({ retryDelaysMs: [], handle });
    rig.down.add("renew");
    await rig.publish(1);
    await rig.pass(1100);
    rig.down.clear();
    await rig.pass(2000);
    assert.deepEqual(rig.fates(), ["postponed 1", "handled 1"]);
    assert.equal(rig.of("lease-lost").length, 1);
  });

  test("that comes with every run of one event spends its attempts in the end", async () => {
    const rig = virtualRig();
    await rig.start({ retryDelaysMs: [], handle: (_, { signal }) => untilAborted(signal) });
    rig.down.add("renew");
    await rig.publish(1);
    await rig.pass(60_000);
    assert.deepEqual(rig.fates(), [...Array(10).fill("postponed 1"), "parked 1"]);
  });

  test("does not hold up stop()", async () => {
    const rig = virtualRig();
    const worker = await rig.start({ handle: assert.fail });
    rig.down.add("claim");
    await rig.publish(1);
    await rig.pass(10_000);
    await worker.stop();
    assert.deepEqual([rig.fates(), rig.broker.peek(rig.queue).length], [["abandoned 1"], 1]);
  });
});

test("an abort at start-up ends the wait for a server", async () => {
  const rig = virtualRig();
  const controller = new AbortController();
  rig.down.add("check");
  const starting = rig.start({ handle() {} }, { signal: controller.signal });
  await rig.pass(60_000);
  assert.equal(rig.of("waiting")[0].for, "store");
  controller.abort();
  await assert.rejects(starting, { name: "AbortError" });
  assert.deepEqual(rig.of("consuming"), []);
});
