import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { OncehopError } from "../../../src/index.ts";
import { gate } from "../../support/until.ts";
import { virtualRig } from "../../support/virtual-time.ts";

describe("a lost subscription", () => {
  test("does not let more than prefetch handlers run at once", async () => {
    const rig = virtualRig();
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
    const rig = virtualRig();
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
  const rig = virtualRig();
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
