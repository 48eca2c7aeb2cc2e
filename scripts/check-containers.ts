// Checks compose.yaml and the Dockerfile without a Docker engine. Needs micromamba.
import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { checkCompose } from "./check-containers/compose.ts";
import { replayDockerfile } from "./check-containers/dockerfile.ts";
import { startRabbitmq, startRedis } from "./services/index.ts";
import { freePort, LOOPBACK } from "./services/ports.ts";
import { run } from "./services/programs.ts";
import { exited, Sandbox } from "./services/sandbox.ts";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const RUN_TIMEOUT_MS = 60_000;

const sandbox = new Sandbox("containers");

const composeEnv = await checkCompose(ROOT, sandbox.dir);
console.log("ok  compose.yaml, with no settings, the example ones and contradicting ones");

const image = await replayDockerfile(ROOT, sandbox.dir);
assert.doesNotMatch(image.user ?? "root", /^(root|0)\b/, "the image runs as root");
const [program, ...args] = image.command ?? [];
assert.ok(program, "the Dockerfile has no CMD");
const [probe, ...probeArgs] = image.healthcheck ?? [];
assert.ok(probe, "the Dockerfile has no HEALTHCHECK");
assert.equal(image.env.HTTP_HOST, "0.0.0.0", "no probe could reach the container");
console.log("ok  the Dockerfile's steps");

const [rabbitmq, redis] = await Promise.all([startRabbitmq(), startRedis()]);
const container = {
  cwd: image.workdir,
  env: {
    ...image.env,
    ...composeEnv,
    RABBITMQ_HOST: LOOPBACK,
    RABBITMQ_PORT: String(rabbitmq.port),
    REDIS_HOST: LOOPBACK,
    REDIS_PORT: String(redis.port),
    // There is no container around this worker to keep its port off the network.
    HTTP_HOST: LOOPBACK,
    HTTP_PORT: String(await freePort()),
  },
  timeout: RUN_TIMEOUT_MS,
  killSignal: "SIGKILL" as const,
};

const worker = sandbox.spawn(program, args, { ...container, stdio: ["ignore", "pipe", "inherit"] });
assert.ok(worker.stdout);
const log = createInterface({ input: worker.stdout })[Symbol.asyncIterator]();

async function logged(what: string, matches: (entry: Record<string, unknown>) => boolean) {
  for (let line = await log.next(); !line.done; line = await log.next()) {
    console.log(`    ${line.value}`);
    if (matches(JSON.parse(line.value) as Record<string, unknown>)) return;
  }
  assert.fail(`the worker ended, or ran out of time, before it logged ${what}`);
}

await logged('"consuming"', (entry) => entry.msg === "consuming");
const id = (await run("node", ["scripts/publish.ts"], container)).stdout.trim();
await logged(`event ${id}`, (entry) => entry.event_id === id && "important" in entry);
console.log("ok  an event published from the image's files is handled");

await run(probe, probeArgs, container);
console.log("ok  the health check passes");

const status = await run("oncehop", ["status", "important-messages", "--json"], container);
assert.ok(JSON.parse(status.stdout), "oncehop status printed nothing");
console.log("ok  oncehop is on PATH, and reaches the worker's queue");

worker.kill("SIGTERM");
assert.equal(await exited(worker), 0, "the worker did not exit with 0 on SIGTERM");
console.log("ok  the worker exits with 0 on SIGTERM");
await assert.rejects(run(probe, probeArgs, container), { code: 1 });
console.log("ok  the health check then fails");

await Promise.all([rabbitmq.stop(), redis.stop(), sandbox.dispose()]);
