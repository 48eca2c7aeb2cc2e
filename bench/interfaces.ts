// Times the other ways in which people use oncehop, on small and large inputs. There is no rival
// here: the point is to see whether one of them is out of line with the rest.

import assert from "node:assert/strict";
import type { ChildProcess } from "node:child_process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { exited, Sandbox } from "../scripts/services/sandbox.ts";
import { parkingQueue } from "../src/application/consumer/topology.ts";
import type { Sink } from "../src/application/ports/broker.ts";
import { importantMessageEvent } from "../src/consumers/important-messages.ts";
import { createPublisher, defineConsumer, startWorker } from "../src/index.ts";
import { postgresStore } from "../src/infrastructure/postgres/index.ts";
import { redisStore } from "../src/infrastructure/redis/index.ts";
import { replaceSection } from "./page.ts";
import { Servers } from "./servers.ts";
import { markdownTable, rounded } from "./tables.ts";
import { median } from "./targets.ts";

interface Input {
  title: string;
  count: number;
  text: string;
}

const INPUTS: Input[] = [
  { title: "1 event", count: 1, text: "Disk is full" },
  { title: "5,000 short", count: 5000, text: "Disk is full" },
  { title: "50,000 short", count: 50_000, text: "Disk is full" },
  { title: "500 of 100 KB", count: 500, text: "Größe läuft über. ".repeat(4600) },
];
const ROUNDS = 3;

const { values } = parseArgs({ options: { write: { type: "boolean" } } });
const servers = await Servers.start();
const sandbox = new Sandbox("bench");
const queue = "important-messages";
const event = importantMessageEvent({ consumer: { queue }, limits: {} });

function launch(...args: string[]): ChildProcess {
  const { rabbitmq, redis } = servers.urls;
  const settings = { RABBITMQ_URL: rabbitmq, REDIS_URL: redis, HTTP_PORT: "0", PREFETCH: "256" };
  return sandbox.spawn(process.execPath, ["--import=tsx", ...args], {
    env: {
      ...process.env,
      ...settings,
      RABBITMQ_IMPORTANT_MESSAGES_QUEUE: queue,
      LOG_LEVEL: "info",
    },
    stdio: ["ignore", "pipe", "inherit"],
    timeout: 120_000,
  });
}

async function runToEnd(...args: string[]): Promise<void> {
  const child = launch(...args);
  child.stdout!.resume();
  assert.equal(await exited(child), 0);
}

async function fill(
  sink: Sink,
  { count, text }: Input,
  routingKey = queue,
  concurrency = 256,
): Promise<void> {
  const payload = { text, author: "bench", created_at: new Date().toISOString() };
  const events = Array.from({ length: count }, () => ({ payload, routingKey }));
  const results = await createPublisher(sink, event).publishAll(events, { concurrency });
  assert.ok(results.every(({ ok }) => ok));
}

async function secondsFor(work: () => Promise<unknown>): Promise<number> {
  const began = performance.now();
  await work();
  return (performance.now() - began) / 1000;
}

/** Each sets its scene, times its work, and checks the result. */
const INTERFACES: Record<string, (input: Input) => Promise<number>> = {
  async "`scripts/publish.ts`, start to exit"({ count, text }) {
    const flags = ["--count", String(count), "--text", text];
    const seconds = await secondsFor(() => runToEnd("scripts/publish.ts", ...flags));
    await servers.expectDepth(queue, count);
    return seconds;
  },

  async "`src/main.ts`, start to last log line"(input) {
    await fill(servers.broker, input);
    const child = launch("src/main.ts");
    const seconds = await secondsFor(async () => {
      let logged = 0;
      for await (const line of createInterface({ input: child.stdout! })) {
        if (line.includes('"important":') && ++logged === input.count) return;
      }
      assert.fail("the worker ended early");
    });
    child.stdout!.resume();
    child.kill();
    assert.equal(await exited(child), 0);
    await servers.expectDepth(queue, 0);
    return seconds;
  },

  async "`oncehop parked replay`, start to exit"(input) {
    await fill(servers.broker, input, parkingQueue(queue));
    const seconds = await secondsFor(() =>
      runToEnd("src/cli/main.ts", "parked", "replay", queue, "--all"),
    );
    await servers.expectDepth(queue, input.count);
    return seconds;
  },

  async "A worker whose one step returns the text"(input) {
    await fill(servers.broker, input);
    const store = redisStore(servers.urls.redis);
    let left = input.count;
    const consumer = defineConsumer({
      ...{ queue, event, prefetch: 256 },
      handle: ({ payload }, { step }) => step("only", () => (left--, payload.text)),
    });
    const seconds = await secondsFor(async () => {
      const worker = await startWorker({ broker: servers.broker, store, consumers: [consumer] });
      while (left > 0) await sleep(1);
      await worker.stop();
    });
    await store.close();
    await servers.expectDepth(queue, 0);
    return seconds;
  },

  async "The outbox relay, until the table is empty"(input) {
    const store = postgresStore(servers.pool);
    await store.ready();
    const client = await servers.pool.connect();
    await client.query("BEGIN");
    await fill(store.outbox(client), input, queue, 1);
    await client.query("COMMIT");
    client.release();
    const seconds = await secondsFor(async () => {
      store.startRelay(servers.broker);
      const last = "SELECT FROM oncehop.outbox ORDER BY position DESC LIMIT 1";
      while ((await servers.pool.query(last)).rowCount) await sleep(5);
    });
    await store.close();
    await servers.expectDepth(queue, input.count);
    return seconds;
  },
};

const rows: string[][] = [];
for (const [name, time] of Object.entries(INTERFACES)) {
  const row = [name];
  for (const input of INPUTS) {
    const rounds: number[] = [];
    while (rounds.length < ROUNDS) {
      await servers.reset(defineConsumer({ queue, event, handle() {} }));
      rounds.push(await time(input));
    }
    row.push(`${rounded(median(rounds))} s`);
  }
  console.error(row.join("  "));
  rows.push(row);
}

const table = markdownTable([`Median of ${ROUNDS}`, ...INPUTS.map(({ title }) => title)], rows);
console.log(`\n${table}`);
if (values.write) replaceSection("interfaces", table);
await Promise.all([sandbox.dispose(), servers.stop()]);
