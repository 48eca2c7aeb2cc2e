import assert from "node:assert/strict";
import { test } from "node:test";
import { createLogger } from "../../../src/index.ts";

function capture({ isTTY = false, ...options }: any = {}) {
  const lines: string[] = [];
  const stream = { isTTY, write: (line) => lines.push(line) };
  return { lines, logger: createLogger({ ...options, stream }) };
}

test("the logger writes JSON lines from its level up", () => {
  const { lines, logger } = capture({ level: "warn" });
  for (const level of ["debug", "info", "warn", "error"]) logger[level]({ n: 1 }, "said");
  const entries = lines.map((line) => JSON.parse(line));
  assert.deepEqual(
    entries.map(({ time, ...rest }) => rest),
    ["warn", "error"].map((level) => ({ level, n: 1, msg: "said" })),
  );
  assert.equal(new Date(entries[0].time).toISOString(), entries[0].time);
  assert.throws(() => capture({ level: "verbose" }), /level: must be debug or/);
});

test("a producer's text can neither forge a line nor command the terminal", () => {
  const id = "a\nb\x1b[2J\x9b\u202e\u2028";
  for (const isTTY of [false, true]) {
    const { lines, logger } = capture({ isTTY });
    logger.info({ id, plain: "q-1", none: undefined }, id);
    assert.match(lines[0]!, /^[ -~]+\n$/);
    if (isTTY) assert.match(lines[0]!, /^\d\d:\d\d:\d\d INFO .* plain=q-1\n$/);
    else assert.equal(JSON.parse(lines[0]!).id, id);
  }
});

test("a value that JSON cannot hold is logged all the same", () => {
  const cycle: any = { name: "loop" };
  cycle.self = cycle;
  for (const isTTY of [false, true]) {
    const { lines, logger } = capture({ isTTY });
    logger.info({ big: 2n ** 60n, headers: { n: 7n }, cycle, error: new Error("why") }, "said");
    assert.match(lines[0]!, /1152921504606846976.*n: 7n.*loop.*why/);
  }
});
