// The ledger checks each key's order in all of these. The times that they print are measurements.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { scenario, sized } from "./harness/scenario.ts";

const ROUNDS = sized(50, 2);
const consumer = { orderBy: true, retryDelaysMs: [100, 1000, 1000] };

for (const [store, storeKind] of [
  ["Redis", "url"],
  ["Postgres", "postgres"],
]) {
  scenario(
    `on ${store}, ${ROUNDS * 2000} events keep their order through ${ROUNDS} kills, ${ROUNDS} restarts, cuts and an outage`,
    { short: true, storeKind, proxied: true, workers: 2, consumer },
    async (stage) => {
      const { crew, traffic, random, storeProxy } = stage;
      async function amidTraffic(fault) {
        await Promise.all([crew.progress(50 + random.below(700)).then(fault), traffic.send(1000)]);
        await crew.fill(2);
      }
      for (let round = 0; round < ROUNDS; round++) {
        await amidTraffic(() => crew.active.kill());
        await amidTraffic(() => (round % 5 === 0 && stage.cutConnections(), crew.active.stop()));
        if (round !== ROUNDS / 2) continue;
        storeProxy.refuse();
        storeProxy.reset();
        await stage.noticed("waiting");
        await storeProxy.restore();
      }
      const { events, done } = await stage.balance();
      assert.deepEqual([events, done], [ROUNDS * 2000, ROUNDS * 2000]);
    },
  );

  scenario(
    `on ${store}, a frozen active worker that wakes only finishes what it had begun`,
    { short: store === "Redis", storeKind, workers: 1, heartbeat: 1, consumer },
    async (stage) => {
      const { crew, traffic, until } = stage;
      const [sleeper] = crew.living;
      for (let n = 0; n < 300; n++) await traffic.send(1, { key: `key ${n % 30}`, held: n < 30 });
      await until("every slot is taken", () => crew.runs.length === 10);
      sleeper.signal("SIGSTOP");
      await crew.fill(2);
      await until("the other has taken over", () => crew.runs.length === 20);
      sleeper.signal("SIGCONT");
      crew.release();
      await stage.balance();
      assert.equal(sleeper.runs.length, 10);
    },
  );
}

const HOLD_MS = Number(process.env.HOLD_MS ?? 600_000);

for (const [store, storeKind, how] of [
  ["Redis", "url", "over the hold"],
  ["Postgres", "postgres", "at once"],
]) {
  scenario(
    `on ${store}, a held key with 10,000 events that come ${how} delays no other key, and catches up`,
    { storeKind, workers: 1, consumer: { orderBy: true, retryDelaysMs: [HOLD_MS] } },
    async (stage) => {
      const { crew, traffic, until } = stage;
      const [first] = await traffic.send(1, { key: "held", throws: 1 });
      const startedAt = Date.now();
      const held: string[] = [];
      const sentAt = new Map();
      // New events keep coming, for the held key too, until the last of the 10,000 has run.
      for (let isBehind = true; isBehind; await sleep(200)) {
        const ms = Date.now() - startedAt;
        const due = Math.max(how === "at once" ? 10_000 : 0, (10_000 * ms) / HOLD_MS);
        held.push(...(await traffic.send(due - held.length, { key: "held" })));
        sentAt.set(String(traffic.chores.length), Date.now());
        await traffic.send(1, { key: `other ${sentAt.size}` });
        isBehind = ms < HOLD_MS || !crew.runs.some(({ id }) => id === held[9999]);
        assert.ok(ms < HOLD_MS + 600_000, "it does not catch up");
      }
      await until("the rest have run", () => crew.runs.some(({ id }) => id === held.at(-1)));
      await stage.balance();

      const began = new Map(crew.runs.map(({ id, began }) => [id, began]));
      const waits = [...sentAt].map(([id, at]) => began.get(id) - at).sort((a, b) => a - b);
      const hops = new Map();
      for (const { id } of crew.said("postponed")) hops.set(id, (hops.get(id) ?? 0) + 1);
      const most = Math.max(...hops.values());
      const [median, p99, longest] = [0.5, 0.99, 0.99999].map(
        (q) => waits[Math.floor(q * waits.length)],
      );
      stage.say(
        `other keys waited ${median} ms at the median, ${p99} at the 99th percentile, ${longest} at most`,
      );
      stage.say(
        `at most ${most} hops; caught up in ${began.get(held.at(-1)) - began.get(first)} ms`,
      );
      assert.ok(most <= 100);
    },
  );
}
