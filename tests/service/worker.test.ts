import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { startProxy } from "../support/proxy.ts";
import { needsServers, rabbitmqUrl, redisUrl } from "../support/servers.ts";
import { withProject, WORKERS } from "./programs.ts";

for (const [runtime, command] of Object.entries(WORKERS)) {
  describe(`the worker's process on ${runtime}`, needsServers, () => {
    test(
      "waits for its servers, says for which, handles an event and ends on SIGTERM",
      withProject(async ({ queue, start, script }) => {
        const [broker, store] = [await startProxy(rabbitmqUrl), await startProxy(redisUrl)];
        try {
          for (const proxy of [broker, store]) proxy.refuse();
          const worker = start(command, { RABBITMQ_URL: broker.url, REDIS_URL: store.url });
          for (const [name, proxy] of Object.entries({ broker, store })) {
            const { error } = await worker.logged(`waiting for the ${name}`);
            assert.match(error, new RegExp(`${new URL(proxy.url).host}.*ECONNREFUSED`));
          }
          await Promise.all([broker.restore(), store.restore()]);
          await worker.logged("consuming");

          await script("publish", ["--id", "e-1", "--text", "urgent and private"]);
          const { time, ...line } = await worker.logged("message checked");
          const expected = { level: "info", queue, event_id: "e-1", important: true };
          assert.deepEqual(line, { ...expected, msg: "message checked" });

          process.kill(worker.pid, "SIGTERM");
          const { code, stdout } = await worker.ended;
          assert.deepEqual(
            [code, worker.logs.at(-1).msg, worker.logs.at(-1).drained],
            [0, "stopped", true],
          );
          assert.doesNotMatch(stdout, /private/);
        } finally {
          await Promise.all([broker.close(), store.close()]);
        }
      }),
    );

    test(
      "ends in order on Ctrl-C, even while it still waits for a server",
      withProject(async ({ start }) => {
        const store = await startProxy(redisUrl);
        await store.close();
        const worker = start(command, { REDIS_URL: store.url });
        await worker.logged("waiting for the store");
        process.kill(-worker.pid, "SIGINT"); // A terminal signals the whole group.
        assert.deepEqual([(await worker.ended).code, worker.logs.at(-1).msg], [0, "stopped"]);
      }),
    );

    test(
      "exits with 1 and one line that lists the bad settings",
      withProject(async ({ start }) => {
        const worker = start(command, { PREFETCH: "many", lease_ms: "500" });
        assert.deepEqual([(await worker.ended).code, worker.logs.length], [1, 1]);
        assert.match(worker.logs[0].error, /PREFETCH: must be .*; lease_ms: .*LEASE_MS/);
      }),
    );

    test(
      "exits with 1 on a wrong password, which it does not print",
      withProject(async ({ start }) => {
        const url = Object.assign(new URL(rabbitmqUrl), { password: "hunter2" });
        const worker = start(command, { RABBITMQ_URL: url.href });
        const { code, stdout, stderr } = await worker.ended;
        assert.deepEqual([code, worker.logs.at(-1).code], [1, "ACCESS_REFUSED"]);
        assert.doesNotMatch(stdout + stderr, /hunter2/);
      }),
    );
  });
}
