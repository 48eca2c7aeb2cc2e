import assert from "node:assert/strict";
import { test } from "node:test";
import { decideFate } from "../../src/application/worker/fate.ts";
import { OncehopError, PermanentError } from "../../src/index.ts";

test("a PermanentError from a second copy of the library parks at once too", async () => {
  const other = await import(
    new URL("../../src/application/errors.ts?again", import.meta.url).href
  );
  assert.notEqual(other.PermanentError, PermanentError);
  const outcome = { kind: "failed", error: new other.PermanentError("no") };
  assert.equal(decideFate(outcome, { attempt: 1 }, { retryDelaysMs: [1] }).reason, "permanent");
});

test("instanceof still tells the subclasses apart, and takes any value", () => {
  const values = [new PermanentError(""), new OncehopError("BUSY", ""), new Error(), null, "text"];
  assert.deepEqual(
    values.map((value) => value instanceof OncehopError),
    [true, true, false, false, false],
  );
  assert.deepEqual(
    values.map((value) => value instanceof PermanentError),
    [true, false, false, false, false],
  );
});
