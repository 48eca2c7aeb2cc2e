import assert from "node:assert/strict";
import { test } from "node:test";
import * as v from "valibot";
import { createPublisher, defineEvent } from "../../../src/index.ts";
import { onBothPlatforms, withRig } from "../../support/rig.ts";
import { gate, until } from "../../support/until.ts";

onBothPlatforms("pause and resume", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  it("a paused queue finishes what it holds and takes no more, while another goes on", async (rig) => {
    const held = gate();
    const runs: string[] = [];
    const Other = defineEvent({ routingKey: `${rig.queue}-other`, payload: v.object({}) });
    const handle = ({ id }) => runs.push(id) && id === "held" && held.opened;
    const worker = await rig.startAll([
      rig.consumer({ handle }),
      rig.consumer({ queue: Other.routingKey, event: Other, handle }),
    ]);
    await rig.publish(1, { id: "held" });
    await until("it runs", () => runs.length === 1);

    await worker.pause(rig.queue);
    const { ready, reasons } = worker.health();
    assert.deepEqual([ready, reasons], [false, [`${rig.queue}: paused`]]);
    await rig.publish(2, { id: "waits" });
    await createPublisher(rig.broker, Other).publish({}, { id: "other" });
    held.open();
    await rig.seen("handled", 2);
    assert.deepEqual(runs, ["held", "other"]);

    await worker.resume();
    await rig.seen("handled", 3);
    assert.equal(worker.health().ready, true);
    await worker.stop();
    await rig.take(rig.queue, 0);
    assert.deepEqual(rig.of("duplicate"), []);
  });

  it("the last of many quick calls wins, and leaves one subscription", async (rig) => {
    const held = gate();
    const worker = await rig.start({ prefetch: 1, handle: () => held.opened });
    await Promise.all(["pause", "resume", "pause", "resume", "resume"].map((act) => worker[act]()));
    assert.equal(worker.health().ready, true);
    await rig.publish(1);
    await rig.publish(2, { id: "not taken" });
    await rig.seen("started");
    assert.equal((await rig.take(rig.queue, 1))[0].messageId, "not taken");
    held.open();
    await Promise.all([worker.pause(), worker.resume(), worker.pause()]);
    assert.equal(worker.health().ready, false);
  });

  it("a handler can pause its own worker; an unknown queue is named", async (rig) => {
    const worker = await rig.start({ handle: () => worker.pause() });
    await rig.publish(1);
    await rig.seen("handled");
    assert.equal(rig.of("paused").length, 1);
    await assert.rejects(worker.resume("nope"), { message: new RegExp(`has ${rig.queue}`) });
  });
});
