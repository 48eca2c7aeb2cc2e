// What users stored must open in every later release. The fixtures are never edited: a new format
// gets a folder and a migration of its own.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { connect } from "amqplib";
import { Redis } from "ioredis";
import * as v from "valibot";
import { defineEvent, IdempotencyGuard } from "../../src/index.ts";
import { rabbitmq } from "../../src/infrastructure/rabbitmq/index.ts";
import { json } from "../cli/harness.ts";
import { ownPostgresStore, uniqueSchema } from "../support/postgres.ts";
import { createRig, onServers } from "../support/rig.ts";
import { needsPostgres, needsServers, rabbitmqUrl, redisUrl } from "../support/servers.ts";

/** The fixture's text, under a queue name that no other run uses. */
function fixture(name, { queue }) {
  return readFileSync(new URL(`format-1/${name}`, import.meta.url), "utf8").replaceAll(
    "format-1",
    queue,
  );
}

async function loadBroker(rig) {
  const connection = await connect(rabbitmqUrl);
  const channel = await connection.createConfirmChannel();
  for (const [name, args] of Object.entries(JSON.parse(fixture("queues.json", rig)))) {
    await channel.assertQueue(name, { arguments: args });
  }
  for (const { queue, body, properties } of JSON.parse(fixture("messages.json", rig))) {
    channel.sendToQueue(queue, Buffer.from(body), properties);
  }
  await channel.waitForConfirms();
  await connection.close();
}

/** Runs a worker over the stored messages, and gives what each handler saw. */
async function openAll(rig, handledCount) {
  const runs = {};
  await rig.start({
    event: defineEvent({ routingKey: rig.queue, payload: v.object({ cents: v.number() }) }),
    retryDelaysMs: [1000],
    async handle({ id, createdAt, payload }, { attempt, routingKey, headers, step }) {
      assert.deepEqual(
        [createdAt.toISOString(), payload],
        ["2027-01-02T09:30:00.123Z", { cents: 500 }],
      );
      runs[id] = [attempt, routingKey, await step("charge", () => "new"), headers.tenant];
    },
  });
  await rig.seen("handled", handledCount);
  assert.equal((await rig.seen("duplicate"))[0].eventId, "done");
  const [{ eventId, reason }] = await rig.seen("parked");
  assert.deepEqual([eventId, reason], ["crashing", "crashed"]);
  return runs;
}

const expectedRuns = ({ queue }) => ({
  queued: [1, queue, "new", undefined],
  retrying: [2, "order.placed", "ch_1", undefined],
});

test("format 1 queues, messages and Redis keys open", needsServers, async () => {
  const rig = createRig(onServers());
  const redis = new Redis(redisUrl);
  try {
    await loadBroker(rig);
    await redis.mset(JSON.parse(fixture("redis.json", rig)));
    assert.deepEqual(await openAll(rig, 2), expectedRuns(rig));
    const guard = new IdempotencyGuard(rig.store, { scope: "a:b" });
    await assert.rejects(guard.run("held", assert.fail), { code: "BUSY" });

    const shown = JSON.stringify(await json(["parked", "show", rig.queue, "parked"]));
    assert.match(shown, /"reason":"exhausted"/);
    assert.match(shown, /TypeError.*fetch failed/);
    await json(["parked", "replay", rig.queue, "--id", "parked"]);
    const { eventId, attempt } = (await rig.seen("handled", 3))[2];
    assert.deepEqual([eventId, attempt], ["parked", 1]);
  } finally {
    redis.disconnect();
    await rig.close();
  }
});

test(
  "format 1 Postgres tables open",
  { skip: needsServers.skip || needsPostgres.skip },
  async () => {
    const store = ownPostgresStore({ schema: uniqueSchema() });
    const rig = createRig({ broker: rabbitmq(rabbitmqUrl), store });
    try {
      await loadBroker(rig);
      await store.pool.query(fixture("postgres.sql", rig).replaceAll("format_1", store.schema));
      const unsent = [1, rig.queue, "new", "a"];
      assert.deepEqual(await openAll(rig, 3), { ...expectedRuns(rig), unsent });
    } finally {
      await rig.close();
    }
  },
);
