import { createHash } from "node:crypto";
import type { RedisClient } from "./connection.ts";

type Script = (client: RedisClient, keys: string[], args: string[]) => Promise<unknown>;

/** Runs a script by its digest, and sends its text only to a server that does not have it. */
export function scriptOf(text: string): Script {
  const sha = createHash("sha1").update(text).digest("hex");
  return (client, keys, args) =>
    client.evalsha(sha, keys.length, ...keys, ...args).catch((error: Error) => {
      if (!error.message.startsWith("NOSCRIPT")) throw error;
      return client.eval(text, keys.length, ...keys, ...args);
    });
}

/** What a batch can hold. Each is one letter of the script's first argument. */
export const OPERATION = { claim: "c", renew: "n", complete: "d", release: "r" } as const;

/** What the script answers for an operation, unless it is a claim that finds a done marker. */
export const ANSWER = { held: "h", no: "-", full: "!" } as const;

/**
 * The guard's steps for many events, in order and atomically, which is why step 3 needs no second
 * look. Running it twice with the same tokens is harmless.
 *
 * Operation i has its processing and done keys at KEYS[2i-1] and KEYS[2i]. Its token, its time to
 * live and, for a completion, its marker follow one another in the JSON array ARGV[2], which costs
 * both sides less than an argument for each. One MGET and one DEL serve the whole batch. The answers
 * come joined by commas; a claim of a done event is answered with "d" and its marker.
 *
 * A full Redis refuses a SET and allows the rest, so that refusal is one operation's answer: the
 * renewals beside it must still keep their leases. Its text follows the last answer.
 */
export const BATCH_SCRIPT: string = `
local call, byte, operations = redis.call, string.byte, ARGV[1]
local CLAIM, RENEW, COMPLETE = byte('${OPERATION.claim}${OPERATION.renew}${OPERATION.complete}', 1, 3)
local details, stored = cjson.decode(ARGV[2]), call('MGET', unpack(KEYS))
local written, answers, at, refusal = {}, {}, 1, nil

local function set(key, value, ttl)
  local failure = redis.pcall('SET', key, value, 'PX', ttl)
  if not failure.err then
    written[key] = value
    return true
  end
  if not string.find(failure.err, 'OOM', 1, true) then error(failure) end
  refusal = failure.err
end

for i = 1, #operations do
  local operation, answer = byte(operations, i), '${ANSWER.no}'
  local processing, done = KEYS[2 * i - 1], KEYS[2 * i]
  local token, ttl = details[at], details[at + 1]
  at = at + 2
  local owner = written[processing]
  if owner == nil then owner = stored[2 * i - 1] end

  if operation == CLAIM then
    local marker = written[done] or stored[2 * i]
    if marker then
      answer = 'd' .. (string.match(marker, '^%d+$') or '')
    elseif not owner or owner == token then
      answer = set(processing, token, ttl) and '${ANSWER.held}' or '${ANSWER.full}'
    end
  elseif operation == RENEW then
    if owner == token then
      call('PEXPIRE', processing, ttl)
      answer = '${ANSWER.held}'
    end
  else
    if operation == COMPLETE then
      if not set(done, details[at], ttl) then answer = '${ANSWER.full}' end
      at = at + 1
    end
    if owner == token and answer ~= '${ANSWER.full}' then written[processing] = false end
  end
  answers[i] = answer
end

local released = {}
for key, value in pairs(written) do
  if not value then released[#released + 1] = key end
end
if #released > 0 then call('DEL', unpack(released)) end
answers[#operations + 1] = refusal
return table.concat(answers, ',')
`;
