import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { connect } from "node:net";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ServicesUnavailable, startRedis } from "../../scripts/services/index.ts";

async function send(port, command) {
  const socket = connect(port, "127.0.0.1");
  socket.write(`${command}\r\n`);
  const [reply] = await once(socket, "data").finally(() => socket.destroy());
  return String(reply).trim();
}

const skip = await startRedis().then(
  (redis) => redis.stop().then(() => false),
  (error) =>
    error instanceof ServicesUnavailable ? error.message : Promise.reject(error as Error),
);

describe("a native server", { skip }, () => {
  for (const signal of ["SIGTERM", "SIGKILL"] as const) {
    test(`keeps its data and port across ${signal}, even when frozen`, async (t) => {
      const redis = await startRedis();
      t.after(() => redis.stop());
      await send(redis.port, "SET kept 1");
      await redis.signal("SIGSTOP");
      await redis.halt(signal);
      await assert.rejects(send(redis.port, "PING"), { code: "ECONNREFUSED" });
      await redis.start();
      assert.equal(await send(redis.port, "EXISTS kept"), ":1");
    });
  }

  test("that cannot start says why", async () => {
    await assert.rejects(startRedis({ config: ["no-such-setting 1"] }), /no-such-setting/);
  });

  const endings = {
    "just ends": "",
    throws: "throw new Error()",
    "gets SIGINT": "process.kill(process.pid, 'SIGINT')",
    "gets SIGKILL": "process.kill(process.pid, 'SIGKILL')",
  };
  for (const [how, ending] of Object.entries(endings)) {
    test(`is removed when its owner ${how}`, async () => {
      const program = `
        import { startRedis } from "${new URL("../../scripts/services/index.ts", import.meta.url)}";
        console.log(JSON.stringify(await startRedis()));
        ${ending}`;
      const owner = spawn("node", ["--import=tsx", "--input-type=module", "--eval", program], {
        stdio: ["ignore", "pipe", "ignore"],
      });
      const [line] = await once(owner.stdout, "data");
      const { dir, port } = JSON.parse(line);
      while (existsSync(dir)) await sleep(20);
      await assert.rejects(send(port, "PING"), { code: "ECONNREFUSED" });
    });
  }
});
