import assert from "node:assert/strict";
import { copyFile, mkdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { parseEnv } from "node:util";
import { install, run } from "../services/programs.ts";

interface ComposeService {
  environment: Record<string, string>;
  command?: string[];
  hostname?: string;
  ports?: { host_ip?: string; published: string; target: number }[];
  volumes?: unknown[];
  healthcheck?: unknown;
  stop_grace_period?: string;
}

type ComposeServices = Record<"worker" | "rabbitmq" | "redis", ComposeService>;

/** What Compose makes of compose.yaml in the new folder `dir`, with only `files` beside it. */
async function resolve(root: string, dir: string, files: Record<string, string>) {
  await mkdir(dir);
  await copyFile(join(root, "compose.yaml"), join(dir, "compose.yaml"));
  for (const [name, text] of Object.entries(files)) await writeFile(join(dir, name), text);
  const compose = join(await install("docker-compose"), "docker-compose");
  const { stdout } = await run(compose, ["config", "--format=json"], {
    cwd: dir,
    env: { HOME: dir },
  });
  return (JSON.parse(stdout) as { services: ComposeServices }).services;
}

function assertSound({ worker, rabbitmq, redis }: ComposeServices, drainMs: number): void {
  for (const port of [worker, rabbitmq, redis].flatMap((service) => service.ports ?? [])) {
    assert.equal(port.host_ip, "127.0.0.1", `port ${port.target} is open beyond loopback`);
  }
  for (const [name, server] of Object.entries({ rabbitmq, redis })) {
    assert.ok(server.healthcheck, `${name} has no health check`);
    assert.ok(server.volumes?.length, `${name} has no volume`);
  }
  assert.ok(rabbitmq.hostname, "rabbitmq has no fixed host name");
  assert.equal(rabbitmq.ports?.find((port) => port.target === 15672)?.published, "15673");

  const redisOption = (flag: string) => redis.command?.[redis.command.indexOf(flag) + 1];
  assert.equal(redisOption("--appendonly"), "yes");
  assert.equal(redisOption("--maxmemory-policy"), "noeviction");

  const expected = {
    RABBITMQ_URL: "",
    RABBITMQ_HOST: "rabbitmq",
    RABBITMQ_PORT: "5672",
    RABBITMQ_USER: rabbitmq.environment.RABBITMQ_DEFAULT_USER,
    RABBITMQ_PASSWORD: rabbitmq.environment.RABBITMQ_DEFAULT_PASS,
    RABBITMQ_VHOST: rabbitmq.environment.RABBITMQ_DEFAULT_VHOST,
    REDIS_URL: "",
    REDIS_HOST: "redis",
    REDIS_PORT: "6379",
    REDIS_PASSWORD: redisOption("--requirepass"),
  };
  for (const [name, value] of Object.entries(expected)) {
    assert.equal(worker.environment[name], value, `the worker's ${name} does not fit its server`);
  }

  const { HTTP_HOST, HTTP_PORT } = worker.environment;
  assert.equal(HTTP_HOST, "0.0.0.0", "the published port cannot reach the worker");
  assert.equal(HTTP_PORT, String(worker.ports?.[0]?.target));

  const [, minutes = 0, seconds = 0] =
    /^(?:(\d+)m)?(\d+)s$/.exec(worker.stop_grace_period ?? "") ?? [];
  const graceMs = (Number(minutes) * 60 + Number(seconds)) * 1000;
  assert.ok(graceMs > drainMs, "stop_grace_period must be longer than SHUTDOWN_TIMEOUT_MS");
}

/** Checks compose.yaml, and gives the worker's environment under the example settings. */
export async function checkCompose(root: string, dir: string): Promise<Record<string, string>> {
  const examples = {
    ".env": await readFile(join(root, ".env.example"), "utf8"),
    "rabbit.env": await readFile(join(root, "rabbit.env.example"), "utf8"),
  };
  const contradicting = {
    ".env": [
      "RABBITMQ_URL=amqp://localhost\nRABBITMQ_PORT=5673\nRABBITMQ_VHOST=shop",
      "RABBITMQ_USER=billing\nRABBITMQ_PASSWORD='p#@:/%'",
      "REDIS_URL=redis://localhost\nREDIS_PORT=6380\nREDIS_PASSWORD=secret",
      "HTTP_HOST=127.0.0.1\nHTTP_PORT=9000",
    ].join("\n"),
    "rabbit.env": "RABBITMQ_DEFAULT_USER=other\nRABBITMQ_DEFAULT_PASS=other",
  };

  const bare = await resolve(root, join(dir, "bare"), {});
  const example = await resolve(root, join(dir, "example"), examples);
  const changed = await resolve(root, join(dir, "changed"), contradicting);

  const { SHUTDOWN_TIMEOUT_MS } = parseEnv(examples[".env"]) as Record<string, string>;
  for (const services of [bare, example, changed]) {
    assertSound(services, Number(SHUTDOWN_TIMEOUT_MS));
  }
  assert.equal(changed.rabbitmq.environment.RABBITMQ_DEFAULT_PASS, "p#@:/%");
  assert.equal(changed.worker.environment.REDIS_PASSWORD, "secret");
  return example.worker.environment;
}
