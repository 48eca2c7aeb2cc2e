import type { Records } from "../../application/ports/records.ts";
import { noteKey, RECORD_NOTE } from "../cache/keys.ts";
import type { RedisConnection } from "./connection.ts";
import { scriptOf } from "./script.ts";

// TIME is in none of the usual categories of an access control list, so a user may lack it.
const read = scriptOf(`
local time = redis.pcall('TIME')
return { redis.call('GET', KEYS[1]), time[1], time[2] }`);

const swap = scriptOf(`
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return 1`);

const NO_CLOCK =
  "this Redis user may not run TIME, so rate limits and waits go by each worker's own clock; " +
  "add +time to its rights";

/** `warn` is told if the store's clock cannot be read. */
export function redisRecords(connection: RedisConnection, warn: (text: string) => void): Records {
  return {
    async read(key) {
      const reply = await connection.run((redis) => read(redis, [noteKey(key, RECORD_NOTE)], []));
      const [text, seconds, micros] = reply as [string | null, string?, string?];
      if (!seconds) warn(NO_CLOCK);
      const now = seconds ? Number(seconds) * 1000 + Math.floor(Number(micros) / 1000) : Date.now();
      return { text: text ?? undefined, now };
    },
    async swap(key, expected, text, ttlMs) {
      const args = [expected ?? "", text, String(ttlMs)];
      return (
        (await connection.run((redis) => swap(redis, [noteKey(key, RECORD_NOTE)], args))) === 1
      );
    },
  };
}
