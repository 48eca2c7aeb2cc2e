import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { scenario } from "./harness/scenario.ts";

const MINUTES = Number(process.env.SOAK_MINUTES ?? 20);
const ROUNDS = 80;

/**
 * What a worker may gain from the second quarter of the soak to the last; the first warms it up.
 * Messages in hand only add to live memory, so its floor is watched. Resident memory swings both ways.
 */
const LIMITS = {
  live: { growthMib: 1, percentile: 0 },
  rss: { growthMib: 32, percentile: 0.5 },
};

// SOAK_FLAW="remembers every id" shows that it can fail.
const options = { workers: 2, proxied: true, flaw: process.env.SOAK_FLAW };

scenario(`memory stays flat for ${MINUTES} minutes`, options, async (stage) => {
  const { crew, traffic, brokerProxy, storeProxy, random } = stage;
  const workers = crew.living.map((member) => ({ member, samples: [] as any[] }));
  const startedAt = Date.now();
  traffic.flow(300);
  for (let round = 1; round <= ROUNDS; round++) {
    const proxy = random.pick([brokerProxy, storeProxy]);
    proxy[random.pick(["reset", "halfClose"])]();
    await stage.resumed();
    await sleep(Math.max(0, startedAt + (round / ROUNDS) * MINUTES * 60_000 - Date.now()));
    for (const { member, samples } of workers) samples.push((await member.census()).memory);
  }
  await stage.balance();

  const grown: string[] = [];
  for (const [index, { samples }] of workers.entries()) {
    for (const [kind, { growthMib, percentile }] of Object.entries(LIMITS)) {
      const quarters = [0, 1, 2, 3].map((quarter) => {
        const part = samples.slice((quarter * ROUNDS) / 4, ((quarter + 1) * ROUNDS) / 4);
        const sizes = part.map((sample) => sample[kind]).sort((a, b) => a - b);
        return sizes[Math.floor(sizes.length * percentile)] / 2 ** 20;
      });
      const line = `worker ${index}, ${kind} MiB by quarter: ${quarters.map((q) => q.toFixed(1)).join(", ")}`;
      stage.say(line);
      if (quarters[3]! - quarters[1]! > growthMib) grown.push(line);
    }
  }
  assert.deepEqual(grown, []);
});
