import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import * as v from "valibot";
import { sleep } from "../../../src/application/ports/clock.ts";
import {
  createPublisher,
  declareTopology,
  defineEvent,
  defineHandler,
  PermanentError,
  RetryLater,
} from "../../../src/index.ts";
import { TestWorker } from "../../../src/testing/index.ts";
import { busiest, statesOf } from "../../support/flow.ts";
import { ask, onEveryStore, onPostgres } from "../../support/postgres.ts";
import { publishMany, range, withRig } from "../../support/rig.ts";
import { needsPostgres } from "../../support/servers.ts";
import { gate } from "../../support/until.ts";
import { virtualRig } from "../../support/virtual-time.ts";

const numbersOf = (events) => events.map(({ payload }) => payload.n);
const idsOf = (reports) => reports.map(({ eventId }) => eventId).sort();

/** Starts a batch consumer on a backlog, and gives the numbers of each call. */
async function batching(
  rig,
  count,
  { handleBatch = (): unknown => undefined, ...options } = {},
  more = {},
) {
  const calls: number[][] = [];
  const recorded = (events, context) => (
    calls.push(numbersOf(events)),
    handleBatch(events, context)
  );
  await declareTopology(rig.broker, [rig.consumer({ ...options, handleBatch })]);
  for (let from = 0; from < count; from += 5000)
    await Promise.all(
      range(Math.min(5000, count - from)).map((n) => rig.publish(from + n, { id: `e${from + n}` })),
    );
  return { calls, worker: await rig.start({ ...options, handleBatch: recorded }, more) };
}

/** A table that handlers write through `tx`. On a store with none, rows are kept as they are written. */
async function tableOf(rig) {
  const { schema } = rig.store;
  const kept: number[] = [];
  if (schema) await rig.store.ready().then(() => ask(`CREATE TABLE ${schema}.rows (n integer)`));
  return {
    insert: (numbers, tx) =>
      tx?.query(`INSERT INTO ${schema}.rows SELECT unnest($1::integer[])`, [numbers]) ??
      kept.push(...numbers),
    read: async () =>
      (schema ? (await ask(`SELECT n FROM ${schema}.rows`)).map(({ n }) => n) : kept).sort(
        (a, b) => a - b,
      ),
  };
}

onEveryStore("handleBatch", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  it("parks exactly three bad rows among 20,000, and no healthy event spends an attempt", async (rig) => {
    const bad = [700, 777, 15_000];
    const table = await tableOf(rig);
    const { calls } = await batching(rig, 20_000, {
      batch: { size: 500 },
      handleBatch(events, { tx }) {
        if (numbersOf(events).some((n) => bad.includes(n))) throw new Error("a bad row");
        return table.insert(numbersOf(events), tx);
      },
    });
    await Promise.all([rig.seen("handled", 19_997), rig.seen("parked", 3)]);
    const ids = ["e15000", "e700", "e777"];
    assert.deepEqual([idsOf(rig.of("parked")), idsOf(rig.of("retried"))], [ids, ids]);
    assert.deepEqual(
      await table.read(),
      range(20_000).filter((n) => !bad.includes(n)),
    );
    assert.ok(rig.of("handled").every(({ attempt }) => attempt === 1));
    assert.equal(Math.max(...calls.map(({ length }) => length)), 500);
    assert.equal(
      rig.of("started").length,
      rig.reports.filter((r) => r.handlerMs !== undefined).length,
    );
  });

  it("fails single events, with one row, one step and one follow-up for each of the others", async (rig) => {
    const table = await tableOf(rig);
    const Next = defineEvent({
      routingKey: `${rig.queue}-next`,
      payload: v.object({ n: v.number() }),
    });
    await declareTopology(rig.broker, [
      rig.consumer({ queue: Next.routingKey, event: Next, handle() {} }),
    ]);
    const steps: number[] = [];
    await batching(rig, 30, {
      async handleBatch(events, { tx, of, fail }) {
        for (const event of events) {
          const [{ n }, { attempt, step, publish }] = [event.payload, of(event)];
          await step("charge", () => steps.push(n));
          publish(Next, { n: n === 9 ? "nine" : n });
          if (n === 3) fail(event, new PermanentError("never"));
          else if (n === 5 && attempt === 1) fail(event, new Error("not yet"));
          else if (n !== 9) await table.insert([n], tx);
        }
      },
    });
    await Promise.all([rig.seen("handled", 28), rig.seen("parked", 2)]);
    const done = range(30).filter((n) => n !== 3 && n !== 9);
    assert.deepEqual([await table.read(), steps.sort((a, b) => a - b)], [done, range(30)]);
    assert.deepEqual([idsOf(rig.of("parked")), idsOf(rig.of("retried"))], [["e3", "e9"], ["e5"]]);
    assert.equal(
      new Set((await rig.take(Next.routingKey, 28)).map(({ messageId }) => messageId)).size,
      28,
    );
  });

  it("holds no duplicate, no conflict, no bad message, and nothing that another batch holds", async (rig) => {
    const held = gate();
    const { calls } = await batching(rig, 3, {
      handleBatch: (events) => events.length === 3 && held.opened,
    });
    await rig.seen("started", 3);
    await Promise.all([
      publishMany(rig, 5),
      publishMany(rig, 5),
      rig.publish(99, { id: "e4" }),
      rig.send("{"),
    ]);
    await rig.seen("handled", 2);
    held.open();
    await Promise.all([rig.seen("handled", 5), rig.seen("duplicate", 8), rig.seen("parked", 2)]);
    assert.deepEqual(calls.flat().sort(), range(5));
  });
});

