import { FORMATS } from "./formats.ts";
import { BATCH_SIZE, type Job } from "./job.ts";

export interface Contender {
  /** A file in contenders/. */
  program: string;
  variant?: string;
  deno?: boolean;
  /** Differences from the work's own job. */
  job?: Partial<Job>;
}

/** One kind of work, and who competes at it. */
export interface Work {
  title: string;
  /** How messages get into the queue: before the start, as done events, at 500 a second, or not. */
  supply: "backlog" | "duplicates" | "steady" | "none";
  job: Pick<Job, "count" | "width"> & Partial<Job>;
  contenders: Record<string, Contender>;
  /** Caps the rounds of a long work. */
  maxRounds?: number;
}

const oncehop = { program: "oncehop" };
const amqplib = (variant: string): Contender => ({ program: "amqplib", variant });
const tuned = amqplib("tuned");
const publishers = Object.fromEntries(
  ["oncehop", "amqplib", "rabbitmq-client"].map((name) => [
    name,
    { program: "publisher", variant: name },
  ]),
);

const LINES_IN_256_KB = 5570;

export const WORKS: Record<string, Work> = {
  drain: {
    title: "Backlog, prefetch 256",
    supply: "backlog",
    job: { count: 100_000, width: 256 },
    contenders: {
      oncehop,
      tuned,
      "stock amqplib": amqplib("stock"),
      "stock rabbitmq-client": { program: "rabbitmq-client" },
      ceiling: amqplib("ceiling"),
      "oncehop on Deno": { ...oncehop, deno: true },
      "oncehop with metrics": { ...oncehop, variant: "metrics" },
      "oncehop without fingerprints": { ...oncehop, variant: "skip" },
      "oncehop with a step": { ...oncehop, job: { handler: "step" } },
    },
  },
  defaults: {
    title: "Backlog, default options",
    supply: "backlog",
    job: { count: 100_000, width: 256 },
    contenders: {
      oncehop: { ...oncehop, job: { width: 0 } },
      BullMQ: { program: "bullmq", job: { width: 10 } },
      tuned,
      ceiling: amqplib("ceiling"),
    },
  },
  formats: {
    title: "Formats, default options",
    supply: "backlog",
    job: { count: 100_000, width: 0 },
    contenders: {
      envelope: oncehop,
      ...Object.fromEntries(
        Object.keys(FORMATS).map((variant) => [variant, { ...oncehop, variant }]),
      ),
    },
  },
  order: {
    title: "10,000 keys, default options",
    supply: "backlog",
    job: { count: 100_000, width: 0 },
    contenders: { orderBy: { ...oncehop, variant: "order" }, "no order": oncehop },
  },
  narrow: {
    title: "Backlog, prefetch 10",
    supply: "backlog",
    job: { count: 30_000, width: 10 },
    contenders: { oncehop, tuned, ceiling: amqplib("ceiling") },
  },
  duplicates: {
    title: "All duplicates",
    supply: "duplicates",
    job: { count: 60_000, width: 256 },
    contenders: { oncehop, tuned },
  },
  varied: {
    title: "Handlers of 1 to 50 ms, rarely 2 s",
    supply: "backlog",
    job: { count: 20_000, width: 256, handler: "varied" },
    contenders: { oncehop, tuned },
  },
  large: {
    title: "256 KB bodies",
    supply: "backlog",
    job: { count: 600, width: 64, lines: LINES_IN_256_KB },
    contenders: { oncehop, tuned },
  },
  latency: {
    title: "Publish to handler at 500 msg/s",
    supply: "steady",
    job: { count: 3000, width: 256, handler: "timed" },
    contenders: { oncehop, tuned },
  },
  "publish-one": {
    title: "Publishing, one at a time",
    supply: "none",
    job: { count: 3000, width: 1 },
    contenders: publishers,
  },
  "publish-many": {
    title: "Publishing, 256 in flight",
    supply: "none",
    job: { count: 60_000, width: 256 },
    contenders: publishers,
  },
  "publish-large": {
    title: "Publishing 256 KB bodies, 16 in flight",
    supply: "none",
    job: { count: 500, width: 16, lines: LINES_IN_256_KB },
    contenders: publishers,
  },
  failing: {
    title: "Every first attempt fails",
    supply: "backlog",
    job: { count: 30_000, width: 256, handler: "fails" },
    contenders: { oncehop, tuned, unguarded: amqplib("unguarded") },
  },
  guard: {
    title: "guard.run alone, 256 at once",
    supply: "none",
    job: { count: 200_000, width: 256 },
    contenders: {
      oncehop: { program: "guard", variant: "oncehop" },
      tuned: { program: "guard", variant: "tuned" },
    },
  },
  postgres: {
    title: "Postgres, one insert per event",
    supply: "backlog",
    job: { count: 25_000, width: 32, handler: "insert" },
    contenders: {
      oncehop,
      inbox: amqplib("inbox"),
      "oncehop with default options": { ...oncehop, job: { width: 0 } },
      "inbox at prefetch 256": { ...amqplib("inbox"), job: { width: 256 } },
    },
  },
  batches: {
    title: "Postgres, one insert per 500 events",
    supply: "backlog",
    job: { count: 200_000, width: 0, handler: "insert" },
    contenders: {
      oncehop: { ...oncehop, variant: "batch" },
      "batched inbox": { program: "batched-inbox", job: { width: 10 * BATCH_SIZE } },
      inbox: { ...amqplib("inbox"), job: { count: 25_000, width: 32 } },
    },
  },
  "postgres-filled": {
    title: "Postgres, with ten million done rows",
    supply: "backlog",
    job: { count: 25_000, width: 32, handler: "insert", filledSchema: "filled" },
    contenders: {
      oncehop,
      inbox: amqplib("inbox"),
      "oncehop with none": { ...oncehop, job: { filledSchema: undefined } },
    },
  },
  million: {
    title: "A long backlog",
    supply: "backlog",
    job: { count: 100_000, width: 256 },
    contenders: { "1,000,000": { ...oncehop, job: { count: 1_000_000 } }, "100,000": oncehop },
    maxRounds: 2,
  },
};
