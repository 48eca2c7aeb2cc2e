/** What a contender is asked to do. It comes as JSON, in the process's one argument. */
export interface Job {
  rabbitmq: string;
  redis: string;
  postgres: string;
  queue: string;
  /** How many messages to settle or publish, or ids to guard. */
  count: number;
  /** The prefetch, or how many publishes or guarded runs go at once. 0 is oncehop's default. */
  width: number;
  /** Lines in each order. */
  lines: number;
  handler: "empty" | "varied" | "fails" | "timed" | "insert" | "step";
  /** The schema of Postgres tables that hold {@link OLD_ROWS} done events already. */
  filledSchema?: string;
  /** Picks among the forms of one contender. */
  variant?: string;
}

/** What a contender prints when it is done. */
export interface Measurement {
  perSecond: number;
  cpuUs: number;
  peakMb: number;
  /** Handler runs, and how many different events they were for. */
  runs: number;
  distinct: number;
  p50Ms?: number;
  p99Ms?: number;
}

/** Long enough that no retry comes back during a round. */
export const RETRY_DELAY_MS = 600_000;

export const OLD_ROWS = 10_000_000;

export const BATCH_SIZE = 500;
