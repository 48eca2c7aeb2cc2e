import assert from "node:assert/strict";
import { test } from "node:test";
import { rabbitmq } from "../../../src/infrastructure/rabbitmq/index.ts";
import { redisStore } from "../../../src/infrastructure/redis/index.ts";
import { startProxy } from "../../support/proxy.ts";
import { createRig } from "../../support/rig.ts";
import { needsServers, rabbitmqUrl, redisUrl } from "../../support/servers.ts";
import { gate, until } from "../../support/until.ts";

test("a connection cut during a handler means one run and no stale ack", needsServers, async () => {
  const proxy = await startProxy(rabbitmqUrl);
  const rig = createRig({ broker: rabbitmq(proxy.url), store: redisStore(redisUrl) });
  const gates = { cut: gate(), next: gate() };
  const runs: string[] = [];
  try {
    const handle = ({ id }) => runs.push(id) && gates[id].opened;
    const worker = await rig.start({ prefetch: 2, handle }, { shutdownTimeoutMs: 0 });
    await rig.publish(1, { id: "cut" });
    await until("the handler runs", () => runs.length === 1);
    proxy.reset();
    await rig.seen("consuming", 2);
    await rig.publish(2, { id: "next" });
    await until("the next handler runs", () => runs.length === 2);

    gates.cut.open();
    await rig.seen("duplicate");
    await worker.stop();
    assert.deepEqual(runs, ["cut", "next"]);
    // Had the old delivery's tag been acked on the new channel, it would have closed, or lost this.
    assert.equal(rig.of("disconnected").length, 1);
    assert.equal((await rig.take(rig.queue, 1))[0].messageId, "next");
  } finally {
    await rig.close();
    await proxy.close();
  }
});
