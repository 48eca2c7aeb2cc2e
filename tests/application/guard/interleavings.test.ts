import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import fc from "fast-check";
import { cacheStore, IdempotencyGuard } from "../../../src/index.ts";
import { doneKey, processingKey } from "../../../src/infrastructure/cache/keys.ts";
import { memoryCache } from "../../../src/infrastructure/memory/memory-store.ts";
import { VirtualClock } from "../../../src/testing/virtual-clock.ts";

// Several guards race for two ids. Every cache call and every piece of work waits in one pool, and
// the generated moves choose which goes next, whether it fails, and when time passes.

const LEASE_MS = 1000;

const moves = fc.array(
  fc.record({
    pick: fc.nat(7),
    kind: fc.constantFrom(
      ...Array(12).fill("proceed"),
      ...["fail", "lose the answer", "tick", "stall past the lease"],
    ),
  }),
  { minLength: 60, maxLength: 60 },
);

async function race(script, damage = (cache) => cache) {
  const clock = new VirtualClock();
  const truth = memoryCache(clock);
  const pool: any[] = [];
  const violations: string[] = [];
  const doneSince = new Map();
  const succeeded = new Set();
  const wait = () => new Promise((resolve) => pool.push(resolve));

  /** One run's view of the cache, which watches what each of its calls really does. */
  function viewFor(id) {
    const [done, processing] = [doneKey(`s:${id}`), processingKey(`s:${id}`)];
    const run = { token: undefined, leaseTakenAfterDone: false };
    const call = (method) => async (key, value, ttl) => {
      const kind = await wait();
      if (kind === "fail") throw new Error("unreachable");
      const holder = await truth.get(processing);
      const answer = await truth[method](key, value, ttl);
      if (method === "add") run.token = value;
      if (method === "add" && answer) run.leaseTakenAfterDone = doneSince.has(id);
      if (holder && holder !== run.token && holder !== (await truth.get(processing))) {
        violations.push("removed another's lease");
      }
      if (key === done && method === "set") {
        if (!succeeded.has(id)) violations.push("marked a failed event done");
        doneSince.set(id, clock.now());
      }
      if (kind === "lose the answer") throw new Error("timed out");
      return answer;
    };
    const cache = Object.fromEntries(Object.keys(truth).map((method) => [method, call(method)]));
    return { run, cache: damage(cache, truth) };
  }

  async function contend(id) {
    for (let tries = 0; tries < 3; tries++) {
      const { run, cache } = viewFor(id);
      const guard = new IdempotencyGuard(cacheStore(cache), {
        scope: "s",
        leaseMs: LEASE_MS,
        clock,
      });
      const work = async () => {
        // A marker that lands later is from a run that outlived its lease, which promise 5 allows.
        if (run.leaseTakenAfterDone) violations.push("handled a done event again");
        if ((await wait()) === "fail") throw new Error("the work failed");
        succeeded.add(id);
      };
      await guard.run(id, work).catch(() => {});
    }
  }

  for (const id of ["a", "a", "a", "b"]) void contend(id);
  for (const { pick, kind } of script) {
    await nextTurn();
    if (kind === "tick") clock.step(clock.now() + LEASE_MS / 2);
    else if (kind === "stall past the lease") clock.skip(LEASE_MS);
    else pool.splice(pick % Math.max(pool.length, 1), 1)[0]?.(kind);
  }
  await nextTurn();
  return violations;
}

function check(damage?) {
  const property = fc.asyncProperty(moves, async (script) => {
    assert.deepEqual(await race(script, damage), []);
  });
  return fc.check(property, { seed: 20270102, numRuns: 400, endOnFailure: true });
}

test("no interleaving handles a done event again, or removes another's lease", async () => {
  assert.ifError((await check()).errorInstance);
});

test("the property fails without the second look at the done key", async () => {
  const withoutStep3 = (cache) => {
    let looks = 0;
    return {
      ...cache,
      get: (key) => (looks++ === 0 ? cache.get(key) : Promise.resolve(undefined)),
    };
  };
  assert.match(String((await check(withoutStep3)).errorInstance), /handled a done event again/);
});

test("the property fails without the token check on release", async () => {
  const withoutTokenCheck = (cache, truth) => ({
    ...cache,
    deleteIfValue: async (key) => cache.deleteIfValue(key, await truth.get(key)),
  });
  assert.match(String((await check(withoutTokenCheck)).errorInstance), /removed another's lease/);
});
