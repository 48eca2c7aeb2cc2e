// Rates, waits, the breaker and pauses among worker processes. The times that these scenarios print
// are measurements, and only the counts are asserted.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { pauseQueue, resumeQueue } from "../../src/application/flow/queue-record.ts";
import { busiest, shareOf } from "../support/flow.ts";
import { scenario, sized } from "./harness/scenario.ts";

const startsOf = (runs) => runs.map(({ began }) => began);
const percent = (share) => `${(share * 100).toFixed(1)}%`;

for (const [store, storeKind] of [
  ["Redis", "url"],
  ["Postgres", "postgres"],
]) {
  const rateLimit = { max: 20, perMs: 1000 };

  scenario(
    `on ${store}, three workers keep to 20 a second, through duplicates, a kill and a store outage`,
    { short: store === "Redis", storeKind, proxied: true, consumer: { rateLimit } },
    async (stage) => {
      const { crew, traffic, random } = stage;
      const count = sized(400, 100);
      for (let sent = 0; sent < count; sent += 10)
        await traffic.repeat(await traffic.send(10, { ms: 5 }));
      await crew.progress(count / 4);
      await crew.killOne(random);
      await stage.until("most have run", () => crew.runs.length > count * 0.75);
      stage.say(`reached ${percent(shareOf(rateLimit, startsOf(crew.runs)))} of the limit`);
      stage.storeProxy.refuse();
      stage.storeProxy.reset();
      await stage.noticed("waiting");
      await stage.storeProxy.restore();
      await stage.balance();
      stage.say(`at most ${busiest(startsOf(crew.runs), 1000)} starts in any second`);
      assert.ok(busiest(startsOf(crew.runs), 975) <= 20);
    },
  );

  scenario(
    `on ${store}, one tenant's 10,000 events do not hold up another's`,
    { storeKind, isUnfinished: true, consumer: { rateLimit: { ...rateLimit, key: true } } },
    async (stage) => {
      const { crew, traffic, until } = stage;
      await traffic.send(10_000, { key: "loud" });
      const waitsMs: number[] = [];
      const loud = () => crew.runs.filter(({ id }) => Number(id) < 10_000);
      while (loud().length < 600) {
        const sentAt = Date.now();
        const [id] = await traffic.send(1, { key: `calm ${waitsMs.length}` });
        const { began } = await until("it runs", () => crew.runs.find((run) => run.id === id));
        waitsMs.push(began - sentAt);
        await crew.progress(10);
      }
      await crew.stop();
      const hops = crew.said("postponed").length;
      stage.say(
        `the other waited ${waitsMs[0]} ms behind the burst, and later up to ${Math.max(...waitsMs.slice(1))} ms`,
      );
      stage.say(
        `${hops} hops; reached ${percent(shareOf(rateLimit, startsOf(loud())))} of the limit`,
      );
      assert.ok(waitsMs.length > 20, "the calm tenants waited for the loud one's events");
      assert.ok(busiest(startsOf(loud()), 975) <= 20);
      assert.ok(hops < 10_000 * 6);
    },
  );

  scenario(
    `on ${store}, the breaker parks none of 2,000 events in an outage past the retry schedule`,
    { storeKind, workers: 2, consumer: { breaker: true, retryDelaysMs: [1000, 2000, 3000] } },
    async (stage) => {
      const { crew, traffic, until } = stage;
      await traffic.send(2000, { down: true });
      await until("20 s of probes", () => crew.runs.at(-1)?.began - crew.runs[0]?.began > 20_000);
      const [calls, endedAt] = [crew.runs.length, Date.now()];
      crew.release();
      assert.equal((await stage.balance()).done, 2000);
      const ms = Math.max(...startsOf(crew.runs)) - endedAt;
      stage.say(`${calls} calls in the outage, and all was done ${ms} ms after its end`);
      // Each worker: the failures that open it, those under way by then, the quick probes, and one a second.
      const seconds = (endedAt - crew.runs[0].began) / 1000;
      assert.ok(calls <= 2 * (10 + 10 + 5 + seconds));
    },
  );

  scenario(
    `on ${store}, a RetryLater for the queue and a pause each stop every worker`,
    { short: store === "Postgres", storeKind },
    async (stage) => {
      const { crew, traffic, until, random } = stage;
      /** Waits until every worker has said so, and says how long after `since` the last run began. */
      async function allIn(state, since) {
        const isIn = (member) => member.said("flow").at(-1)?.state === state;
        await until(`all are in ${state}`, () => crew.living.every(isIn));
        assert.ok(crew.living.every((member) => member.said("flow").at(-1).ready));
        stage.say(
          `${state}: the last start came after ${Math.max(...startsOf(crew.runs)) - since()} ms`,
        );
        return crew.runs.length;
      }
      traffic.flow();
      await crew.progress(100);
      const [asker] = await traffic.send(1, { waitMs: 8000 });
      const askedAt = () => Math.min(...startsOf(crew.runs.filter(({ id }) => id === asker)));
      const before = await allIn("retry-later", askedAt);
      await crew.killOne(random);
      crew.release();
      await stage.resumed("the start of the wait");
      const firstAfter = startsOf(crew.runs).sort((a, b) => a - b)[before];
      assert.ok(firstAfter >= askedAt() + 8000 - 25);

      await stage.operate(pauseQueue);
      const pausedAt = Date.now();
      const paused = await allIn("paused", () => pausedAt);
      await crew.stop();
      await crew.fill(3);
      await traffic.send(100);
      assert.equal(crew.runs.length, paused);
      await stage.operate(resumeQueue);
    },
  );
}

scenario(
  "three workers reach a limit of 10,000 a second on Redis, and keep to it",
  { consumer: { rateLimit: { max: 10_000, perMs: 1000 } } },
  async (stage) => {
    const { crew, traffic, queues, until } = stage;
    await stage.operate(pauseQueue);
    await until("all are paused", () => crew.said("flow").length === 3);
    await traffic.send(150_000, {});
    await stage.operate(resumeQueue);
    // The test's own reading of the records would take the workers' processor time.
    await until(
      "the queue is empty",
      async () => (await sleep(1000), (await queues.waiting()) === 0),
    );
    await stage.balance();
    // The first seconds are the compiler's.
    const starts = startsOf(crew.runs).sort((a, b) => a - b);
    stage.say(
      `reached ${percent(shareOf({ max: 10_000, perMs: 1000 }, starts.slice(30_000)))} of the limit`,
    );
    stage.say(`at most ${busiest(starts, 1000)} starts in any second`);
    assert.ok(busiest(starts, 975) <= 10_000);
  },
);
