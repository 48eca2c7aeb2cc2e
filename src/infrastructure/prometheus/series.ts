import type { Metric, Registry } from "prom-client";

// prom-client's own metrics validate and hash their labels on every call. Here a message costs a
// few additions to plain numbers, and labels are attached only when someone scrapes.

export type Labels = Readonly<Record<string, string | number>>;

/** One line of a scrape. `suffix` goes after the metric's name. */
export interface Sample {
  readonly labels: Labels;
  readonly value: number;
  readonly suffix?: string;
}

/** Adds a metric whose samples are read at each scrape. */
export function register(
  registry: Registry,
  type: "counter" | "gauge" | "histogram",
  name: string,
  help: string,
  read: () => Sample[],
): void {
  const metric = {
    name,
    help,
    type,
    async get() {
      const values = read().map(({ labels, value, suffix }) => {
        return { labels, value, metricName: suffix && name + suffix };
      });
      // A registry that speaks OpenMetrics renames counters, so the name is read back.
      return { name: metric.name, help, type, values, aggregator: "sum" };
    },
    // The numbers belong to the observer, and a gauge such as handlers running cannot start over.
    reset() {},
  };
  registry.registerMetric(metric as unknown as Metric);
}

/** Counts durations by the first bound, in seconds, that they do not pass. */
export class Histogram {
  readonly #bounds: readonly number[];
  readonly #counts: Float64Array;
  #sum = 0;

  constructor(bounds: readonly number[]) {
    this.#bounds = [...bounds, Infinity];
    this.#counts = new Float64Array(this.#bounds.length);
  }

  observe(ms: number): void {
    const seconds = ms / 1000;
    let bucket = 0;
    while (seconds > this.#bounds[bucket]!) bucket++;
    this.#counts[bucket]!++;
    this.#sum += seconds;
  }

  samples(labels: Labels): Sample[] {
    let count = 0;
    const buckets = this.#bounds.map((bound, bucket) => ({
      suffix: "_bucket",
      labels: { ...labels, le: bound === Infinity ? "+Inf" : bound },
      value: (count += this.#counts[bucket]!),
    }));
    return [
      ...buckets,
      { suffix: "_sum", labels, value: this.#sum },
      { suffix: "_count", labels, value: count },
    ];
  }
}
