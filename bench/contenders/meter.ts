// What every contender shares: its job, the handler's work, and the stopwatch.

import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import type { Job, Measurement } from "../job.ts";
import { monotonicMs, type Order } from "../order.ts";

export const job = JSON.parse(process.argv[2]!) as Job;

const seen = new Uint8Array(job.count);
const latencies: number[] = [];
let runs = 0;
let settledCount = 0;
let peakBytes = 0;
let startedAt = 0;
let startCpu: NodeJS.CpuUsage;
let finish: (measurement: Measurement) => void;
const finished = new Promise<Measurement>((resolve) => (finish = resolve));

const samplePeak = (): number => (peakBytes = Math.max(peakBytes, process.memoryUsage.rss()));
const sampler = setInterval(samplePeak, 50);

export function handle({ n, sentAtMs }: Order): Promise<void> | undefined {
  runs++;
  seen[n] = 1;
  if (job.handler === "fails") throw new Error("the first attempt fails");
  if (job.handler === "timed") latencies.push(monotonicMs() - sentAtMs!);
  if (job.handler === "varied") return sleep(n % 2000 === 500 ? 2000 : 1 + ((n * 7919) % 50));
  return undefined;
}

/** Call when connected, just before asking for the first message. */
export function start(): void {
  startedAt = performance.now();
  startCpu = process.cpuUsage();
}

/** Call for each message that has been acknowledged, or confirmed. */
export function settled(): void {
  if (++settledCount < job.count) return;
  const seconds = (performance.now() - startedAt) / 1000;
  const { user, system } = process.cpuUsage(startCpu);
  // The first fifth warms the compiler up.
  const warm = latencies.slice(latencies.length / 5).sort((a, b) => a - b);
  finish({
    perSecond: job.count / seconds,
    cpuUs: (user + system) / job.count,
    peakMb: samplePeak() / 2 ** 20,
    runs,
    distinct: seen.reduce((sum, flag) => sum + flag, 0),
    p50Ms: warm[Math.floor(warm.length * 0.5)],
    p99Ms: warm[Math.floor(warm.length * 0.99)],
  });
}

/** Says that messages may be sent, waits for the last, closes down, and prints the measurement. */
export async function report(close: () => Promise<unknown>): Promise<void> {
  console.log("ready");
  const measurement = await finished;
  clearInterval(sampler);
  // RabbitMQ forgets the acks that a closing channel has yet to pass on to its queue.
  await sleep(200);
  await close();
  console.log(JSON.stringify(measurement));
}

/** Calls `act` with each number below the job's count, `width` at a time. */
export function inParallel(act: (n: number) => Promise<unknown>): void {
  let next = 0;
  const lane = async (): Promise<void> => {
    while (next < job.count) {
      await act(next++);
      settled();
    }
  };
  start();
  for (let lanes = 0; lanes < job.width; lanes++) void lane();
}
