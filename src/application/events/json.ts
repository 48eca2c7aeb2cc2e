const utf8 = new TextDecoder("utf-8", { fatal: true });

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

/**
 * Reads a JSON body. An integer that a number cannot hold becomes a bigint, never a rounded number.
 * Errors name a place in the body but never quote it, since they reach logs.
 */
export function parseJson(body: Uint8Array, maxDepth: number): unknown {
  if (body.length === 0) throw new Error("the body is empty");
  let text: string;
  let value: unknown;
  try {
    text = utf8.decode(body);
  } catch {
    throw new Error("the body is not UTF-8; if it is compressed, set its content_encoding");
  }
  try {
    value = JSON.parse(text);
  } catch (error) {
    const place = / at position \d+/.exec((error as Error).message)?.[0] ?? "";
    throw new Error(`the body is not valid JSON${place}`);
  }
  return holdsHugeNumber(value, 0, maxDepth) ? parseExactly(text) : value;
}

/** Walks all of `value`, so it is also where the depth is held to its limit. */
function holdsHugeNumber(value: unknown, depth: number, maxDepth: number): boolean {
  if (typeof value === "number") return Math.abs(value) > Number.MAX_SAFE_INTEGER;
  if (typeof value !== "object" || value === null) return false;
  if (depth === maxDepth) throw new Error(`the body nests deeper than maxJsonDepth (${maxDepth})`);
  let found = false;
  if (Array.isArray(value)) {
    for (const item of value) found = holdsHugeNumber(item, depth + 1, maxDepth) || found;
  } else {
    const fields = value as Record<string, unknown>;
    for (const key in fields) found = holdsHugeNumber(fields[key], depth + 1, maxDepth) || found;
  }
  return found;
}

/** The rare, slow path. Node 20 shows a reviver no source text, so such integers go as strings. */
function parseExactly(text: string): unknown {
  const mark = crypto.randomUUID();
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    isHugeInteger(token) ? `"${mark}${token}"` : token,
  );
  return JSON.parse(marked, (key, value: unknown) => {
    if (value === Infinity || value === -Infinity) {
      throw new Error(`the number in ${JSON.stringify(key.slice(0, 100))} is out of range`);
    }
    const isMarked = typeof value === "string" && value.startsWith(mark);
    return isMarked ? BigInt(value.slice(mark.length)) : value;
  });
}

function isHugeInteger(token: string): boolean {
  if (!/^-?\d{16,}$/.test(token)) return false;
  return Number.isFinite(Number(token)) && !Number.isSafeInteger(Number(token));
}
