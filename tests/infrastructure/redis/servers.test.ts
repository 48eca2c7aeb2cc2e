// Redis as hosts run it: as a cluster behind one URL, full, or with no append-only file.

import assert from "node:assert/strict";
import { test } from "node:test";
import { redisCommand, startRedisCluster } from "../../../scripts/services/clusters.ts";
import { freePort, ServicesUnavailable, startRedis } from "../../../scripts/services/index.ts";
import { memoryBroker } from "../../../src/index.ts";
import { redisStore } from "../../../src/infrastructure/redis/index.ts";
import { publishMany, withRig } from "../../support/rig.ts";
import { until } from "../../support/until.ts";

/** Runs `body` with a rig whose store has the URL of the first server. */
function on(start, body) {
  return async (t) => {
    const servers = await start().then(
      (started) => [started].flat(),
      (error) =>
        error instanceof ServicesUnavailable
          ? t.skip(error.message)
          : Promise.reject(error as Error),
    );
    if (!servers) return;
    const adapters = () => ({ broker: memoryBroker(), store: redisStore(servers[0].url) });
    await withRig(adapters, (rig) => body(rig, servers[0]))().finally(() =>
      Promise.all(servers.map((each) => each.stop())),
    );
  };
}

test(
  "a Redis user that may not ask the time still has a rate limit, and is warned",
  on(
    () => startRedis({ config: ["user default on nopass ~* &* +@all -time"] }),
    async (rig) => {
      await rig.start({ handle() {}, rateLimit: { max: 2, perMs: 100 } });
      await publishMany(rig, 6);
      await rig.seen("handled", 6);
      assert.match((await rig.store.check()).join(), /add \+time/);
    },
  ),
);

async function startOneShard() {
  const node = await startRedis({
    config: ["cluster-enabled yes", `cluster-port ${await freePort()}`],
  });
  await redisCommand(node, "CLUSTER", "ADDSLOTSRANGE", 0, 16_383);
  await until("it serves", async () =>
    String(await redisCommand(node, "CLUSTER", "INFO")).includes("state:ok"),
  );
  return node;
}

const ticket = (key) => ({ key: `q:${key}`, token: key, leaseMs: 60_000 });

for (const [what, start] of Object.entries({
  "one shard": startOneShard,
  "three shards": startRedisCluster,
})) {
  test(
    `a cluster of ${what} works behind one URL, with no call failing`,
    on(start, async (rig) => {
      const claims = await Promise.all([..."abcdefgh"].map((key) => rig.store.claim(ticket(key))));
      assert.deepEqual(
        claims.map(({ state }) => state),
        Array(8).fill("claimed"),
      );
      const worker = await rig.start({ handle: (_, { step }) => step("only", () => 1) });
      await publishMany(rig, 300);
      await rig.seen("handled", 300);
      await publishMany(rig, 300);
      await rig.seen("duplicate", 300);
      assert.deepEqual(
        [rig.of("waiting"), rig.of("warning"), worker.health().ready],
        [[], [], true],
      );
    }),
  );
}

test(
  "a full Redis answers each operation of a batch by itself",
  on(startRedis, async ({ store }, server) => {
    await Promise.all(
      ["renewed", "released", "done", "unmarked"].map((key) => store.claim(ticket(key))),
    );
    await store.complete(ticket("done"), 60_000);
    await redisCommand(server, "CONFIG", "SET", "maxmemory", 1);
    const answers = await Promise.allSettled([
      store.claim(ticket("new")),
      store.complete(ticket("unmarked"), 60_000),
      store.claim(ticket("done")).then(({ state }) => state),
      store.renew(ticket("renewed")),
      store.release(ticket("released")),
    ]);
    const brief = (answer) =>
      answer.reason ? `${answer.reason.code} ${/OOM/.exec(answer.reason.message)}` : answer.value;
    assert.deepEqual(answers.map(brief), [
      "UNAVAILABLE OOM",
      "UNAVAILABLE OOM",
      "done",
      true,
      undefined,
    ]);
    assert.equal(await store.renew(ticket("unmarked")), true);
    assert.equal(await store.renew(ticket("released")), false);
  }),
);

test(
  "a Redis with no append-only file is warned of",
  on(
    () => startRedis({ config: ["appendonly no"] }),
    async (rig) => {
      await rig.start({ handle() {} });
      assert.match(
        rig
          .of("warning")
          .map(({ message }) => message)
          .join("\n"),
        /^Redis has no append-only file.*set appendonly yes$/,
      );
    },
  ),
);
