import assert from "node:assert/strict";
import { connect } from "amqplib";
import { ask } from "../support/postgres.ts";
import { rabbitmqUrl } from "../support/servers.ts";
import { scenario, sized } from "./harness/scenario.ts";

const consumer = { batch: { size: 500 }, leaseMs: 1000 };

/** Makes the queue that the batches' follow-ups go to, and keeps their ids by the event that caused them. */
async function withFollowUps({ queues }, body) {
  const connection = await connect(rabbitmqUrl);
  const channel = await connection.createChannel();
  const { queue } = await channel.assertQueue(`${queues.main}.next`, {
    exclusive: true,
    durable: false,
  });
  const ids = new Map();
  const keep = ({ properties: { messageId, headers } }) => {
    const cause = headers["x-oncehop-causation-id"];
    ids.set(cause, (ids.get(cause) ?? new Set()).add(messageId));
  };
  await channel.consume(queue, keep, { noAck: true });
  return body(ids).finally(() => connection.close());
}

for (const [store, storeKind] of [
  ["Redis", "url"],
  ["Postgres", "postgres"],
]) {
  scenario(
    `on ${store}, an event that kills the process inside a batch of 500 is parked alone`,
    {
      short: store === "Postgres",
      storeKind,
      workers: 1,
      consumer: { ...consumer, batch: { size: 500, waitMs: 500 } },
    },
    (stage) =>
      withFollowUps(stage, async () => {
        const { crew, traffic, queues, until } = stage;
        await crew.stop();
        await traffic.send(321, {});
        const [killer] = await traffic.send(1, { kills: true });
        await traffic.send(178, {});
        await until("something is parked", async () => {
          await crew.fill(1);
          return (await queues.waiting([queues.parking])) > 0;
        });
        const { done } = await stage.balance();
        assert.deepEqual([done, [...(await queues.parked())]], [499, [[killer, "crashed"]]]);
        assert.equal(crew.members[1].runs.length, 500);
        const deaths = crew.runs.filter(({ id }) => id === killer).length;
        stage.say(`${deaths} deaths`);
        assert.ok(deaths <= Math.ceil(Math.log2(500)));
      }),
  );
}

const KILLS = sized(50, 4);

scenario(
  `on Postgres, ${KILLS * 2000} events in batches leave one row and one follow-up id each through ${KILLS} kills`,
  { short: true, storeKind: "postgres", workers: 2, consumer: { batch: consumer.batch } },
  (stage) =>
    withFollowUps(stage, async (followUps) => {
      const { crew, traffic, random, until, stores } = stage;
      for (let kill = 0; kill < KILLS; kill++) {
        const killing = crew.progress(50 + random.below(1500)).then(() => crew.killOne(random));
        await Promise.all([traffic.send(2000), killing]);
      }
      await stage.settle();
      const rows = await ask("SELECT id FROM effects", [], stores[0].url);
      await until("every follow-up has come", () => followUps.size >= rows.length);
      const { done, parked } = await stage.balance();
      assert.deepEqual([done + parked, rows.length, followUps.size], [KILLS * 2000, done, done]);
      assert.ok(rows.every(({ id }) => followUps.get(id).size === 1));
    }),
);
