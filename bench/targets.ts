import { FORMATS } from "./formats.ts";
import type { Result } from "./round.ts";

/** Each round's result, by work and then by contender. */
export type Results = Record<string, Record<string, Result[]>>;

type Figure = "perSecond" | "cpuUs" | "peakMb" | "p50Ms" | "p99Ms";

export interface Target {
  work: string;
  figure: Figure;
  /** The ratio is `of` over `to`. With several in `to`, over the best of them. */
  of: string;
  to: string[];
  goal: number;
}

export const FIGURE_NAMES: Record<Figure, string> = {
  perSecond: "rate",
  cpuUs: "worker CPU per message",
  peakMb: "peak memory",
  p50Ms: "p50",
  p99Ms: "p99",
};

function target(work: string, to: string[], goal: number, more: Partial<Target> = {}): Target {
  return { work, figure: "perSecond", of: "oncehop", to, goal, ...more };
}

const TUNED = ["tuned"];
const CLIENTS = ["amqplib", "rabbitmq-client"];

export const TARGETS: Target[] = [
  target("drain", TUNED, 2),
  target("drain", ["stock amqplib", "stock rabbitmq-client"], 3),
  target("drain", TUNED, 0.4, { figure: "cpuUs" }),
  target("drain", ["oncehop"], 0.9, { of: "oncehop on Deno" }),
  target("drain", ["oncehop"], 0.9, { of: "oncehop with metrics" }),
  target("drain", ["oncehop without fingerprints"], 0.95),
  target("defaults", ["BullMQ"], 2),
  target("defaults", TUNED, 2),
  ...Object.keys(FORMATS).map((of) => target("formats", ["envelope"], 0.9, { of })),
  target("order", ["no order"], 0.8, { of: "orderBy" }),
  target("narrow", TUNED, 1.5),
  target("duplicates", TUNED, 1),
  target("varied", TUNED, 1),
  target("large", TUNED, 1),
  target("latency", TUNED, 1, { figure: "p50Ms" }),
  target("latency", TUNED, 1, { figure: "p99Ms" }),
  target("publish-one", CLIENTS, 1),
  target("publish-many", ["amqplib"], 1.2),
  target("publish-many", ["rabbitmq-client"], 1),
  target("publish-large", CLIENTS, 1),
  target("failing", TUNED, 1),
  target("failing", ["unguarded"], 1),
  target("guard", TUNED, 2),
  target("postgres", ["inbox"], 1.25),
  target("postgres", ["inbox", "inbox at prefetch 256"], 1.25, {
    of: "oncehop with default options",
  }),
  target("batches", ["inbox"], 8),
  target("batches", ["batched inbox"], 1),
  target("postgres-filled", ["inbox"], 1.25),
  target("postgres-filled", ["oncehop with none"], 1),
  target("million", ["100,000"], 1, { of: "1,000,000" }),
  target("million", ["100,000"], 1, { of: "1,000,000", figure: "peakMb" }),
];

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1]! + sorted[sorted.length >> 1]!) / 2;
}

export function medianOf(rounds: readonly Result[], figure: keyof Result): number {
  return median(rounds.map((round) => round[figure] ?? NaN));
}

/** Undefined if the run left out a contender that the target needs. */
export function judge(
  results: Results,
  { work, figure, of, to, goal }: Target,
): { ratio: number; best: string; met: boolean } | undefined {
  const rounds = results[work];
  if (!rounds || ![of, ...to].every((name) => name in rounds)) return undefined;
  const value = (name: string): number => medianOf(rounds[name]!, figure);
  const sign = figure === "perSecond" ? 1 : -1;
  const [best] = to.toSorted((a, b) => sign * (value(b) - value(a))) as [string];
  const ratio = Number((value(of) / value(best)).toFixed(2));
  return { ratio, best, met: sign * ratio >= sign * goal };
}
