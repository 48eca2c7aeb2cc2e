import assert from "node:assert/strict";
import { describe, test } from "node:test";
import * as v from "valibot";
import { defineEvent, memoryBroker, memoryStore, OncehopError } from "../../../src/index.ts";
import { VirtualClock } from "../../../src/testing/virtual-clock.ts";
import { createRig } from "../../support/rig.ts";
import { gate } from "../../support/until.ts";
import { pass } from "../../support/virtual-time.ts";

/** A rig in virtual time, whose store fails the calls named in `down`. */
function setUp() {
  const clock = new VirtualClock();
  const real = memoryStore({ clock });
  const down = new Set();
  const failing =
    (name) =>
    (...args) =>
      down.has(name) ? Promise.reject(new Error("no route")) : real[name](...args);
  const calls = ["claim", "renew", "complete", "release", "check"];
  const store = { ...real, ...Object.fromEntries(calls.map((name) => [name, failing(name)])) };
  const rig = createRig({ broker: memoryBroker({ clock }), store });
  return {
    ...rig,
    clock,
    down,
    start: (options, more = {}) => rig.start({ leaseMs: 1000, ...options }, { clock, ...more }),
    pass: (ms) => pass(clock, ms),
    fates: () => rig.reports.filter((r) => "attempt" in r).map((r) => `${r.type} ${r.attempt}`),
  };
}

const untilAborted = (signal) => new Promise((resolve) => (signal.onabort = resolve));

describe("a store outage", () => {
  test("holds messages, spends no attempt and shows in health", async () => {
    const rig = setUp();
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
      queues: [{ queue: rig.queue, consuming: true }],
    });
    assert.deepEqual([rig.fates(), rig.of("waiting").length], [[], 1]);
    rig.down.clear();
    await rig.pass(2000);
    assert.deepEqual(rig.fates(), ["handled 1", "handled 1"]);
    assert.deepEqual([worker.health().ready, rig.of("recovered").length], [true, 1]);
  });

  test("shows in an idle worker's health too", async () => {
    const rig = setUp();
    const worker = await rig.start({ handle() {} });
    rig.down.add("check");
    await rig.pass(5000);
    assert.equal(worker.health().ready, false);
    rig.down.clear();
    await rig.pass(2000);
    assert.equal(worker.health().ready, true);
  });

  test("after the handler succeeded delays the ack, and never repeats the handler", async () => {
    const rig = setUp();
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
    const rig = setUp();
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
    const rig = setUp();
    await rig.start({ retryDelaysMs: [], handle: (_, { signal }) => untilAborted(signal) });
    rig.down.add("renew");
    await rig.publish(1);
    await rig.pass(60_000);
    assert.deepEqual(rig.fates(), [...Array(10).fill("postponed 1"), "parked 1"]);
  });

  test("does not hold up stop()", async () => {
    const rig = setUp();
    const worker = await rig.start({ handle: assert.fail });
    rig.down.add("claim");
    await rig.publish(1);
    await rig.pass(10_000);
    await worker.stop();
    assert.deepEqual([rig.fates(), rig.broker.peek(rig.queue).length], [["abandoned 1"], 1]);
  });
});

describe("an event loop blocked past the lease", () => {
  test("is reported, aborts the signal and spends an attempt", async () => {
    const rig = setUp();
    const reasons: string[] = [];
    await rig.start({
      async handle(_, { attempt, signal }) {
        if (attempt > 1) return;
        rig.clock.skip(1500);
        await untilAborted(signal);
        reasons.push(signal.reason.code);
      },
    });
    await rig.publish(1, { id: "slow" });
    await rig.pass(5000);
    assert.deepEqual([rig.fates(), reasons], [["retried 1", "handled 2"], ["LEASE_LOST"]]);
    assert.deepEqual(rig.of("lease-lost"), [
      { type: "lease-lost", queue: rig.queue, eventId: "slow" },
    ]);
  });

  test("is reported when the handler returns at once, and its neighbours claim again", async () => {
    const rig = setUp();
    const worker = await rig.start({ handle() {} });
    await worker.stop();
    await Promise.all([rig.publish(1), rig.publish(2)]);
    await rig.start({ handle: ({ payload }) => payload.n === 1 && rig.clock.skip(1500) });
    await rig.pass(5000);
    assert.deepEqual(rig.fates().sort(), ["handled 1", "handled 1", "postponed 1"]);
    assert.equal(rig.of("lease-lost").length, 1);
  });
});

