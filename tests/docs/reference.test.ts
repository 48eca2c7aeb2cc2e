import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { describe, test } from "node:test";
import * as v from "valibot";
import { defineConsumer, defineEvent } from "../../src/index.ts";
import { publicNames, read, ROOT } from "../package/compiler.ts";
import { PAGES } from "./pages.ts";

/** The rows of the table under the heading that names a type: each one's name and second cell. */
function tableOf(type): Record<string, string> {
  const sections = read("docs/reference.md").split(/^#+ /m);
  const section = sections.find((text) => text.split("\n")[0].includes(`\`${type}\``));
  assert.ok(section, `docs/reference.md has no heading with \`${type}\``);
  const rows = [...section.matchAll(/^\| `([\w-]+)` +\|(.*?)\|/gm)];
  return Object.fromEntries(rows.map(([, name, cell]) => [name, cell.trim()]));
}

const assertLists = (type, names) =>
  assert.deepEqual(Object.keys(tableOf(type)).sort(), [...new Set(names)].sort());

describe("the reference", () => {
  const names = publicNames();
  const named = (wanted) => names.find(({ name }) => name === wanted)!;

  test("lists the error codes", () => assertLists("ErrorCode", named("ErrorCode").literals()));
  test("lists the reports", () => assertLists("Report", named("Report").literals("type")));

  const tabled = names.filter(
    ({ name, isOptions }) => isOptions || /^(Handler|Middleware|Batch)Context$|^Health$/.test(name),
  );
  for (const { name, members } of tabled) {
    const own = members.map((member) => member.name);
    test(`lists the members of ${name}`, () => assertLists(name, own));
  }

  test("gives the defaults that a consumer and an event really get", () => {
    const event = defineEvent({ routingKey: "q", payload: v.null() });
    const consumer = defineConsumer({ queue: "q", event, handle() {} });
    for (const [type, actual] of Object.entries({ QueueOptions: consumer, Limits: event.limits })) {
      const literals = Object.entries(tableOf(type)).filter(([, cell]) => /^`[^<]*`/.test(cell));
      assert.ok(literals.length > 0);
      for (const [name, cell] of literals) {
        assert.deepEqual(actual[name], JSON.parse(cell.split("`")[1]), name);
      }
    }
  });
});

describe("the docs' links", () => {
  const targetsOf = (page) =>
    [...read(page).matchAll(/\]\((?!\w+:)([^)#]+)/g)].map(([, to]) => join(dirname(page), to));

  test("lead to files that exist", () => {
    const broken = PAGES.flatMap(targetsOf).filter((path) => !existsSync(join(ROOT, path)));
    assert.deepEqual(broken, []);
  });

  test("lead from the README to every page", () => {
    const linked = ["README.md", ...targetsOf("README.md")];
    const orphans = PAGES.filter((page) => !linked.includes(page));
    assert.deepEqual(orphans, []);
  });
});
