import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { withRaw } from "../support/raw-amqp.ts";
import { needsServers, rabbitmqUrl } from "../support/servers.ts";
import { withProject } from "./programs.ts";

describe("the scripts", needsServers, () => {
  test(
    "declare twice without harm, and publish what the flags say",
    withProject(async ({ queue, script }) => {
      const early = await script("publish", ["--id", "e-0"]);
      assert.deepEqual([early.code, early.stdout], [1, ""]);
      assert.match(early.stderr, /^error: published 0 of 1, but not e-0: there is no queue .*\n$/);

      const declared = await script("setup-topology");
      assert.match(declared.stdout, new RegExp(`^ready: ${queue}$`, "m"));
      const flags = ["--count", "2", "--id", "e-{n}", "--text", "é", "--author", "me"];
      assert.deepEqual(await script("publish", flags), {
        code: 0,
        stdout: "e-1\ne-2\n",
        stderr: "",
      });
      assert.deepEqual(await script("setup-topology"), { ...declared, code: 0 });

      await withRaw(rabbitmqUrl, async (raw) => {
        for (const id of ["e-1", "e-2"]) {
          const { event_id, payload } = JSON.parse((await raw.take(queue)).body);
          assert.deepEqual([event_id, payload.text, payload.author], [id, "é", "me"]);
        }
      });
    }),
  );

  test(
    "give help without settings, and one line for a wrong flag",
    withProject(async ({ script }) => {
      const help = await script("publish", ["--help"], { PREFETCH: "bad" });
      assert.equal(help.code, 0);
      assert.match(help.stdout, /--count[^]*--id[^]*--text[^]*--author/);
      for (const flags of [
        ["--count", "1,000"],
        ["--cuont", "2"],
        ["--id", ""],
      ]) {
        const { code, stdout, stderr } = await script("publish", flags);
        assert.deepEqual([code, stdout], [1, ""]);
        assert.match(stderr, new RegExp(`^error: .*${flags[0]!.slice(2)}.*\n$`));
      }
    }),
  );
});
