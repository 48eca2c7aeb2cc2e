import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { exited, type Sandbox } from "../scripts/services/sandbox.ts";
import { delayQueue } from "../src/application/consumer/topology.ts";
import { createPublisher, defineConsumer, type Publication } from "../src/index.ts";
import { eventOf } from "./formats.ts";
import { type Job, type Measurement, RETRY_DELAY_MS } from "./job.ts";
import { monotonicMs, type Order, order } from "./order.ts";
import type { Servers } from "./servers.ts";
import type { Contender, Work } from "./works.ts";

export type Result = Measurement & { redisCpuUs: number };

const ROUND_TIMEOUT_MS = 300_000;
const STEADY_GAP_MS = 2;

/** Runs one contender once, on a new queue and empty stores, and checks that it did the work. */
export async function runRound(
  servers: Servers,
  sandbox: Sandbox,
  work: Work,
  contender: Contender,
): Promise<Result> {
  const { variant } = contender;
  const base = { ...servers.urls, queue: "bench", lines: 1, handler: "empty", variant } as const;
  const job: Job = { ...base, ...work.job, ...contender.job };
  const event = eventOf(job.queue, variant);
  const singleActiveConsumer = variant === "order";
  const consumer = defineConsumer({ queue: job.queue, event, singleActiveConsumer, handle() {} });
  const publisher = createPublisher(servers.broker, event);
  await servers.reset(consumer);
  if (job.filledSchema) await servers.fill(job.filledSchema);

  const isBullmq = contender.program === "bullmq";
  if (isBullmq) await servers.addBullmqJobs(job);
  else if (work.supply === "backlog" || work.supply === "duplicates") {
    const results = await publisher.publishAll(backlog(job), {
      concurrency: job.lines > 1 ? 16 : 1000,
    });
    const ids = results.map((result) => (result.ok ? result.id : assert.fail(result.error)));
    if (work.supply === "duplicates") await servers.markDone(job.queue, ids);
  }
  async function publishSteadily(): Promise<void> {
    if (work.supply !== "steady") return;
    const [began, confirms] = [monotonicMs(), [] as Promise<string>[]];
    for (let n = 0; n < job.count; n++) {
      const early = began + n * STEADY_GAP_MS - monotonicMs();
      if (early > 0) await sleep(early);
      confirms.push(publisher.publish({ ...order(n), sentAtMs: monotonicMs() }));
    }
    await Promise.all(confirms);
  }

  const redisBefore = await servers.redisCpuUs();
  const measurement = await runContender(sandbox, contender, job, publishSteadily);
  const redisCpuUs = ((await servers.redisCpuUs()) - redisBefore) / job.count;

  const publishes = contender.program === "publisher";
  const runs = publishes || variant === "ceiling" || work.supply === "duplicates" ? 0 : job.count;
  assert.deepEqual([measurement.runs, measurement.distinct], [runs, runs], "handled once each");
  await servers.expectDepth(job.queue, publishes ? job.count + 1 : 0);
  await servers.expectDepth(
    delayQueue(consumer, RETRY_DELAY_MS),
    job.handler === "fails" ? job.count : 0,
  );
  if (isBullmq) assert.equal(await servers.bullmqJobsLeft(job.queue), 0, "jobs left");
  else if (job.handler === "insert") assert.equal(await servers.ledgerRows(), job.count);
  else if (runs > 0 && job.handler !== "fails") assert.equal(await servers.redisKeys(), job.count);
  return { ...measurement, redisCpuUs };
}

function* backlog({ count, lines }: Job): Generator<Publication<Order>> {
  for (let n = 0; n < count; n++) yield { payload: order(n, lines) };
}

async function runContender(
  sandbox: Sandbox,
  { program, deno }: Contender,
  job: Job,
  onReady: () => Promise<void>,
): Promise<Measurement> {
  const file = fileURLToPath(new URL(`contenders/${program}.ts`, import.meta.url));
  const runtime = deno ? ["node_modules/deno/bin.cjs", "run", "-A"] : ["--import=tsx"];
  const child = sandbox.spawn(process.execPath, [...runtime, file, JSON.stringify(job)], {
    stdio: ["ignore", "pipe", "inherit"],
    timeout: ROUND_TIMEOUT_MS,
  });
  let last = "";
  for await (const line of createInterface({ input: child.stdout! })) {
    if (line === "ready") await onReady();
    last = line;
  }
  assert.equal(await exited(child), 0, `${program} failed`);
  return JSON.parse(last) as Measurement;
}
