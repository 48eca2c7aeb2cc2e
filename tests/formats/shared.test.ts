// What workers share through the store: pauses, rate limits and held keys, as format 2 stores them.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Redis } from "ioredis";
import { readStates } from "../../src/application/flow/queue-record.ts";
import { memoryBroker } from "../../src/index.ts";
import { redisStore } from "../../src/infrastructure/redis/index.ts";
import { KEY, orderBy, publishEach } from "../support/order.ts";
import { ownPostgresStore } from "../support/postgres.ts";
import { withRig } from "../support/rig.ts";
import { needsPostgres, needsRedis, redisUrl } from "../support/servers.ts";

const stores = {
  Redis: {
    needs: needsRedis,
    open: () => redisStore(redisUrl, { namespace: "shop" }),
    async load(_, { records, set, members }) {
      const redis = new Redis(redisUrl);
      for (const [key, text] of Object.entries<string>(records))
        await redis.set(`idempotency:note:record:{${key}}`, text);
      for (const [name, score, text] of members) {
        await redis.zadd(`idempotency:scores:{${set}}`, score, name);
        await redis.hset(`idempotency:members:{${set}}`, name, text);
      }
      redis.disconnect();
    },
  },
  Postgres: {
    needs: needsPostgres,
    open: () => ownPostgresStore({ namespace: "shop" } as any),
    async load({ ready, pool, schema }, { records, set, members }) {
      await ready();
      for (const entry of Object.entries<string>(records))
        await pool.query(
          `INSERT INTO ${schema}.notes VALUES ($1, 'record', $2, 'infinity')`,
          entry.map((text) => Buffer.from(text)),
        );
      for (const [name, score, text] of members)
        await pool.query(`INSERT INTO ${schema}.members VALUES ($1, $2, $3, $4)`, [
          Buffer.from(set),
          name,
          score,
          Buffer.from(text),
        ]);
    },
  },
};

for (const [name, server] of Object.entries(stores)) {
  test(
    `a pause, a limit's starts and a blocked key of format 2 hold on ${name}`,
    server.needs,
    withRig(
      () => ({ broker: memoryBroker(), store: server.open() }),
      async (rig) => {
        const text = readFileSync(new URL("format-2/shared.json", import.meta.url), "utf8");
        await server.load(rig.store, JSON.parse(text.replaceAll("format-2", rig.queue)));
        assert.deepEqual(Object.keys(await readStates(rig.store, `${rig.queue}-paused`)), [
          "paused",
        ]);

        await rig.start({ orderBy, rateLimit: { max: 3, perMs: 3_600_000 }, handle() {} });
        await publishEach(rig, [1, KEY, KEY + 1]);
        const [[{ eventId, reason }]] = await Promise.all([rig.seen("parked"), rig.seen("flow")]);
        assert.deepEqual([eventId, reason, rig.of("started").length], ["e1", "blocked", 1]);
      },
    ),
  );
}
