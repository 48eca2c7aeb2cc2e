import assert from "node:assert/strict";
import { test } from "node:test";
import * as v from "valibot";
import { holdSetOf, readHolds } from "../../../src/application/order/holds.ts";
import { sleep } from "../../../src/application/ports/clock.ts";
import { defineEvent, PermanentError, RetryLater } from "../../../src/index.ts";
import { statesOf } from "../../support/flow.ts";
import { firstDisorder, KEY, orderBy, publishEach, recording } from "../../support/order.ts";
import { onEveryStore } from "../../support/postgres.ts";
import { range, withRig } from "../../support/rig.ts";
import { gate, until } from "../../support/until.ts";
import { virtualRig } from "../../support/virtual-time.ts";

const MINUTE = 60_000;
const holdsOf = (rig) => readHolds(holdSetOf(rig.store, rig.queue));
const parkedOf = (rig) => rig.of("parked").map(({ eventId, reason }) => `${eventId} ${reason}`);

onEveryStore("orderBy", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  it("keeps each key's order through retries and duplicates, and leaves nothing in the store", async (rig) => {
    const { runs, handle } = recording((n, attempt) => n % 7 === 3 && attempt === 1);
    const worker = await rig.start({ orderBy, handle });
    const numbers = range(10).flatMap((place) => range(100).map((key) => key * KEY + place));
    await publishEach(rig, [...numbers, ...numbers.slice(0, 300)]);
    await Promise.all([rig.seen("handled", 1000), rig.seen("duplicate", 300)]);
    assert.equal(firstDisorder(runs), undefined);
    assert.deepEqual([await holdsOf(rig), worker.health().queues[0].heldKeys], [new Map(), 0]);
  });

  it("hands over only once its running handlers have finished, and the next worker knows what is held", async (rig) => {
    const held = gate();
    const { runs, handle, done } = recording((n, attempt) => n === 0 && attempt === 1);
    const options = {
      orderBy,
      retryDelaysMs: [1500],
      handle: async (event, context) => (
        event.payload.n === KEY && (await held.opened),
        handle(event, context)
      ),
    };
    const first = await rig.start(options);
    await rig.start(options);
    await publishEach(rig, [0, 1, 2, KEY, KEY + 1]);
    await Promise.all([rig.seen("retried"), rig.seen("started", 2)]);
    const stopping = first.stop();
    await publishEach(rig, [3, KEY + 2]);
    held.open();
    await stopping;
    await until("all are done", () => done().length === 7);
    assert.equal(firstDisorder(runs), undefined);
  });

  it("parks what is behind a parked event, also what comes after a restart", async (rig) => {
    const { handle, done } = recording((n) => n === 1 && new PermanentError("no"));
    const worker = await rig.start({ orderBy, handle });
    await publishEach(rig, [0, 1, 2, KEY]);
    await rig.seen("parked", 2);
    await worker.stop();
    await rig.start({ orderBy, handle });
    await publishEach(rig, [3, KEY + 1]);
    await Promise.all([rig.seen("parked", 3), rig.seen("handled", 3)]);
    assert.deepEqual(parkedOf(rig), ["e1 permanent", "e2 blocked", "e3 blocked"]);
    assert.match(rig.of("parked")[2].error.message, /behind "e1"/);
    assert.deepEqual(done().sort(), [0, KEY, KEY + 1]);
  });
});

test("keys run side by side, and each one event at a time", async () => {
  const rig = virtualRig();
  await rig.start({ orderBy, concurrency: 3, handle: () => sleep(rig.clock, 100) });
  await publishEach(rig, [0, 1, 2, KEY, KEY + 1, 2 * KEY, 3 * KEY]);
  await rig.pass(0);
  assert.deepEqual(
    rig.of("started").map(({ eventId }) => eventId),
    ["e0", `e${KEY}`, `e${2 * KEY}`],
  );
  await rig.pass(300);
  assert.deepEqual(rig.fates(), Array(7).fill("handled 1"));
});

test('with onParked: "continue", the events behind a parked one run', async () => {
  const rig = virtualRig();
  const { handle, done } = recording((n) => n === 1);
  await rig.start({ orderBy, onParked: "continue", retryDelaysMs: [10_000], handle });
  await publishEach(rig, range(5));
  await rig.pass(9999);
  assert.deepEqual(done(), [0]);
  await rig.pass(3000);
  assert.deepEqual(
    [done(), parkedOf(rig), await holdsOf(rig)],
    [[0, 2, 3, 4], ["e1 exhausted"], new Map()],
  );
});

