import assert from "node:assert/strict";
import { test } from "node:test";
import { withRaw } from "../support/raw-amqp.ts";
import { needsServers, rabbitmqUrl } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { withProject, WORKERS } from "./programs.ts";

const COUNT = 10_000;

test(
  "workers on Node and Deno log each event once, though each is sent twice",
  needsServers,
  withProject(async ({ start, script }, context) => {
    const queues = (await script("setup-topology")).stdout.match(/(?<=^ready: ).*/gm);
    const workers = Object.values(WORKERS).map((command) => start(command, { LOG_LEVEL: "debug" }));
    await Promise.all(workers.map((worker) => worker.logged("consuming")));
    const lines = (...messages) =>
      workers.flatMap(({ logs }) => logs.filter(({ msg }) => messages.includes(msg)));

    // At the same time, so that an event and its duplicate can meet.
    const publish = () => script("publish", ["--id", "x-{n}", "--count", String(COUNT)]);
    const ids = Array.from({ length: COUNT }, (_, index) => `x-${index + 1}`).sort();
    for (const { code, stdout } of await Promise.all([publish(), publish()])) {
      assert.deepEqual([code, stdout.trim().split("\n").sort()], [0, ids]);
    }
    const allLogged = () => workers[0].logs.length + workers[1].logs.length >= 3 * COUNT;
    const settled = () => lines("handled", "duplicate");
    await until(
      "every copy is settled",
      () => allLogged() && settled().length >= 2 * COUNT,
      90_000,
    );

    // Once they have stopped, whatever they left unacknowledged is back in its queue.
    for (const { pid } of workers) process.kill(pid, "SIGTERM");
    for (const { ended, logs } of workers) {
      assert.equal((await ended).code, 0);
      assert(
        logs.some(({ msg }) => msg === "message checked"),
        "a worker did nothing",
      );
    }
    assert.deepEqual(
      lines("message checked")
        .map(({ event_id }) => event_id)
        .sort(),
      ids,
    );
    assert.equal(queues.length, 6);
    await withRaw(rabbitmqUrl, async (raw) => {
      for (const queue of queues) assert.equal(await raw.count(queue), 0, queue);
    });

    const times = settled().map(({ time }) => Date.parse(time));
    const seconds = (Math.max(...times) - Math.min(...times)) / 1000;
    context.diagnostic(
      `${Math.round((2 * COUNT) / seconds)} deliveries a second, over ${seconds} s`,
    );
  }),
);