test(
  "on Postgres, the events after a failed statement are not charged for it",
  needsPostgres,
  withRig(onPostgres, async (rig) => {
    await batching(rig, 20, {
      async handleBatch(events, { tx, fail }) {
        for (const event of events)
          await tx
            .query("SELECT 1 / $1::integer", [event.payload.n - 3])
            .catch((error) => fail(event, error));
      },
    });
    await Promise.all([rig.seen("handled", 19), rig.seen("parked")]);
    assert.deepEqual([idsOf(rig.of("retried")), idsOf(rig.of("parked"))], [["e3"], ["e3"]]);
  }),
);

test("an event that is failed with an SQL error of the handler's own database is retried", async () => {
  const rig = virtualRig();
  const aborted = Object.assign(new Error("aborted"), { code: "25P02" });
  await batching(rig, 3, {
    handleBatch: (events, { fail }) => events.length > 1 && fail(events[1], aborted),
  });
  await rig.pass(50);
  assert.deepEqual([idsOf(rig.of("handled")), idsOf(rig.of("retried"))], [["e0", "e2"], ["e1"]]);
});

test("many messages with one key are settled with their first", async () => {
  const rig = virtualRig();
  const { calls } = await batching(rig, 500, { key: () => "one" });
  await rig.pass(50);
  assert.deepEqual([calls, rig.of("duplicate").length], [[[0]], 499]);
});

test("an event whose marker is refused is parked, and no event of its batch runs again", async () => {
  const rig = virtualRig();
  const complete = (ticket, ...rest) =>
    ticket.key.endsWith(":e2")
      ? Promise.reject(new Error("refused"))
      : rig.store.complete(ticket, ...rest);
  const { calls } = await batching(rig, 5, {}, { store: { ...rig.store, complete } });
  await rig.pass(20_000);
  assert.deepEqual(
    [calls.length, rig.of("handled").length, idsOf(rig.of("parked"))],
    [1, 4, ["e2"]],
  );
});

test("one event that asks to wait for ever is parked alone", async () => {
  const rig = virtualRig();
  const handleBatch = (events) =>
    numbersOf(events).includes(5) && Promise.reject(new RetryLater(1e9));
  await batching(rig, 16, { handleBatch });
  await rig.pass(10_000);
  assert.deepEqual([rig.of("handled").length, idsOf(rig.of("parked"))], [15, ["e5"]]);
});

test("a lone event waits for waitMs and no longer, a full batch not at all, and a stop for neither", async () => {
  const rig = virtualRig();
  const { calls, worker } = await batching(rig, 0, { batch: { size: 50, waitMs: 5000 } });
  await rig.publish(1);
  await rig.pass(4999);
  assert.deepEqual(calls, []);
  await rig.pass(1);
  await publishMany(rig, 51);
  await rig.pass(0);
  assert.deepEqual(calls, [[1], range(50)]);
  await worker.stop();
  assert.deepEqual(
    [rig.of("stopped")[0].drained, (await rig.broker.inspect(rig.queue)).messages],
    [true, 1],
  );
});

