/** What a batch can hold. Each is one letter of the script's first argument. */
export const OPERATION = { claim: "c", renew: "n", complete: "d", release: "r" } as const;

/** What the script answers, one letter per operation. */
export const ANSWER = { held: "h", done: "d", no: "-" } as const;

/**
 * The guard's steps for many events, in order and atomically, which is why step 3 needs no second
 * look. Running it twice with the same tokens is harmless.
 *
 * Operation i has its processing and done keys at KEYS[2i-1] and KEYS[2i], and its token and time
 * to live at the same places in the JSON array ARGV[2], which costs both sides less than an argument
 * for each. One MGET and one DEL serve the whole batch.
 */
export const BATCH_SCRIPT: string = `
local call, byte, operations = redis.call, string.byte, ARGV[1]
local CLAIM, RENEW, COMPLETE = byte('${OPERATION.claim}${OPERATION.renew}${OPERATION.complete}', 1, 3)
local details, stored = cjson.decode(ARGV[2]), call('MGET', unpack(KEYS))
local written, answers = {}, {}

for i = 1, #operations do
  local operation, answer = byte(operations, i), '${ANSWER.no}'
  local processing, done = KEYS[2 * i - 1], KEYS[2 * i]
  local token, ttl = details[2 * i - 1], details[2 * i]
  local owner = written[processing]
  if owner == nil then owner = stored[2 * i - 1] end

  if operation == CLAIM then
    if stored[2 * i] or written[done] then
      answer = '${ANSWER.done}'
    elseif not owner or owner == token then
      call('SET', processing, token, 'PX', ttl)
      written[processing], answer = token, '${ANSWER.held}'
    end
  elseif operation == RENEW then
    if owner == token then
      call('PEXPIRE', processing, ttl)
      answer = '${ANSWER.held}'
    end
  else
    if operation == COMPLETE then
      call('SET', done, '1', 'PX', ttl)
      written[done] = true
    end
    if owner == token then written[processing] = false end
  end
  answers[i] = answer
end

local released = {}
for key, value in pairs(written) do
  if not value then released[#released + 1] = key end
end
if #released > 0 then call('DEL', unpack(released)) end
return table.concat(answers)
`;