for (const [how, perSecond] of [
  ["all at once", 10_000],
  ["over the hold", 17],
] as const) {
  test(`10,000 events that come ${how} wait ten minutes in few hops, delay no other key, and catch up`, async () => {
    const rig = virtualRig();
    const { runs, handle, done } = recording(
      (n) => n === 0 && runs.length === 0 && new RetryLater(10 * MINUTE),
    );
    const hops = new Map();
    const count = ({ type, eventId }) =>
      type === "postponed" && hops.set(eventId, (hops.get(eventId) ?? 0) + 1);
    await rig.start({ orderBy, handle }, { observers: [count] });
    let [sent, others] = [0, 0];
    for (let tenth = 0; tenth < 12 * 600; tenth++) {
      const due = Math.max(Math.min(((tenth + 1) * perSecond) / 10, 10_000), tenth * 1.7);
      while (sent < due) await publishEach(rig, [sent++]);
      if (tenth % 100 === 0) await publishEach(rig, [KEY + others++]);
      await rig.pass(100);
      if (tenth % 100 === 0) assert.ok(runs.some(({ n }) => n === KEY + others - 1));
    }
    assert.deepEqual([done().length, firstDisorder(runs)], [sent + others, undefined]);
    assert.ok(Math.max(...hops.values()) <= 70, String(Math.max(...hops.values())));
  });
}

test("a first event that is lost counts as parked, once the queue is a minute past it", async () => {
  const rig = virtualRig();
  const { handle } = recording((n) => n === 0);
  await rig.start({ orderBy, retryDelaysMs: [5000], handle });
  await publishEach(rig, [0]);
  await rig.pass(0);
  await rig.take(`${rig.queue}.retry.5000`, 1);
  await publishEach(rig, [1]);
  await rig.pass(64_000);
  assert.deepEqual(parkedOf(rig), []);
  await rig.pass(12_000);
  assert.deepEqual(parkedOf(rig), ["e1 blocked"]);
  assert.match(rig.of("warning")[0].message, /"e0" has not come back/);
});

test("one that is late only because no worker ran does not", async () => {
  const rig = virtualRig();
  const { handle, done } = recording((n, attempt) => n === 0 && attempt === 1);
  const options = { orderBy, retryDelaysMs: [30_000], handle };
  const worker = await rig.start(options);
  await publishEach(rig, [0, 1, 2]);
  await rig.pass(0);
  await worker.stop();
  await rig.pass(60 * MINUTE);
  await rig.start(options);
  await rig.pass(3000);
  assert.deepEqual(done(), [0, 1, 2]);
});

test("nor does one whose copy a store outage held up", async () => {
  const rig = virtualRig();
  const { handle, done } = recording(
    (n, attempt) => n === 0 && attempt === 1 && rig.down.add("change"),
  );
  await rig.start({ orderBy, onParked: "continue", retryDelaysMs: [MINUTE], handle });
  await publishEach(rig, [0, 1]);
  await rig.pass(3 * MINUTE);
  rig.down.clear();
  await rig.pass(2 * MINUTE);
  assert.deepEqual([done(), rig.of("warning")], [[0, 1], []]);
});

test("a hold that is made of short waits costs few hops too", async () => {
  const rig = virtualRig();
  const { handle, done } = recording(
    (n) => n === 0 && rig.clock.now() < 10 * MINUTE && new RetryLater(1000),
  );
  await rig.start({ orderBy, handle });
  await publishEach(rig, range(1000));
  await rig.pass(12 * MINUTE);
  assert.deepEqual(done(), range(1000));
  assert.ok(rig.of("postponed").filter(({ eventId }) => eventId === "e999").length <= 70);
});

test("slow handlers give the window back before the broker's consumer timeout", async () => {
  const rig = virtualRig();
  await rig.start({ orderBy, handle: () => sleep(rig.clock, 40_000) });
  await publishEach(
    rig,
    range(512).map((key) => key * KEY),
  );
  await rig.pass(25 * MINUTE);
  assert.ok(rig.of("disconnected").length > 0);
  await rig.pass(12 * MINUTE);
  assert.deepEqual([rig.of("handled").length, rig.of("started").length], [512, 512]);
});

test("conflicts, unknown events and messages that give no key hold none", async () => {
  const rig = virtualRig();
  const { handle, done } = recording();
  const keyOf = ({ payload }) => (payload.n === 9 ? undefined : "one");
  await rig.start({ orderBy: keyOf, handle });
  await publishEach(rig, [0, 9]);
  await rig.publish(1, { id: "e0" });
  await rig.send("{}", { type: "other", messageId: "other" });
  await publishEach(rig, [2]);
  await rig.pass(100);
  assert.deepEqual(
    [done(), parkedOf(rig).sort()],
    [
      [0, 2],
      ["e0 conflict", "e9 invalid", "other unknown"],
    ],
  );
});

