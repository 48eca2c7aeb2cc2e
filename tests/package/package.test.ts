import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { publicNames, read } from "./compiler.ts";

test("package.json and deno.json describe the same package", () => {
  const [npm, deno] = ["package.json", "deno.json"].map((file) => JSON.parse(read(file)));
  const built = Object.entries<string>(deno.exports).map(([subpath, source]) => [
    subpath,
    source.replace(/^\.\/src\/(.*)\.ts$/, "./dist/$1.js"),
  ]);
  assert.deepEqual(npm.exports, Object.fromEntries(built));
  assert.deepEqual([npm.version, npm.license], [deno.version, deno.license]);
});

describe("doc comments", () => {
  const names = publicNames();

  test("every public name has one", () => {
    assert.ok(names.some(({ name }) => name === "TestWorker"));
    const bare = names.filter(({ doc }) => !doc).map(({ name }) => name);
    assert.deepEqual(bare, []);
  });

  test("every option has one, and an optional one gives its default", () => {
    const options = names
      .filter(({ isOptions }) => isOptions)
      .flatMap(({ name, members }) => members.map((each) => ({ ...each, owner: name })));
    assert.ok(options.some(({ name }) => name === "prefetch"));
    const lacking = options
      .filter(({ doc, optional }) => !doc || (optional && !/Default:|^Required/.test(doc)))
      .map(({ owner, name }) => `${owner}.${name}`);
    assert.deepEqual(lacking, []);
  });
});
