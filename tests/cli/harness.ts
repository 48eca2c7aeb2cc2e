import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { Buffer } from "node:buffer";
import { describe, test } from "node:test";
import { fileURLToPath } from "node:url";
import { AMQPClient } from "@cloudamqp/amqp-client";
import { parkedHeaders } from "../../src/application/worker/history.ts";
import { readArguments } from "../../src/cli/arguments.ts";
import { declareTopology } from "../../src/index.ts";
import { Progress } from "../../src/infrastructure/command.ts";
import { rabbitmq } from "../../src/infrastructure/rabbitmq/index.ts";
import { ownPostgresStore } from "../support/postgres.ts";
import { onServers, withRig } from "../support/rig.ts";
import { needsPostgres, needsServers, rabbitmqUrl, redisUrl } from "../support/servers.ts";
import { until } from "../support/until.ts";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));
export const MAIN = `${ROOT}src/cli/main.ts`;

/** The command runs on the runtime that runs the tests. */
export const RUNTIME =
  "Deno" in globalThis
    ? [process.execPath, "run", "--allow-net", "--allow-env", "--allow-read"]
    : [process.execPath, "--import=tsx"];

/** Starts a program with settings that name the test servers. It is killed if it hangs. */
export function start(command, variables = {}) {
  const { PATH, HOME, TEST_POSTGRES_URL } = process.env;
  const servers = { RABBITMQ_URL: rabbitmqUrl, REDIS_URL: redisUrl, TEST_POSTGRES_URL };
  // Through env, since Deno's spawn rewrites the arguments of a program that is Deno.
  const child = spawn("env", command, {
    cwd: ROOT,
    env: { PATH, HOME, NO_COLOR: "1", ...servers, ...variables },
    timeout: Number(process.env.TEST_TIMEOUT_MS ?? 120_000),
    killSignal: "SIGKILL",
  });
  const output = { stdout: "", stderr: "" };
  child.stdout.setEncoding("utf8").on("data", (text) => (output.stdout += text));
  child.stderr.setEncoding("utf8").on("data", (text) => (output.stderr += text));
  const ended = new Promise<any>((resolve) => {
    child.on("close", (code) => resolve({ code, ...output }));
  });
  return { child, output, ended };
}

export const startOncehop = (args, variables?) => start([...RUNTIME, MAIN, ...args], variables);
export const oncehop = (args, variables?) => startOncehop(args, variables).ended;

/** Runs the command with --json, checks its exit code, and gives what it printed. */
export async function json(args, variables?, code = 0) {
  const result = await oncehop([...args, "--json"], variables);
  assert.equal(result.code, code, result.stdout + result.stderr);
  return JSON.parse(result.stdout);
}

/** For running a command in this process, where many runs would take too long. */
export function contextOf(rig, args) {
  const consumer = rig.consumer({ handle() {} });
  const { signal } = new AbortController();
  return { ...rig, ...(readArguments(args) as any), consumer, signal, progress: new Progress() };
}

export const range = (length) => Array.from({ length }, (_, n) => n);
export const idsOf = (deliveries) => deliveries.map(({ messageId }) => messageId);

export const declare = (rig) => declareTopology(rig.broker, [rig.consumer({ handle() {} })]);

/** Parks the events `e-<n>` with the headers that a worker would give them, only sooner. */
export async function park({ broker, queue }, numbers, describe: any = () => ({})) {
  const history = { attempt: 2, exchange: "", routingKey: queue } as any;
  for (let from = 0; from < numbers.length; from += 2000) {
    const publishes = numbers.slice(from, from + 2000).map((n) => {
      const { reason = "exhausted", error = "down", padding = "" } = describe(n);
      const id = `e-${n}`;
      const parking = { reason, error, eventId: id, storeKey: `${queue}:${id}` };
      const body = Buffer.from(JSON.stringify({ event_id: id, payload: { n, padding } }));
      const message = { exchange: "", routingKey: `${queue}.parked`, messageId: id, body };
      return broker.publish({ ...message, headers: parkedHeaders(history, parking) });
    });
    await Promise.all(publishes);
  }
}

export const holds = ({ broker }, queue, count) =>
  until(`${queue} holds ${count}`, async () => (await broker.inspect(queue)).messages === count);

/** Uses the broker as another team would, with none of oncehop's code. */
export async function asAnotherClient(use, url = rabbitmqUrl) {
  const client = await new AMQPClient(url).connect();
  try {
    return await use(await client.channel());
  } finally {
    await client.close();
  }
}

/** Runs a suite on Redis and on Postgres. Each body gets a rig, and `json` with its --config. */
export function withConfig(name, suite) {
  const onPostgres = () => ({ broker: rabbitmq(rabbitmqUrl), store: ownPostgresStore() });
  const skip = needsServers.skip || needsPostgres.skip;
  for (const [store, adapters] of Object.entries({ Redis: onServers, Postgres: onPostgres })) {
    const runOn = (rig) => (args, code?) =>
      json(
        [...args, "--config", "tests/cli/config.ts"],
        { QUEUE: rig.queue, SCHEMA: rig.store.schema ?? "" },
        code,
      );
    const it = (title, body) =>
      void test(
        title,
        withRig(adapters, (rig) => body(rig, runOn(rig))),
      );
    describe(`${name}, with --config and ${store}`, { skip }, () => suite(it));
  }
}