test("the window holds a batch for every slot, unless the messages are too large for that", async () => {
  for (const [bytes, held] of [
    [10, 1500],
    [400_000, 83],
  ]) {
    const rig = virtualRig();
    const { calls } = await batching(rig, 0, {
      concurrency: 3,
      batch: { size: 500 },
      handleBatch: () => gate().opened,
    });
    const count = held! + 20;
    for (const n of range(count))
      await rig.send({
        event_id: `e${n}`,
        created_at: new Date(),
        payload: { n, pad: "x".repeat(bytes!) },
      });
    await rig.pass(5000);
    assert.ok(Math.abs(calls.flat().length - held!) <= 3, String(calls.flat().length));
  }
});

test("when both halves fail, and after a timeout, the halving goes on only after a delay", async () => {
  const failing = virtualRig();
  const outage = await batching(failing, 64, {
    handleBatch: () => Promise.reject(new Error("down")),
  });
  await failing.pass(1000);
  assert.deepEqual(
    outage.calls.map(({ length }) => length),
    [64, 32, 32],
  );
  await failing.pass(10_000);
  assert.deepEqual([failing.of("retried").length, failing.of("parked").length], [64, 64]);

  const rig = virtualRig();
  const hangs = (events, { signal }) =>
    numbersOf(events).includes(5) && new Promise((_, reject) => (signal.onabort = reject));
  const { calls } = await batching(rig, 8, { timeoutMs: 5000, handleBatch: hangs });
  await rig.pass(6000);
  assert.equal(calls.length, 1);
  await rig.pass(60_000);
  assert.deepEqual(
    [rig.of("handled").length, idsOf(rig.of("retried")), idsOf(rig.of("parked"))],
    [7, ["e5"], ["e5"]],
  );
});

test("RetryLater postpones the whole batch, which comes back whole", async () => {
  const rig = virtualRig();
  const handleBatch = () => rig.clock.now() < 1000 && Promise.reject(new RetryLater(3000));
  const { calls } = await batching(rig, 20, { handleBatch });
  await rig.pass(4000);
  assert.deepEqual([calls, rig.of("handled").length], [[range(20), range(20)], 20]);
});

test("a rate limit counts calls, and a batch fills while it waits for one", async () => {
  const rig = virtualRig();
  const times: number[] = [];
  const options = {
    rateLimit: { max: 1, perMs: 1000 },
    handleBatch: () => times.push(rig.clock.now()),
  };
  const { calls } = await batching(rig, 0, options);
  for (const n of range(100)) await rig.publish(n).then(() => rig.pass(100));
  await rig.pass(3000);
  assert.deepEqual([calls.flat(), busiest(times, 1000)], [range(100), 1]);
  assert.ok(calls.length <= 12, String(calls.length));
});

test("under a limit for each key, a batch has one key", async () => {
  const rig = virtualRig();
  const rateLimit = { max: 1, perMs: 1000, key: ({ payload }) => payload.n % 2 };
  const { calls } = await batching(rig, 60, { rateLimit, batch: { size: 10 } });
  await rig.pass(500);
  assert.deepEqual(calls.map((call) => [...new Set(call.map((n) => n % 2))]).sort(), [[0], [1]]);
  await rig.pass(5000);
  assert.equal(rig.of("handled").length, 60);
});

for (const [how, fails] of Object.entries({
  throws: () => Promise.reject(new Error("down")),
  "fails every event": (events, { fail }) =>
    events.forEach((event) =>
      fail(event, new (event.id === "e0" ? PermanentError : Error)("down")),
    ),
})) {
  test(`the breaker spares a backlog from a handler that ${how}`, async () => {
    const rig = virtualRig();
    const handleBatch = (events, context) => rig.clock.now() < 120_000 && fails(events, context);
    const options = {
      breaker: true,
      retryDelaysMs: [1000, 10_000],
      batch: { size: 20 },
      handleBatch,
    };
    const { calls } = await batching(rig, 600, options);
    await rig.pass(119_999);
    assert.ok(calls.length < 120 + 40, String(calls.length));
    await rig.pass(5000);
    assert.deepEqual(
      [rig.of("handled").length, statesOf(rig)],
      [how === "throws" ? 600 : 599, ["breaker-open", "flowing"]],
    );
  });
}