describe("a handler that passes timeoutMs", () => {
  const options = { timeoutMs: 5000, leaseMs: 30_000, retryDelaysMs: [20] };

  test("keeps its lease until that lapses, so the retry does not overlap it sooner", async () => {
    const rig = setUp();
    await rig.start({ ...options, handle: (_, { attempt }) => attempt === 1 && gate().opened });
    await rig.publish(1);
    await rig.pass(29_000);
    assert.deepEqual([...new Set(rig.fates())], ["retried 1", "postponed 2"]);
    await rig.pass(4000);
    assert.equal(rig.fates().at(-1), "handled 2");
  });

  test("and then returns, never having read its signal, is done", async () => {
    const rig = setUp();
    const late = gate();
    let runs = 0;
    await rig.start({ ...options, handle: () => ++runs && late.opened });
    await rig.publish(1);
    await rig.pass(5000);
    late.open();
    await rig.pass(2000);
    assert.deepEqual([rig.fates(), runs], [["retried 1", "duplicate 2"], 1]);
  });

  test("and returns because of its signal is not done", async () => {
    const rig = setUp();
    await rig.start({ ...options, handle: (_, c) => c.attempt === 1 && untilAborted(c.signal) });
    await rig.publish(1);
    await rig.pass(5100);
    assert.deepEqual(rig.fates(), ["retried 1", "handled 2"]);
  });
});

describe("a lost subscription", () => {
  test("does not let more than prefetch handlers run at once", async () => {
    const rig = setUp();
    const finish = gate();
    let started = 0;
    await rig.start({ prefetch: 2, handle: () => ++started && finish.opened });
    for (const n of [1, 2, 3, 4]) await rig.publish(n);
    await rig.pass(0);
    rig.broker.disconnect();
    await rig.pass(10_000);
    assert.equal(started, 2);
    finish.open();
    await rig.pass(5000);
    assert.deepEqual([started, rig.of("duplicate").length], [4, 2]);
  });

  test("spends no attempt of a handler that then fails", async () => {
    const rig = setUp();
    let runs = 0;
    const handle = () => {
      if (runs++ > 0) return;
      rig.broker.disconnect();
      throw new Error("too");
    };
    await rig.start({ retryDelaysMs: [], handle });
    await rig.publish(1);
    await rig.pass(1000);
    assert.deepEqual(rig.fates(), ["abandoned 1", "handled 1"]);
  });
});

test("a copy that is not confirmed is tried again, and nothing is acked meanwhile", async () => {
  const rig = setUp();
  const calls: string[] = [];
  const refusals = ["UNCONFIRMED", "UNROUTABLE"];
  const broker = {
    ...rig.broker,
    declare: (topology) => calls.push("declare") && rig.broker.declare(topology),
    consume: (queue, prefetch, receive) =>
      rig.broker.consume(queue, prefetch, (delivery) =>
        receive({
          ...delivery,
          ack: () => calls.push("ack") && delivery.ack(),
          async copyTo(...args) {
            calls.push("copy");
            if (refusals.length > 0) throw new OncehopError(refusals.shift(), "refused");
            await delivery.copyTo(...args);
          },
        }),
      ),
  };
  await rig.start({ handle() {} }, { broker });
  calls.length = 0;
  await rig.send("not JSON");
  await rig.pass(1000);
  assert.deepEqual(calls, ["copy", "copy", "declare", "copy", "ack"]);
  assert.equal(rig.broker.peek(`${rig.queue}.parked`).length, 1);
});

