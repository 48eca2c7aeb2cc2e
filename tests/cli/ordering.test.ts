import assert from "node:assert/strict";
import { PermanentError } from "../../src/index.ts";
import { firstDisorder, KEY, orderBy, publishEach, recording } from "../support/order.ts";
import { range } from "../support/rig.ts";
import { until } from "../support/until.ts";
import { withConfig } from "./harness.ts";

/** A worker with the first event of key 0 parked, and 100 behind it. */
async function blocked(rig) {
  const bug = { isThere: true };
  const record = recording((n) => bug.isThere && n === 0 && new PermanentError("a bug"));
  await rig.start({ orderBy, handle: record.handle });
  await publishEach(rig, [...range(101), KEY]);
  await rig.seen("parked", 101);
  const allDone = (count) => until(`${count} are done`, () => record.done().length === count);
  return { ...record, bug, allDone };
}

withConfig("a parked event with 100 behind it", (it) => {
  it("shows in status, explain and the list; replayed, all run in order, also with more coming", async (rig, run) => {
    const { runs, bug, allDone } = await blocked(rig);
    assert.deepEqual((await run(["status", rig.queue])).held, { keys: 1, blocked: 1, events: 101 });
    const { groups } = await run(["parked", "list", rig.queue]);
    assert.deepEqual(
      groups.map(({ reason, count, blocks }) => [reason, count, blocks]),
      [["permanent", 1, 100]],
    );
    const first = { id: "e0", parked: true, dueAt: null };
    assert.deepEqual((await run(["explain", rig.queue, "e7"])).held, {
      key: "0",
      ahead: 7,
      behind: 93,
      first,
    });
    assert.equal(
      (await run(["parked", "replay", rig.queue, "--id", "e0", "--dry-run"])).released,
      100,
    );

    bug.isThere = false;
    let [sent, isReplayed] = [101, false];
    const replaying = run(["parked", "replay", rig.queue, "--id", "e0"]).finally(
      () => (isReplayed = true),
    );
    await until("it is replayed", async () => (await publishEach(rig, [sent++]), isReplayed));
    assert.ok((await replaying).released >= 100);
    await allDone(sent + 1);
    assert.equal(firstDisorder(runs), undefined);
    await rig.parked(0);
  });

  it("is parked again with them if it fails again; discarded, the 100 run in order", async (rig, run) => {
    const { done, allDone } = await blocked(rig);
    await run(["parked", "replay", rig.queue, "--all"]);
    await until(
      "all are parked again",
      async () =>
        rig.of("parked").length >= 202 &&
        (await rig.broker.inspect(`${rig.queue}.parked`)).messages === 101,
    );
    assert.equal(
      (await run(["parked", "discard", rig.queue, "--id", "e50", "--yes"])).released,
      undefined,
    );
    const { count, released } = await run(["parked", "discard", rig.queue, "--id", "e0", "--yes"]);
    assert.deepEqual([count, released], [1, 99]);
    await allDone(100);
    assert.deepEqual(
      done().slice(1),
      range(101).filter((n) => n % 50 !== 0 || n === 100),
    );
  });

  it("that has run from another copy still releases them when it is discarded", async (rig, run) => {
    const { runs, bug, allDone } = await blocked(rig);
    bug.isThere = false;
    await publishEach(rig, [0]);
    await allDone(2);
    assert.equal(
      (await run(["parked", "discard", rig.queue, "--id", "e0", "--yes"])).released,
      100,
    );
    await allDone(102);
    assert.equal(firstDisorder(runs), undefined);
  });

  it("that is lost is skipped by release, and with --all so are the others", async (rig, run) => {
    const { done, allDone } = await blocked(rig);
    await assert.rejects(run(["release", rig.queue, "0"]), /"e0" is not lost but parked/);
    await rig.parked(101);
    await publishEach(rig, [101]);
    await rig.seen("parked", 102);
    const { first, skipped } = await run(["release", rig.queue, "0"]);
    assert.deepEqual([first, skipped], ["e0", 1]);
    assert.equal((await run(["release", rig.queue, "0", "--all"])).skipped, 101);
    await allDone(2);
    assert.deepEqual(done(), [KEY, 101]);
  });
});
