// The order in which publishes arrive, and the steps by which a queue that exists gets `orderBy`.

import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import * as v from "valibot";
import {
  createPublisher,
  declareTopology,
  defineEvent,
  defineHandler,
  memoryStore,
  PermanentError,
} from "../../../src/index.ts";
import { rabbitmq } from "../../../src/infrastructure/rabbitmq/index.ts";
import { Queues } from "../../faults/harness/queues.ts";
import { orderBy, publishEach, recording } from "../../support/order.ts";
import { startProxy } from "../../support/proxy.ts";
import { onServers, range, withRig } from "../../support/rig.ts";
import { needsServers, rabbitmqUrl } from "../../support/servers.ts";
import { until } from "../../support/until.ts";

const plain = v.object({ n: v.number() });
const slow = v.pipeAsync(
  plain,
  v.checkAsync(({ n }) => sleep(n % 3, true)),
);

/** Publishers on three exchanges that lead to the rig's queue. One has an async schema. */
async function publishersOf(rig) {
  const events = [plain, slow, plain].map((payload, i) =>
    defineEvent({ exchange: `${rig.queue}-${i}`, routingKey: `key-${i}`, payload }),
  );
  const handlers = events.map((event) => defineHandler({ event, handle() {} }));
  await declareTopology(rig.broker, [rig.consumer({ event: undefined, handlers })]);
  return events.map((event) => createPublisher(rig.broker, event));
}

async function firstCopies(rig) {
  const { messages } = await rig.broker.inspect(rig.queue);
  return [
    ...new Set((await rig.take(rig.queue, messages)).map(({ messageId }) => Number(messageId))),
  ];
}

describe("order on RabbitMQ", needsServers, () => {
  test("publishes arrive in order across exchanges, async schemas and lost connections", async () => {
    const proxy = await startProxy(rabbitmqUrl);
    const adapters = () => ({ broker: rabbitmq(proxy.url), store: memoryStore() });
    await withRig(adapters, async (rig) => {
      const publishers = await publishersOf(rig);
      const publishing = range(6000).map((n) => publishers[n % 3]!.publish({ n }, { id: `${n}` }));
      for (const n of [100, 3000]) await publishing[n]!.then(proxy.reset);
      await Promise.all(publishing);
      assert.deepEqual(await firstCopies(rig), range(6000));
    })().finally(() => proxy.close());
  });

  test(
    "publishes to a missing exchange are refused, and the others keep their order",
    withRig(onServers, async (rig) => {
      const [sound] = await publishersOf(rig);
      const Missing = defineEvent({
        exchange: `${rig.queue}-missing`,
        routingKey: "key",
        payload: plain,
      });
      const missing = createPublisher(rig.broker, Missing);
      for (const from of [0, 1000]) {
        await Promise.all(
          range(1000).flatMap((i) => [
            sound!.publish({ n: i }, { id: `${from + i}` }),
            assert.rejects(missing.publish({ n: i }), { code: "UNROUTABLE" }),
          ]),
        );
      }
      assert.deepEqual(await firstCopies(rig), range(2000));
      await declareTopology(rig.broker, [rig.consumer({ event: Missing, handle() {} })]);
      await missing.publish({ n: 0 });
    }),
  );

  test(
    "a queue gets orderBy by the steps of the migration page, and keeps its markers and parked messages",
    withRig(onServers, async (rig) => {
      const { handle, done } = recording((n) => n === 1 && new PermanentError("no"));
      const old = await rig.start({ handle });
      await publishEach(rig, [0, 1]);
      await Promise.all([rig.seen("handled"), rig.seen("parked")]);
      await old.stop();
      await assert.rejects(rig.start({ orderBy, handle }), { code: "TOPOLOGY_CONFLICT" });

      await new Queues([rabbitmqUrl], rig.queue, []).delete([rig.queue]);
      await rig.start({ orderBy, handle });
      await publishEach(rig, [0, 2]);
      await until("the new one is done", () => done().length === 2);
      assert.deepEqual([done(), (await rig.parked(1))[0].messageId], [[0, 2], "e1"]);
    }),
  );
});
