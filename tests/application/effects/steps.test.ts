import assert from "node:assert/strict";
import { test } from "node:test";
import { stableId } from "../../../src/application/effects/stable-id.ts";
import { memoryBroker, memoryStore } from "../../../src/index.ts";
import { VirtualClock } from "../../../src/testing/virtual-clock.ts";
import { onEveryStore } from "../../support/postgres.ts";
import { createRig, inMemory, withRig } from "../../support/rig.ts";
import { gate, until } from "../../support/until.ts";
import { pass } from "../../support/virtual-time.ts";

onEveryStore("context.step", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  it("charges once over every attempt and a replay, and is forgotten when done", async (rig) => {
    const charges: string[] = [];
    const mailKeys = new Set();
    const receipts: any[] = [];
    let mailWorks = false;
    await rig.start({
      async handle(_, { step }) {
        receipts.push(await step("charge", (key) => ({ n: charges.push(key), at: new Date(0) })));
        await step("mail", (key) => mailKeys.add(key) && assert.ok(mailWorks));
      },
    });
    await rig.publish(1, { id: "order" });
    const [{ body, headers }] = await rig.parked(1);
    assert.ok(await rig.store.notes.get(`${rig.queue}:order`, "step:charge"));
    mailWorks = true;
    await rig.send(body, { headers });
    await rig.seen("handled");

    assert.deepEqual(receipts, Array(3).fill({ n: 1, at: "1970-01-01T00:00:00.000Z" }));
    assert.deepEqual([charges.length, mailKeys.size, mailKeys.has(charges[0])], [1, 1, false]);
    assert.equal(await rig.store.notes.get(`${rig.queue}:order`, "step:charge"), undefined);
  });

  it("gives back empty results as they were, without running again", async (rig) => {
    const values = [undefined, null, "", 0, false, "\0😀"];
    const results: any[] = [];
    let runs = 0;
    await rig.start({
      async handle(_, { step, attempt }) {
        results.push(
          await Promise.all(values.map((value, i) => step(`${i}`, () => (runs++, value)))),
        );
        assert.equal(attempt, 2);
      },
    });
    await rig.publish(1);
    await rig.seen("handled");
    assert.deepEqual([results, runs], [[values, values], values.length]);
  });

  it("a step that is still running when its sibling fails is awaited and recorded", async (rig) => {
    const [slow, failed] = [gate(), gate()];
    let charges = 0;
    await rig.start({
      handle: (_, { step, attempt }) =>
        Promise.all([
          step("charge", () => ++charges && slow.opened),
          step("mail", () => assert.equal(attempt, 2)).catch((error) => {
            failed.open();
            throw error;
          }),
        ]),
    });
    await rig.publish(1, { id: "e" });
    await failed.opened;
    await until("the charge starts", () => charges === 1);
    const look = await rig.store.claim({ key: `${rig.queue}:e`, token: "t", leaseMs: 1000 });
    assert.equal(look.state, "busy");
    slow.open();
    await rig.seen("handled");
    assert.equal(charges, 1);
  });
});

