import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { Redis } from "ioredis";
import { systemClock } from "../../src/application/system-clock.ts";
import { cacheStore, memoryStore } from "../../src/index.ts";
import { memoryCache } from "../../src/infrastructure/memory/memory-store.ts";
import { redisStore } from "../../src/infrastructure/redis/index.ts";
import { storeConformance } from "../../src/testing/store-conformance.ts";
import { needsRedis, redisUrl } from "../support/servers.ts";

function conforms(name, options, createStore) {
  // The cases mostly wait for expiry, so they run side by side.
  describe(name, { ...options, concurrency: true }, () => {
    for (const each of storeConformance(createStore)) test(each.name, () => each.run());
  });
}

/** A store on a client of its own, which is closed with it. */
function onClient(options, createStore) {
  return () => {
    const client = new Redis(redisUrl, options);
    const store = createStore(client);
    return { ...store, close: () => store.close().finally(() => client.disconnect()) };
  };
}

function redisCache(redis) {
  const ifValue = async (command, key, ...args) => {
    const script = `if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
      return redis.call('${command}', KEYS[1], unpack(ARGV, 2))`;
    return (await redis.eval(script, 1, key, ...args)) === 1;
  };
  return {
    get: (key) => redis.get(key),
    set: (key, value, ttlMs) => redis.set(key, value, "PX", ttlMs),
    add: async (key, value, ttlMs) => (await redis.set(key, value, "PX", ttlMs, "NX")) === "OK",
    extendIfValue: (key, value, ttlMs) => ifValue("PEXPIRE", key, value, ttlMs),
    deleteIfValue: (key, value) => ifValue("DEL", key, value),
  };
}

const overRedis = (client) => cacheStore(redisCache(client));

conforms("memoryStore", {}, memoryStore);
conforms("cacheStore over Redis", needsRedis, onClient({}, overRedis));
conforms("redisStore on a URL", needsRedis, () => redisStore(redisUrl));
conforms("redisStore on a client", needsRedis, onClient({}, redisStore));
conforms("redisStore with a key prefix", needsRedis, onClient({ keyPrefix: "app:" }, redisStore));

describe("the conformance suite fails a cache", { concurrency: true }, () => {
  const flaws: Record<string, [RegExp, (sound) => object]> = {
    "whose add is not atomic": [
      /many claims at once/,
      (sound) => ({
        add: async (key, ...rest) => !(await sound.get(key)) && sound.set(key, ...rest),
      }),
    ],
    "that deletes whatever the value": [
      /neither renew nor release/,
      (sound) => ({ deleteIfValue: async (key) => sound.deleteIfValue(key, await sound.get(key)) }),
    ],
    "that only pretends to extend": [
      /renewed lease outlives/,
      (sound) => ({ extendIfValue: async (key, value) => (await sound.get(key)) === value }),
    ],
    "that ignores the case of keys": [
      /look alike/,
      (sound) => ({
        get: (key) => sound.get(key.toLowerCase()),
        set: (key, ...rest) => sound.set(key.toLowerCase(), ...rest),
      }),
    ],
    "that takes empty text for no value": [
      /note is kept/,
      (sound) => ({ get: async (key) => (await sound.get(key)) || null }),
    ],
  };

  for (const [flaw, [rule, breakCache]] of Object.entries(flaws)) {
    test(flaw, async () => {
      const sound = memoryCache(systemClock);
      const cases = storeConformance(() => cacheStore({ ...sound, ...breakCache(sound) }));
      await assert.rejects(cases.find(({ name }) => rule.test(name))!.run(), assert.AssertionError);
    });
  }
});

test("cacheStore names each method that a cache lacks", () => {
  const partial = { get() {}, set() {}, deleteIfValue() {} };
  assert.throws(() => cacheStore(partial as any), /add is required.*extendIfValue is required/);
});
