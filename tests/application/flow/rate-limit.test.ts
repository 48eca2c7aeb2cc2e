import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import * as v from "valibot";
import { sleep } from "../../../src/application/ports/clock.ts";
import { createPublisher, declareTopology, defineEvent } from "../../../src/index.ts";
import { busiest, shareOf, statesOf } from "../../support/flow.ts";
import { onEveryStore } from "../../support/postgres.ts";
import { publishMany, range, withRig } from "../../support/rig.ts";
import { until } from "../../support/until.ts";
import { virtualRig } from "../../support/virtual-time.ts";

/** Starts workers on a backlog, in virtual time, and gives each start's event and time. */
async function limited(rig, count, options, workers = 1, more = {}) {
  const starts: any[] = [];
  const handle = ({ payload: { n } }) => void starts.push({ n, at: rig.clock.now() });
  await declareTopology(rig.broker, [rig.consumer({ ...options, handle })]);
  await publishMany(rig, count);
  const starting = Promise.all(range(workers).map(() => rig.start({ handle, ...options }, more)));
  return { starts, starting, times: () => starts.map(({ at }) => at) };
}

for (const rateLimit of [
  { max: 20, perMs: 1000 },
  { max: 1, perMs: 100 },
  { max: 500, perMs: 60_000 },
]) {
  test(`three workers keep to ${JSON.stringify(rateLimit)} and reach it, and duplicates are free`, async () => {
    const rig = virtualRig();
    const count = 10 * rateLimit.max;
    const { times } = await limited(rig, count, { rateLimit }, 3);
    await publishMany(rig, count + rateLimit.max);
    await rig.pass(12 * rateLimit.perMs);
    assert.deepEqual(
      [rig.of("handled").length, rig.of("duplicate").length],
      [count + rateLimit.max, count],
    );
    assert.equal(busiest(times(), rateLimit.perMs), rateLimit.max);
    assert.ok(shareOf(rateLimit, times()) >= 0.95, String(shareOf(rateLimit, times())));
  });
}

test("an even pace is reached while slow handlers are still running", async () => {
  const rig = virtualRig();
  const handle = () => sleep(rig.clock, 5000);
  await limited(rig, 200, { rateLimit: { max: 1, perMs: 50 }, concurrency: 100, handle });
  await rig.pass(2000);
  assert.ok(rig.of("started").length >= 40, String(rig.of("started").length));
});

test("a suspect that waits for its limit lets another queue's suspect run alone", async () => {
  const rig = virtualRig();
  const Other = defineEvent({ routingKey: "other", payload: v.object({ n: v.number() }) });
  async function sendSuspect(queue) {
    await rig.store.notes.set(`${queue}:s`, "crashes", "1", 1e6);
    const headers = { "x-oncehop-suspect": true };
    await rig.send(
      { event_id: "s", created_at: new Date(), payload: { n: 1 } },
      { routingKey: queue, headers },
    );
  }
  const options = { rateLimit: { max: 1, perMs: 60_000 } };
  const [first] = await (await limited(rig, 1, options)).starting;
  await rig.pass(0);
  await first.stop();
  await sendSuspect(rig.queue);
  await rig.start({ ...options, handle() {} });
  await rig.start({ queue: "other", event: Other, handle() {} });
  await rig.pass(100);
  await sendSuspect("other");
  await rig.pass(5000);
  assert.deepEqual(
    rig.of("handled").map(({ queue }) => queue),
    [rig.queue, "other"],
  );
  await rig.pass(60_000);
  assert.equal(rig.of("handled").length, 3);
});

test("an event that keeps losing the race for a start still leaves the window in time", async () => {
  const rig = virtualRig();
  const options = { concurrency: 1, consumerTimeoutMs: 300_000, timeoutMs: 20_000 };
  await limited(rig, 20, { ...options, rateLimit: { max: 1, perMs: 60_000 } }, 8);
  await rig.pass(280_000);
  assert.ok(rig.of("postponed").length >= 7);
});