test("middleware wraps each event, and can skip it, fail it or see how it ended", async () => {
  const rig = virtualRig();
  const ends: string[] = [];
  async function middleware({ payload: { n } }, { batch }, next) {
    assert.equal(batch.length, 5);
    if (n === 0) return "skip";
    if (n === 1) throw new PermanentError("refused");
    await next().then(
      () => ends.push(`${n} ok`),
      (error) => ends.push(`${n} ${error.message}`),
    );
  }
  const handleBatch = (events, { fail }) => fail(events[0], new PermanentError("failed"));
  const { calls } = await batching(rig, 5, { handleBatch }, { middleware: [middleware] });
  await rig.pass(100);
  assert.deepEqual([calls, ends.sort()], [[[2, 3, 4]], ["2 failed", "3 ok", "4 ok"]]);
  assert.deepEqual(
    [idsOf(rig.of("handled")), idsOf(rig.of("parked"))],
    [
      ["e0", "e3", "e4"],
      ["e1", "e2"],
    ],
  );
});

test("each event ends as it would alone, whatever its batch", async () => {
  const kinds = fc.array(
    fc.constantFrom("ok", "ok", "ok", "throws", "hangs", "failed", "failed once", "twice"),
    { minLength: 1, maxLength: 40 },
  );
  const property = fc.asyncProperty(kinds, fc.integer({ min: 1, max: 16 }), async (plan, size) => {
    const rig = virtualRig();
    async function handleBatch(events, { of, fail, signal }) {
      assert.ok(new Set(numbersOf(events)).size === events.length && events.length <= size);
      for (const event of events) {
        const kind = plan[event.payload.n];
        if (kind === "hangs") await sleep(rig.clock, 1e6, signal);
        if (kind === "throws" || kind === "hangs") throw new Error(kind);
        if (kind === "failed" || (kind === "failed once" && of(event).attempt === 1))
          fail(event, new Error(kind));
      }
    }
    await batching(rig, plan.length, { batch: { size }, timeoutMs: 300, handleBatch });
    for (const n of plan.keys()) if (plan[n] === "twice") await rig.publish(n, { id: `e${n}` });
    await rig.pass(30_000);
    const ENDS = {
      ok: "handled 1",
      twice: "duplicate 1,handled 1",
      "failed once": "handled 2,retried 1",
    };
    for (const [n, kind] of plan.entries()) {
      const own = rig.reports.filter(
        (r) => r.eventId === `e${n}` && r.attempt && r.type !== "postponed",
      );
      assert.equal(
        own
          .map((r) => `${r.type} ${r.attempt}`)
          .sort()
          .join(),
        ENDS[kind] ?? "parked 2,retried 1",
      );
    }
  });
  await fc.assert(property, { seed: 17, numRuns: 100 });
});

test("in the test kit, a batch handler shares a queue with a plain one", async () => {
  const [Clicked, Paid] = ["clicked", "paid"].map((routingKey) =>
    defineEvent({ exchange: "shop", routingKey, payload: v.object({ n: v.number() }) }),
  );
  const calls: any[] = [];
  const handlers = [
    defineHandler({ event: Clicked!, handleBatch: (events) => calls.push(numbersOf(events)) }),
    defineHandler({ event: Paid!, handle: ({ payload }) => calls.push(payload.n) }),
  ];
  const worker = await new TestWorker().start([
    virtualRig().consumer({ event: undefined, handlers }),
  ]);
  for (const n of range(4))
    await createPublisher(worker.broker, n === 2 ? Paid! : Clicked!).publish({ n });
  await worker.runUntilIdle();
  assert.deepEqual([calls, worker.handled.length], [[2, [0, 1, 3]], 4]);
});

test("what cannot work with batches is refused by name", async () => {
  const rig = virtualRig();
  const refuses = (options, message) =>
    assert.throws(() => rig.consumer({ handleBatch() {}, ...options }), message);
  refuses(
    { prefetch: 499, batch: { size: 500 } },
    /prefetch \(499\) is too small for a batch of 500/,
  );
  refuses({ orderBy: String }, /orderBy cannot be combined with handleBatch/);
  refuses({ handle() {} }, /either handle, or handleBatch/);
  refuses({ batch: { waitMs: 3_600_000 } }, /batch\.waitMs \(3600000\) must be at most/);
  const store = { ...rig.store, startRelay() {} };
  await assert.rejects(
    rig.start({ handleBatch() {} }, { store }),
    /handleBatch of .* needs a store with claimAll/,
  );

  await batching(rig, 1, {
    handleBatch: ([event], { fail }) => fail({ ...event }, new Error("no")),
  });
  await rig.pass(100);
  assert.match(
    rig.of("parked")[0].error.message,
    /context\.fail must be given one of the batch's events/,
  );
});
