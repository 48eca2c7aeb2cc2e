import assert from "node:assert/strict";
import { redisCommand } from "../../scripts/services/clusters.ts";
import { freePort, LOOPBACK } from "../../scripts/services/ports.ts";
import { scenario, sized } from "./harness/scenario.ts";

/** An attempt is spent only by a handler's own failure. */
function assertNoAttemptSpent({ crew, traffic }) {
  const undeserved = crew.runs.filter(
    ({ id, attempt }) => attempt > (traffic.chores[id].throws ?? 0) + 1,
  );
  assert.deepEqual(
    undeserved.map(({ id }) => id),
    [],
  );
}

/** Keeps Redis away for longer than a lease, with handlers running that heed their signal. */
async function outlastLeases(stage, takeAway, bringBack, error) {
  const { crew, traffic, until } = stage;
  traffic.flow();
  const held = await traffic.send(10, { held: true, heeds: true });
  const runs = () => crew.runs.filter(({ id }) => held.includes(id));
  await until("they are running", () => runs().length >= 10);
  await Promise.all([stage.noticed("waiting", error), takeAway()]);
  await until("their leases are lost", () => runs().every(({ outcome }) => outcome));
  crew.release();
  await bringBack();
  await stage.resumed("its return");
  await stage.balance();
  assertNoAttemptSpent(stage);
}

scenario("Redis is frozen for longer than a lease", { short: true }, (stage) => {
  const [redis] = stage.stores;
  return outlastLeases(
    stage,
    () => redis.signal("SIGSTOP"),
    () => redis.signal("SIGCONT"),
    /Redis/,
  );
});

scenario("Redis is down for longer than a lease", {}, (stage) => {
  const [redis] = stage.stores;
  return outlastLeases(
    stage,
    () => redis.halt("SIGKILL"),
    () => redis.start(),
    /ECONNREFUSED/,
  );
});

scenario("Redis is out of memory for longer than a lease", { short: true }, async (stage) => {
  const { crew, traffic, until } = stage;
  const limitMemory = (bytes) => redisCommand(stage.stores[0], "CONFIG", "SET", "maxmemory", bytes);
  const held = await traffic.send(10, { held: true });
  await until("they are running", () => crew.runs.length >= 10);
  traffic.flow();
  await Promise.all([stage.noticed("waiting", /OOM/), limitMemory(1)]);
  crew.release();
  // A full Redis refuses their markers, but still renews their leases.
  const isOld = ({ id, at, until }) => held.includes(id) && until - at > 7000;
  await until("a lease has been outlived", () => stage.journal().leases.some(isOld));
  await limitMemory(0);
  await stage.resumed("memory was freed");
  await stage.balance();
  assertNoAttemptSpent(stage);
});

scenario("Redis is restarted, and remembers its markers", { short: true }, async (stage) => {
  const {
    crew,
    traffic,
    stores: [redis],
  } = stage;
  traffic.flow();
  for (const signal of sized(["SIGKILL", "SIGTERM", "SIGKILL"], ["SIGKILL"])) {
    await crew.progress(300);
    await Promise.all([stage.noticed("waiting", /Redis/), redis.halt(signal)]);
    await redis.start();
    await stage.resumed(`the restart that followed ${signal}`);
  }
  await traffic.repeat(traffic.confirmed);
});

scenario("Redis forgets its scripts, and no worker is held up", {}, async (stage) => {
  const {
    crew,
    traffic,
    stores: [redis],
  } = stage;
  traffic.flow();
  for (let flush = 0; flush < 20; flush++) {
    await crew.progress(20);
    await redisCommand(redis, "SCRIPT", "FLUSH");
  }
  await stage.balance();
  assert.deepEqual(crew.said("waiting"), []);
});

scenario("Redis is read-only for a while", {}, async (stage) => {
  const { crew, traffic } = stage;
  const [redis] = stage.stores;
  traffic.flow();
  await crew.progress(200);
  const absentPrimary = [LOOPBACK, await freePort()];
  await Promise.all([
    stage.noticed("waiting", /READONLY/),
    redisCommand(redis, "REPLICAOF", ...absentPrimary),
  ]);
  await redisCommand(redis, "REPLICAOF", "NO", "ONE");
  await stage.resumed("it took writes again");
  await stage.balance();
  assertNoAttemptSpent(stage);
});