/** An event whose schema first awaits `check`. */
const checkedBy = (rig, check) =>
  defineEvent({
    routingKey: rig.queue,
    payload: v.pipeAsync(
      v.object({ n: v.number() }),
      v.checkAsync(async ({ n }) => (await check(n), true)),
    ),
  });

test("a place is fixed on arrival, however long the reading takes", async () => {
  const rig = virtualRig();
  const { handle, done } = recording();
  await rig.start({
    orderBy,
    handle,
    event: checkedBy(rig, (n) => sleep(rig.clock, 100 - 10 * n)),
  });
  await publishEach(rig, range(10));
  await rig.pass(100);
  assert.deepEqual(done(), range(10));
});

test("a schema's RetryLater waits in place and shows in the state, for up to 24 hours", async () => {
  const rig = virtualRig();
  const { handle, done } = recording();
  const until = { 0: 5 * MINUTE, 2: Infinity };
  const check = (n) => rig.clock.now() < until[n] && Promise.reject(new RetryLater(MINUTE));
  await rig.start(
    { orderBy, handle, event: checkedBy(rig, check) },
    { store: { ...rig.store, records: undefined } },
  );
  await publishEach(rig, [0, 1]);
  await rig.pass(5 * MINUTE - 1);
  assert.deepEqual([rig.fates(), statesOf(rig).at(-1)], [[], "retry-later"]);
  await rig.pass(1);
  await publishEach(rig, [2, 3]);
  await rig.pass(23 * 60 * MINUTE);
  assert.deepEqual(done(), [0, 1]);
  await rig.pass(62 * MINUTE);
  assert.deepEqual([done(), parkedOf(rig)], [[0, 1, 3], ["e2 exhausted"]]);
});

test("a reading that times out is tried again in place, and parked after its attempts", async () => {
  const rig = virtualRig();
  const { handle, done } = recording();
  const hangs = { 0: 1, 2: Infinity };
  await rig.start({
    orderBy,
    handle,
    timeoutMs: 5000,
    event: checkedBy(rig, (n) => hangs[n]-- > 0 && gate().opened),
  });
  await publishEach(rig, range(4));
  await rig.pass(MINUTE);
  assert.deepEqual([done(), parkedOf(rig)], [[0, 1, 3], ["e2 exhausted"]]);
});

test("an open breaker passes to the next worker when a long wait ends the subscription", async () => {
  const rig = virtualRig();
  let isDown = true;
  const { runs, handle, done } = recording(() => isDown);
  const options = {
    orderBy,
    breaker: { failures: 3 },
    consumerTimeoutMs: 60_000,
    timeoutMs: 20_000,
    handle,
  };
  const workers = [await rig.start(options), await rig.start(options)];
  await publishEach(
    rig,
    range(4).flatMap((place) => range(60).map((key) => key * KEY + place)),
  );
  await rig.pass(5 * MINUTE);
  assert.ok(rig.of("disconnected").length >= 2);
  assert.deepEqual(workers.map((each) => each.health().queues[0].state).sort(), [
    "breaker-open",
    "flowing",
  ]);
  isDown = false;
  await rig.pass(MINUTE);
  assert.deepEqual(
    [done().length, rig.of("retried").length, firstDisorder(runs)],
    [240, 2, undefined],
  );
});

test("a rate limit keeps the order", async () => {
  const rig = virtualRig();
  const { runs, handle, done } = recording((n, attempt) => n % 5 === 1 && attempt === 1);
  await rig.start({ orderBy, rateLimit: { max: 5, perMs: 1000 }, handle });
  await publishEach(
    rig,
    range(10).flatMap((place) => [place, KEY + place, 2 * KEY + place]),
  );
  await rig.pass(5999);
  assert.equal(runs.length, 30);
  await rig.pass(6000);
  assert.deepEqual([done().length, firstDisorder(runs)], [30, undefined]);
});

test("what cannot keep an order is refused by name", async () => {
  const rig = virtualRig();
  const refuses = (options, message) =>
    assert.throws(() => rig.consumer({ orderBy, handle() {}, ...options }), message);
  refuses({ rateLimit: { max: 1, perMs: 1, key: orderBy } }, /cannot be combined with orderBy/);
  refuses({ declare: "side-queues" }, /orderBy needs a queue with a single active consumer/);
  refuses({ singleActiveConsumer: false }, /orderBy needs a queue with a single active consumer/);
  refuses({ concurrency: 600 }, /over 512 needs a prefetch/);
  refuses({ orderBy: undefined, onParked: "continue" }, /onParked has no effect/);
  const store = { ...rig.store, sets: undefined };
  await assert.rejects(
    rig.start({ orderBy, handle() {} }, { store }),
    /orderBy of .* needs a store with sets/,
  );
});