test("no window has too many starts, whatever the store's delays, lost answers and clock", async () => {
  const weather = fc.record({
    max: fc.integer({ min: 1, max: 12 }),
    perMs: fc.constantFrom(50, 300, 1000),
    isKeyed: fc.boolean(),
    skewMs: fc.integer({ min: -1e7, max: 1e7 }),
    calls: fc.array(
      fc.tuple(
        fc.constantFrom(0, 0, 1, 3, 40, 700),
        fc.constantFrom(0, 0, 1, 3, 40, 700),
        fc.nat(9),
      ),
      { minLength: 1, maxLength: 60 },
    ),
  });
  const property = fc.asyncProperty(weather, async ({ max, perMs, isKeyed, skewMs, calls }) => {
    const rig = virtualRig();
    const { read, swap } = rig.store.records;
    let made = 0;
    async function overNetwork(call) {
      const [thereMs, backMs, luck] = calls[made++] ?? [1, 1, 9];
      await sleep(rig.clock, thereMs);
      let answer = await call();
      // A client sends a command again when its answer is lost.
      if (luck === 1) answer = await call();
      await sleep(rig.clock, backMs);
      if (luck === 0) throw new Error("the answer was lost");
      return answer;
    }
    const records = {
      read: (key) =>
        overNetwork(() => read(key).then(({ text, now }) => ({ text, now: now + skewMs }))),
      swap: (...args) => overNetwork(() => swap(...args)),
    };
    const rateLimit = { max, perMs, key: isKeyed ? () => "one" : undefined };
    const { times } = await limited(rig, 30, { rateLimit }, 3, {
      store: { ...rig.store, records },
    });
    for (let s = 0; s < 200 && rig.of("handled").length < 30; s++) await rig.pass(1000);
    assert.equal(rig.of("handled").length, 30);
    assert.ok(busiest(times(), perMs) <= max);
  });
  await fc.assert(property, { seed: 15, numRuns: 60 });
});

test("retries count, and so do the starts of another queue with the same name", async () => {
  const rig = virtualRig();
  const times: number[] = [];
  const rateLimit = { max: 3, perMs: 1000, name: "api" };
  function handle(_, { attempt }) {
    times.push(rig.clock.now());
    if (attempt === 1) throw new Error("once more");
  }
  const Other = defineEvent({ routingKey: "other", payload: v.object({}) });
  await rig.start({ rateLimit, handle });
  await rig.start({ rateLimit, handle, queue: "other", event: Other });
  await publishMany(rig, 6);
  for (let n = 0; n < 6; n++) await createPublisher(rig.broker, Other).publish({});
  await rig.pass(10_000);
  assert.deepEqual([times.length, busiest(times, 1000)], [24, 3]);
});

test("what waits for a limit holds no lease, stays in its place, and a stop does not wait for it", async () => {
  const rig = virtualRig();
  const { starting } = await limited(rig, 100, { rateLimit: { max: 2, perMs: 60_000 } });
  const [worker] = await starting;
  await rig.pass(30_000);
  const held = await Promise.all(range(100).map((n) => rig.store.inspect(`${rig.queue}:e${n}`)));
  assert.deepEqual(
    held.filter(({ running }) => running),
    [],
  );
  assert.deepEqual(
    [rig.fates(), (await rig.broker.inspect(rig.queue)).messages],
    [["handled 1", "handled 1"], 88],
  );
  assert.deepEqual(
    [worker.health().ready, worker.health().queues[0].state],
    [true, "rate-limited"],
  );
  await worker.stop();
  assert.deepEqual(
    [rig.of("stopped")[0].drained, (await rig.broker.inspect(rig.queue)).messages],
    [true, 98],
  );
});

test("a stop does not wait for an event that was being read when it came", async () => {
  const rig = virtualRig();
  const key = ({ id }) => (id === "last" && void worker.stop(), id);
  const { starting } = await limited(rig, 2, { rateLimit: { max: 1, perMs: 60_000 }, key });
  const [worker] = await starting;
  await rig.pass(1000);
  await rig.publish(2, { id: "last" });
  await rig.pass(0);
  assert.equal(rig.of("stopped")[0]?.drained, true);
});

test("an event leaves the window before the broker's consumer timeout, with no attempt spent", async () => {
  const rig = virtualRig();
  const times = { consumerTimeoutMs: 60_000, timeoutMs: 20_000 };
  await limited(rig, 2, { ...times, rateLimit: { max: 1, perMs: 100_000 } });
  await rig.pass(39_000);
  assert.equal(rig.of("postponed")[0].reason, "waited");
  await rig.pass(70_000);
  assert.deepEqual(
    rig.fates().filter((fate) => fate !== "postponed 1"),
    ["handled 1", "handled 1"],
  );
  assert.deepEqual(statesOf(rig).slice(0, 1), ["rate-limited"]);
});