const cyclic: any = {};
cyclic.self = cyclic;
const misuses = [
  [/"a" is used twice in one run/, ({ step }) => step("a", () => 1).then(() => step("a", () => 2))],
  [/context.step was used inside the step "a"/, ({ step }) => step("a", () => step("b", () => 1))],
  [/a step's name is empty/, ({ step }) => step("", () => 1)],
  [/"a" ran, but .*"items" is a Map/, ({ step }) => step("a", () => ({ items: new Map() }))],
  [/"a" ran, but .*"total" is NaN/, ({ step }) => step("a", () => ({ total: NaN }))],
  [/"a" ran, but .*is a BigInt/, ({ step }) => step("a", () => 1n)],
  [/"a" ran, but .*is a Response/, ({ step }) => step("a", () => new Response())],
  [/"a" ran, but .*circular/, ({ step }) => step("a", () => cyclic)],
  [/"a" ran, but .*over 1 MiB/, ({ step }) => step("a", () => "x".repeat(2 ** 20))],
  [
    /context.publish was used inside the step "a"/,
    ({ step, publish }, event) =>
      step("a", () => Promise.resolve().then(() => publish(event, { n: 1 }))),
  ],
];

for (const [message, misuse] of misuses) {
  test(
    `a misused step parks the event at once: ${message.source}`,
    withRig(inMemory, async (rig) => {
      await rig.start({ handle: (_, context) => misuse(context, rig.event) });
      await rig.publish(1);
      const [{ reason, error }] = await rig.seen("parked");
      assert.equal(reason, "permanent");
      assert.match(error.message, message);
    }),
  );
}

function inVirtualTime() {
  const clock = new VirtualClock();
  const store = memoryStore({ clock });
  return { clock, rig: createRig({ broker: memoryBroker({ clock }), store }) };
}

test("a run that has lost its lease starts no step, and cannot succeed by ignoring that", async () => {
  const ways = {
    "to time": (clock) => clock.skip(30_000),
    "in the store": (_, store, ticket) => store.release(ticket),
  };
  for (const lose of Object.values(ways)) {
    const { clock, rig } = inVirtualTime();
    let ticket;
    const store = { ...rig.store, claim: (asked) => rig.store.claim((ticket = asked)) };
    const runs: string[] = [];
    const handle = async (_, { step, attempt }) => {
      await step("first", () => runs.push(`first ${attempt}`));
      if (attempt === 1) await lose(clock, store, ticket);
      await step("second", () => runs.push(`second ${attempt}`)).catch(() => {});
    };
    await rig.start({ handle }, { clock, store });
    await rig.publish(1);
    await pass(clock, 40_000);
    assert.deepEqual(runs, ["first 1", "second 2"]);
    assert.equal(rig.of("retried")[0].error.code, "LEASE_LOST");
  }
});

test("a record lives for stepTtlMs at most", async () => {
  const { clock, rig } = inVirtualTime();
  const ranOn: number[] = [];
  const handle = (_, { step, attempt }) =>
    step("a", () => ranOn.push(attempt)).then(() => assert.fail());
  await rig.start({ handle, stepTtlMs: 1000, retryDelaysMs: [999, 1] }, { clock });
  await rig.publish(1);
  await pass(clock, 2000);
  assert.deepEqual(ranOn, [1, 3]);
});

test("a handler with no steps costs the store a claim and a completion", async () => {
  const { clock, rig } = inVirtualTime();
  const calls: string[] = [];
  const watch = (target) =>
    new Proxy(target, {
      get: (_, name) =>
        typeof target[name] === "function"
          ? (...args) => calls.push(String(name)) && target[name](...args)
          : typeof target[name] === "object"
            ? watch(target[name])
            : target[name],
    });
  await rig.start({ handle() {} }, { clock, store: watch(rig.store) });
  await rig.publish(1);
  await pass(clock, 0);
  assert.deepEqual(calls, ["check", "read", "claim", "complete"]);
});

test("stable ids are UUIDv5, as Python's uuid5 computes them", () => {
  assert.equal(
    stableId("follow-up", "billing:o-1", "order.paid", null),
    "6a49e9be-8cf1-500d-be7f-e717ecc453e6",
  );
});

const pause = (clock) => new Promise((resolve) => clock.after(10, resolve));
const unawaited = {
  "is still running": (step) => void step(),
  "is still running, though its error would be caught": (step) => void step().catch(() => {}),
  "has failed already": (step, clock) => (void step(), pause(clock)),
  "has only a then": (step, clock) => (void step().then(() => {}), pause(clock)),
  "has only a finally": (step, clock) => (void step().finally(() => {}), pause(clock)),
};

for (const [state, handle] of Object.entries<any>(unawaited)) {
  test(`a failing step that is not awaited fails the attempt if it ${state}`, async () => {
    const { clock, rig } = inVirtualTime();
    const failingOnce =
      ({ step, attempt }) =>
      () =>
        step("a", () => assert.equal(attempt, 2));
    await rig.start({ handle: (_, context) => handle(failingOnce(context), clock) }, { clock });
    await rig.publish(1);
    await pass(clock, 100);
    assert.deepEqual([rig.of("retried").length, rig.of("handled")[0].attempt], [1, 2]);
  });
}

test("a step's failure that the handler has caught does not fail the attempt", async () => {
  const { clock, rig } = inVirtualTime();
  async function handle(_, { step }) {
    const awaitedLate = step("a", assert.fail);
    await pause(clock);
    await assert.rejects(async () => await awaitedLate);
    await Promise.allSettled([step("b", assert.fail)]);
    await step("c", assert.fail).catch(() => {});
  }
  await rig.start({ handle }, { clock });
  await rig.publish(1);
  await pass(clock, 100);
  assert.equal(rig.of("handled")[0].attempt, 1);
});
