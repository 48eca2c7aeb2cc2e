import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { RetryLater } from "../../src/index.ts";
import { statesOf } from "../support/flow.ts";
import { onServers, withRig } from "../support/rig.ts";
import { needsServers } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { json, oncehop, withConfig } from "./harness.ts";

withConfig("pause and resume", (it) => {
  it("stop and start a running worker, and status shows it", async (rig, run) => {
    await rig.start({ handle() {} });
    assert.equal((await run(["pause", rig.queue])).changed, true);
    await rig.seen("flow");
    await rig.publish(1);
    const { flow, waiting } = await run(["status", rig.queue]);
    assert.deepEqual([flow, waiting], [["paused"], 1]);
    assert.equal((await run(["resume", rig.queue])).changed, true);
    await rig.seen("handled");
    assert.deepEqual(statesOf(rig), ["paused", "flowing"]);
  });
});

describe("with the worker's settings", needsServers, () => {
  test(
    "status shows a queue's wait and an open breaker, and resume ends the wait",
    withRig(onServers, async (rig) => {
      const errors = [new Error("503"), new RetryLater(3_600_000, { scope: "queue" })];
      await rig.start({
        breaker: { failures: 1 },
        handle: () => errors.length > 0 && Promise.reject(errors.shift()!),
      });
      await rig.publish(1);
      await rig.seen("flow", 2);
      await until("both show", async () => (await json(["status", rig.queue])).flow.length === 2);
      assert.match(
        (await oncehop(["status", rig.queue])).stdout,
        /retry-later +for 59m more.*\nbreaker-open +on at least one/,
      );
      assert.match((await oncehop(["resume", rig.queue])).stdout, /resumed .*, 59m before the end/);
      await rig.publish(2);
      await rig.seen("handled");
    }),
  );

  test(
    "pause warns of a queue that no worker has used",
    withRig(onServers, async (rig) => {
      const { code, stderr } = await oncehop(["pause", rig.queue]);
      assert.deepEqual([code, /no worker of .* has used this store/.test(stderr)], [0, true]);
    }),
  );
});