test("while the limit's record cannot be written nothing starts, and no lease is kept", async () => {
  const rig = virtualRig();
  rig.down.add("swap").add("complete");
  const { starts, starting } = await limited(rig, 5, { rateLimit: { max: 100, perMs: 1000 } });
  const [worker] = await starting;
  await rig.pass(60_000);
  assert.deepEqual([starts, worker.health().ready], [[], false]);
  assert.equal((await rig.store.inspect(`${rig.queue}:e0`)).running, false);
  rig.down.clear();
  await rig.pass(3000);
  assert.deepEqual(rig.fates(), Array(5).fill("handled 1"));
});

test("one tenant's backlog waits in the delay queues, in few hops, and holds up no other", async () => {
  const rig = virtualRig();
  const rateLimit = { max: 20, perMs: 1000, key: ({ payload }) => (payload.n < 2000 ? 7 : "calm") };
  const { starts } = await limited(rig, 2000, { rateLimit }, 2);
  for (let n = 2000; n < 2100; n++) {
    const at = rig.clock.now();
    await rig.publish(n);
    await rig.pass(1100);
    assert.ok(starts.find((start) => start.n === n).at - at <= 1100);
  }
  const times = starts.filter(({ n }) => n < 2000).map(({ at }) => at);
  assert.deepEqual([times.length, busiest(times, 1000)], [2000, 20]);
  assert.ok(shareOf(rateLimit, times) >= 0.95, String(shareOf(rateLimit, times)));
  assert.ok(rig.of("postponed").length < 2000 * 10, String(rig.of("postponed").length));
});

test("events that missed their turns book new ones, and do not fill the window", async () => {
  const rig = virtualRig();
  const rateLimit = { max: 10, perMs: 1000, key: ({ payload }) => String(payload.n < 500) };
  const { starts, starting } = await limited(rig, 500, { rateLimit });
  const [worker] = await starting;
  await rig.pass(0);
  await worker.pause();
  await rig.pass(120_000);
  await rig.publish(500);
  await worker.resume();
  await rig.pass(0);
  assert.ok(starts.some(({ n }) => n === 500));
  await rig.pass(55_000);
  assert.equal(starts.length, 501);
});

test("an event that gives no key is parked with the cause", async () => {
  const rig = virtualRig();
  await limited(rig, 1, { rateLimit: { max: 1, perMs: 1, key: ({ payload }) => payload.tenant } });
  await rig.pass(0);
  const [{ reason, eventId, error }] = rig.of("parked");
  assert.deepEqual([reason, eventId], ["invalid", "e0"]);
  assert.match(error.message, /rateLimit\.key\(\) gave .*, which is not text/);
});

test("a limit that cannot work is refused by name", async () => {
  const rig = virtualRig();
  const [handle, rateLimit] = [() => {}, { max: 1, perMs: 1000, name: "api" }];
  assert.throws(
    () => rig.consumer({ handle, rateLimit: { max: 0, per: 1 } }),
    /rateLimit\.max must be.*rateLimit\.perMs is required.*rateLimit\.per is not/,
  );
  const inOrder = {
    singleActiveConsumer: true,
    concurrency: 1,
    rateLimit: { ...rateLimit, key: String },
  };
  assert.throws(() => rig.consumer({ handle, ...inOrder }), /changes the order/);
  const store = { ...rig.store, records: undefined };
  await assert.rejects(
    rig.start({ handle, rateLimit }, { store }),
    /rateLimit of .* needs a store with records/,
  );
  const event = defineEvent({ routingKey: "other", payload: v.object({}) });
  const other = rig.consumer({
    queue: "other",
    event,
    handle,
    rateLimit: { ...rateLimit, max: 2 },
  });
  await assert.rejects(
    rig.startAll([rig.consumer({ handle, rateLimit }), other]),
    /"api" is given in two ways/,
  );
});

onEveryStore("a rate limit", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  for (const key of [undefined, ({ payload }) => payload.n % 2]) {
    it(`is shared by two workers, ${key ? "for each key" : "for all events"}`, async (rig) => {
      const times: number[][] = [[], []];
      const handle = (event) => times[key?.(event) ?? 0]!.push(performance.now());
      const options = { rateLimit: { max: 10, perMs: 300, key }, handle };
      await Promise.all([rig.start(options), rig.start(options)]);
      await publishMany(rig, 50);
      await rig.seen("handled", 50);
      // The handler reads the time a moment after its start.
      for (const each of times) assert.ok(busiest(each, 275) <= 10);
      await until("it flows again", () => statesOf(rig).includes("flowing"));
      assert.equal(statesOf(rig)[0], "rate-limited");
    });
  }
});
