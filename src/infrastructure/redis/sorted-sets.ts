import type { SortedSets } from "../../application/ports/sorted-sets.ts";
import { setKeys } from "../cache/keys.ts";
import type { RedisConnection } from "./connection.ts";
import { scriptOf } from "./script.ts";

// A set is a Redis sorted set of names, and a hash from each name to its text.

const range = scriptOf(`
local found = redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[2])
local members = {}
for i = 1, #found, 2 do
  members[#members + 1] = { found[i], found[i + 1], redis.call('HGET', KEYS[2], found[i]) }
end
return members`);

const change = scriptOf(`
if (redis.call('HGET', KEYS[2], ARGV[1]) or '') ~= ARGV[2] then return 0 end
for _, member in ipairs(cjson.decode(ARGV[3])) do
  redis.call('ZADD', KEYS[1], member[2], member[1])
  redis.call('HSET', KEYS[2], member[1], member[3])
end
for _, name in ipairs(cjson.decode(ARGV[4])) do
  redis.call('ZREM', KEYS[1], name)
  redis.call('HDEL', KEYS[2], name)
end
return 1`);

export function redisSets(connection: RedisConnection): SortedSets {
  return {
    async range(key, from, limit) {
      const args = [String(from), String(limit)];
      const reply = await connection.run((redis) => range(redis, setKeys(key), args));
      const members = reply as [string, string, string][];
      return members.map(([name, score, text]) => ({ name, score: Number(score), text }));
    },
    async change(key, { expected, put, remove }) {
      const members = put.map(({ name, score, text }) => [name, String(score), text]);
      const args = [
        expected.name,
        expected.text ?? "",
        JSON.stringify(members),
        JSON.stringify(remove),
      ];
      return (await connection.run((redis) => change(redis, setKeys(key), args))) === 1;
    },
  };
}