describe("a suspect", () => {
  /** Leaves the store and the message as `crashes` deaths during its runs would have. */
  async function sendSuspect(rig, id, crashes) {
    await rig.store.notes.set(`${rig.queue}:${id}`, "crashes", String(crashes), 3_600_000);
    await rig.send({ event_id: id, payload: { n: 0 } }, { headers: { "x-oncehop-suspect": true } });
  }
  const countOf = (rig, id) => rig.store.notes.get(`${rig.queue}:${id}`, "crashes");

  test("runs alone after one crash, is counted only as it starts, and is cleared after", async () => {
    const rig = setUp();
    const gates = { before: gate(), suspect: gate(), after: gate() };
    const started: string[] = [];
    await rig.start({ handle: ({ id }) => started.push(id) && gates[id].opened });
    await rig.publish(1, { id: "before" });
    await sendSuspect(rig, "suspect", 1);
    await rig.pass(100);
    await rig.publish(1, { id: "after" });
    await rig.pass(5000);
    assert.deepEqual([started, await countOf(rig, "suspect")], [["before"], "1"]);
    gates.before.open();
    await rig.pass(5000);
    assert.deepEqual([started, await countOf(rig, "suspect")], [["before", "suspect"], "2"]);
    gates.suspect.open();
    await rig.pass(0);
    assert.deepEqual([started.at(-1), await countOf(rig, "suspect")], ["after", undefined]);
  });

  test("is parked after three, with a clean slate for a replay", async () => {
    const rig = setUp();
    await rig.start({ handle: assert.fail });
    await sendSuspect(rig, "poison", 3);
    await rig.pass(0);
    const [{ headers }] = rig.broker.peek(`${rig.queue}.parked`);
    assert.equal(headers["x-oncehop-reason"], "crashed");
    assert.deepEqual(
      [headers["x-oncehop-suspect"], await countOf(rig, "poison")],
      [undefined, undefined],
    );
  });

  test("whose reading never ends is counted too, and parked unread after three", async () => {
    const rig = setUp();
    let reads = 0;
    // Stands for a death in the middle of reading: redelivered, with its count never cleared.
    const die = () => (reads++, rig.broker.disconnect(), true);
    const store = { ...rig.store, notes: { ...rig.store.notes, delete: () => Promise.resolve() } };
    const event = defineEvent({ routingKey: rig.queue, payload: v.custom(die) });
    await rig.start({ event, handle: assert.fail }, { store });
    await rig.send({ event_id: "e", payload: 1 });
    await rig.pass(5000);
    assert.deepEqual([reads, rig.of("parked")[0].reason], [4, "crashed"]);
  });

  test("is cleared by the shutdown deadline, which is no crash", async () => {
    const rig = setUp();
    const worker = await rig.start({ handle: () => gate().opened });
    await sendSuspect(rig, "slow", 2);
    await rig.pass(0);
    await Promise.all([worker.stop(), rig.pass(6000)]);
    assert.equal(await countOf(rig, "slow"), undefined);
  });
});

test("middleware wraps each run, the first outermost", async () => {
  const rig = setUp();
  const trace: string[] = [];
  const layer = (name) => async (event, context, next) => {
    trace.push(`${name} ${event.id} ${context.attempt}`);
    await next().finally(() => trace.push(`/${name}`));
  };
  const handle = () => Promise.reject(new Error("through"));
  await rig.start({ retryDelaysMs: [], handle }, { middleware: [layer("a"), layer("b")] });
  await rig.publish(1, { id: "e" });
  await rig.pass(0);
  assert.deepEqual([trace, rig.fates()], [["a e 1", "b e 1", "/b", "/a"], ["parked 1"]]);
});

test("an abort at start-up ends the wait for a server", async () => {
  const rig = setUp();
  const controller = new AbortController();
  rig.down.add("check");
  const starting = rig.start({ handle() {} }, { signal: controller.signal });
  await rig.pass(60_000);
  assert.equal(rig.of("waiting")[0].for, "store");
  controller.abort();
  await assert.rejects(starting, { name: "AbortError" });
  assert.deepEqual(rig.of("consuming"), []);
});
