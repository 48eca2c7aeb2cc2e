import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { gate } from "../../support/until.ts";
import { untilAborted, virtualRig } from "../../support/virtual-time.ts";

test("a done event is remembered for the whole of doneTtlMs, and no longer", async () => {
  const rig = virtualRig();
  await rig.start({ doneTtlMs: 60_000, handle() {} });
  for (const waitMs of [59_990, 20, 0]) {
    await rig.publish(1, { id: "e" });
    await rig.pass(waitMs);
  }
  assert.deepEqual(rig.fates(), ["handled 1", "duplicate 1", "handled 1"]);
});

describe("an event loop blocked past the lease", () => {
  test("is reported, aborts the signal and spends an attempt", async () => {
    const rig = virtualRig();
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
    const rig = virtualRig();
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
    const rig = virtualRig();
    await rig.start({ ...options, handle: (_, { attempt }) => attempt === 1 && gate().opened });
    await rig.publish(1);
    await rig.pass(29_000);
    assert.deepEqual([...new Set(rig.fates())], ["retried 1", "postponed 2"]);
    await rig.pass(4000);
    assert.equal(rig.fates().at(-1), "handled 2");
  });

  test("and then returns, never having read its signal, is done", async () => {
    const rig = virtualRig();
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
    const rig = virtualRig();
    await rig.start({ ...options, handle: (_, c) => c.attempt === 1 && untilAborted(c.signal) });
    await rig.publish(1);
    await rig.pass(5100);
    assert.deepEqual(rig.fates(), ["retried 1", "handled 2"]);
  });
});

test("middleware wraps each run, the first outermost", async () => {
  const rig = virtualRig();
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

test("a copy of the context has every member, and they work", async () => {
  const rig = virtualRig();
  let copy;
  async function handle(_, context) {
    const { step, signal } = (copy = { ...context });
    assert.deepEqual([await step("a", () => 1), signal.aborted], [1, false]);
  }
  await rig.start({ handle }, { middleware: [(_event, _context, next) => next()] });
  await rig.publish(1);
  await rig.pass(0);
  assert.deepEqual(rig.fates(), ["handled 1"]);
  const members =
    "attempt batch carry correlationId cutOff exchange headers key now properties publish queue routingKey signal step tx";
  assert.equal(Object.keys(copy).sort().join(" "), members);
});
