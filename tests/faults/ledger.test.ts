// A check that cannot fail proves nothing. The same blows fall on a sound worker and on flawed ones.

import assert from "node:assert/strict";
import { scenario } from "./harness/scenario.ts";

const consumer = { leaseMs: 5000 };

/** Kills the one worker in the middle of ten handlers, and lets another take over. */
async function killMidHandler({ crew, traffic, until }) {
  const ids = await traffic.send(10, { held: true });
  await until("all are running", () => crew.runs.length === 10);
  await crew.fill(2);
  await crew.members[0].kill();
  crew.release();
  return ids;
}

async function breaches(stage) {
  await stage.settle(3000);
  const { ledger } = await stage.closeBooks();
  assert.equal(await stage.queues.waiting(), 0, "the missing events are only late");
  return ledger.broken;
}

const NONE = { lost: [], ranAfterDone: [], healthyParked: [], unexplained: [] };

scenario(
  "a sound worker's repeats are put down to the kill",
  { workers: 1, consumer },
  async (stage) => {
    await killMidHandler(stage);
    const { done, repeats } = await stage.balance();
    assert.deepEqual([done, repeats.died], [10, 10]);
  },
);

for (const flaw of ["acks before the handler", "acks a busy event"]) {
  scenario(
    `a worker that ${flaw} is caught losing events`,
    { workers: 1, flaw, short: true, consumer: { leaseMs: 30_000 } },
    async (stage) => {
      const ids = await killMidHandler(stage);
      assert.deepEqual(await breaches(stage), { ...NONE, lost: ids });
    },
  );
}

scenario(
  "a worker with the order taken out is caught",
  {
    workers: 1,
    flaw: "keeps no order",
    short: true,
    consumer: { orderBy: true, retryDelaysMs: [100, 10_000, 60_000, 600_000] },
  },
  async (stage) => {
    await stage.traffic.send(1, { key: "a", throws: 1 });
    const ids = await stage.traffic.send(1, { key: "a" });
    assert.deepEqual(await breaches(stage), { ...NONE, outOfOrder: ids });
  },
);

scenario(
  "a worker that runs a done event is caught",
  { workers: 1, flaw: "runs a done event" },
  async (stage) => {
    const ids = await stage.traffic.send(1, {});
    await stage.settle();
    await stage.traffic.repeat(ids);
    assert.deepEqual(await breaches(stage), { ...NONE, ranAfterDone: ids });
  },
);

scenario(
  "a worker that runs a busy event is caught",
  { workers: 1, flaw: "runs a busy event" },
  async (stage) => {
    const { crew, traffic, until } = stage;
    const ids = await traffic.send(1, { held: true });
    await traffic.repeat(ids);
    await until("both copies run", () => crew.runs.length === 2);
    crew.release();
    assert.deepEqual(await breaches(stage), { ...NONE, unexplained: ids });
  },
);

scenario(
  "a worker that parks a healthy event is caught",
  { workers: 1, flaw: "parks on the first failure" },
  async (stage) => {
    const ids = await stage.traffic.send(1, { throws: 1 });
    assert.deepEqual(await breaches(stage), { ...NONE, healthyParked: ids });
  },
);

scenario(
  "a worker that leaks a timer is caught",
  { workers: 1, proxied: true, flaw: "leaks a timer with each subscription" },
  async (stage) => {
    stage.traffic.flow();
    for (let cut = 0; cut < 3; cut++) {
      stage.cutConnections();
      await stage.resumed();
    }
    await stage.settle();
    await assert.rejects(stage.assertNoLeaks(3000), /leaked/);
  },
);
