import assert from "node:assert/strict";
import { test } from "node:test";
import { memoryBroker, memoryStore, RetryLater } from "../../../src/index.ts";
import { VirtualClock } from "../../../src/testing/virtual-clock.ts";
import { createRig, onServers, withRig } from "../../support/rig.ts";
import { needsServers } from "../../support/servers.ts";
import { pass } from "../../support/virtual-time.ts";

const HOUR = 3_600_000;

/** Runs one event whose handler asks for each wait in turn. Gives when it ran, and the rig. */
async function askFor(waits, forMs, retryDelaysMs = [1000, 10_000, 60_000, 600_000]) {
  const clock = new VirtualClock();
  const rig = createRig({ broker: memoryBroker({ clock }), store: memoryStore({ clock }) });
  const runs: number[][] = [];
  function handle(_, { attempt }) {
    const ms = waits[runs.push([clock.now(), attempt]) - 1];
    if (ms !== undefined) throw new RetryLater(ms);
  }
  await rig.start({ retryDelaysMs, handle }, { clock });
  await rig.publish(1);
  await pass(clock, forMs);
  return { runs, rig };
}

test("RetryLater waits as long as asked, to the second, and spends no attempt", async () => {
  const { runs, rig } = await askFor([72_500, 0, -5], 100_000);
  assert.deepEqual(runs, [
    [0, 1],
    [73_000, 1],
    [74_000, 1],
    [75_000, 1],
  ]);
  const hops = rig.of("postponed").map(({ delayMs }) => delayMs);
  assert.deepEqual(hops.slice(0, 5), [60_000, 10_000, 1000, 1000, 1000]);
  assert.equal(rig.of("handled").length, 1);
});

test("RetryLater works with no retries at all", async () => {
  assert.deepEqual((await askFor([2500], 5000, [])).runs, [
    [0, 1],
    [3000, 1],
  ]);
});

test("an event that asks for more than 24 hours in all is parked", async () => {
  const { runs, rig } = await askFor([12 * HOUR, 12 * HOUR, 1], 24 * HOUR);
  const [{ reason, error }] = rig.of("parked");
  assert.deepEqual([runs.length, reason, error.code], [3, "exhausted", "RETRY_LATER"]);
  const [{ headers }] = rig.broker.peek(`${rig.queue}.parked`);
  assert.equal(headers["x-oncehop-deferred-ms"], undefined);
});

test("asking for no wait at all, again and again, is parked in the end too", async () => {
  const { rig } = await askFor([24 * HOUR - 3000, ...Array(20).fill(0)], 25 * HOUR);
  assert.deepEqual([rig.of("parked")[0]?.reason, rig.of("handled")], ["exhausted", []]);
});

test("a wait that is not a number is an ordinary failure that says so", async () => {
  const { rig } = await askFor([NaN], 1000);
  assert.match(rig.of("retried")[0].error.message, /ms must be a number of milliseconds, not NaN/);
});

test(
  "RetryLater's wait survives RabbitMQ's delay queues",
  needsServers,
  withRig(onServers, async (rig) => {
    const runs: number[] = [];
    function handle() {
      if (runs.push(Date.now()) === 1) throw new RetryLater(350);
    }
    await rig.start({ retryDelaysMs: [100], handle });
    await rig.publish(1);
    assert.equal((await rig.seen("handled"))[0].attempt, 1);
    assert.ok(runs[1] >= runs[0] + 350, "never early");
  }),
);
