import assert from "node:assert/strict";
import { test } from "node:test";
import { onBothPlatforms, withRig } from "../../support/rig.ts";
import { gate } from "../../support/until.ts";

/** Publishes until one is refused. A quorum queue notices that it is full a little late. */
async function fill(rig) {
  const accepted: string[] = [];
  while (accepted.length < 50) {
    const id = `e${accepted.length}`;
    const error = await rig.publish(1, { id }).then(() => void accepted.push(id), Object);
    if (!error) continue;
    assert.deepEqual([error.code, error.id], ["QUEUE_FULL", id]);
    return accepted;
  }
  assert.fail("the queue never filled");
}

/** Resolves once a message sent now has come through a delay that is longer than the rig's. */
async function outwaitDelay(rig) {
  const [timer, rung] = [`${rig.queue}.timer`, `${rig.queue}.rung`];
  const queues = [
    { name: rung, type: "classic" },
    { name: timer, type: "classic", ttlMs: 300, deadLetterTo: rung },
  ];
  await rig.broker.declare({ exchanges: [], queues, bindings: [], foreignQueues: [] });
  await rig.send("", { routingKey: timer });
  await rig.take(rung, 1);
}

const handledIds = (rig) => rig.of("handled").map(({ eventId }) => eventId);

onBothPlatforms("a queue's options", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  for (const limit of [
    { maxLength: 3 },
    { maxBytes: 300 },
    { maxLength: 3, queueType: "classic" },
  ]) {
    const shown = JSON.stringify(limit);

    it(`full at ${shown}, it drops neither an older message nor a retry`, async (rig) => {
      const [failing, filled] = [gate(), gate()];
      const handle = () => (failing.open(), filled.opened);
      const worker = await rig.start({ ...limit, handle }, { shutdownTimeoutMs: 60_000 });
      await rig.publish(1, { id: "retry" });
      await failing.opened;
      // A worker that is stopping takes no more, so the queue is still full when the delay ends.
      const stopped = worker.stop();
      const accepted = await fill(rig);
      filled.open(Promise.reject(new Error("it broke")));
      await stopped;
      assert.equal(rig.of("retried").length, 1);
      await outwaitDelay(rig);

      await rig.start({ ...limit, handle() {} });
      await rig.seen("handled", accepted.length + 1);
      assert.ok(accepted.length >= 3);
      assert.deepEqual(handledIds(rig).sort(), [...accepted, "retry"].sort());
    });
  }

  it("a single active consumer gets everything in order, until the next takes over", async (rig) => {
    const runs: string[] = [];
    const start = (name) =>
      rig.start({
        singleActiveConsumer: true,
        prefetch: 1,
        handle: ({ payload }) => runs.push(`${name}${payload.n}`),
      });
    const first = await start("a");
    await start("b");
    await Promise.all([1, 2, 3, 4].map((n) => rig.publish(n)));
    await rig.seen("handled", 4);
    await first.stop();
    await rig.publish(5);
    await rig.seen("handled", 5);
    assert.deepEqual(runs, ["a1", "a2", "a3", "a4", "b5"]);
  });

  it("a changed limit is a conflict that names the queue and both values", async (rig) => {
    await rig.start({ maxLength: 111, handle() {} });
    await assert.rejects(rig.start({ maxLength: 222, handle() {} }), ({ code, message }: any) => {
      assert.equal(code, "TOPOLOGY_CONFLICT");
      return [rig.queue, "111", "222"].every((part) => message.includes(part));
    });
  });
});
