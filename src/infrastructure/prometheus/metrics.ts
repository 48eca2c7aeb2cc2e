import { Registry, type RegistryContentType } from "prom-client";
import * as v from "valibot";
import * as option from "../../application/options.ts";
import type { Observer } from "../../application/ports/observer.ts";
import { type Labels, register, type Sample } from "./series.ts";
import { type QueueTally, Tally } from "./tally.ts";

/** Metrics, and the observer that feeds them. */
export interface PrometheusMetrics {
  /** Give this to every `startWorker` and `createPublisher` of the process, in `observers`. */
  readonly observe: Observer;
  /** Give this to `statusEndpoints`, as `metrics`. */
  readonly registry: Registry;
}

const metricsOptions = option.optionsOf({
  registry: v.optional(
    option.objectWith<Registry>("registerMetric", "a prom-client Registry"),
    () => new Registry(),
  ),
});

/** Adds oncehop's metrics to a prom-client `registry`, by default a new one. */
export function prometheusMetrics(
  options: { registry?: Registry<RegistryContentType> } = {},
): PrometheusMetrics {
  const { registry } = option.parseOptions("prometheusMetrics", metricsOptions, options);
  const tally = new Tally();
  for (const [type, name, help, read] of definitions(tally)) {
    register(registry, type, `oncehop_${name}`, help, read);
  }
  return { registry, observe: (report) => tally.count(report) };
}

type Definition = [
  type: "counter" | "gauge" | "histogram",
  name: string,
  help: string,
  read: () => Sample[],
];

function definitions(tally: Tally): Definition[] {
  const perQueue = (read: (counts: QueueTally, labels: Labels) => Sample[]) => () =>
    [...tally.queues].flatMap(([queue, counts]) => read(counts, { queue }));
  const valuePerQueue = (read: (counts: QueueTally) => number) =>
    perQueue((counts, labels) => [{ labels, value: read(counts) }]);
  // Asked of the workers, not pieced together from reports: a wait can end with no "recovered".
  const states = () => tally.workers.map(({ health }) => health());

  return [
    [
      "counter",
      "deliveries_total",
      "Deliveries, by how they ended.",
      perQueue((counts, labels) => [
        ...labelled("outcome", counts.outcomes, labels),
        ...labelled("reason", counts.postponed, { ...labels, outcome: "postponed" }),
        ...labelled("reason", counts.parked, { ...labels, outcome: "parked" }),
      ]),
    ],
    [
      "histogram",
      "handler_duration_seconds",
      "How long handlers ran, whatever the outcome.",
      perQueue((counts, labels) => counts.handlerTime.samples(labels)),
    ],
    [
      "histogram",
      "event_age_seconds",
      "From an event's creation until it was handled.",
      perQueue((counts, labels) => counts.eventAge.samples(labels)),
    ],
    [
      "gauge",
      "handlers_running",
      "Handlers that have started, and whose delivery has not ended.",
      valuePerQueue((counts) => counts.running),
    ],
    [
      "counter",
      "leases_lost_total",
      "Leases that lapsed while their handler ran.",
      valuePerQueue((counts) => counts.leasesLost),
    ],
    [
      "counter",
      "reconnects_total",
      "Times that a subscription was lost and had to be made again.",
      valuePerQueue((counts) => counts.reconnects),
    ],
    [
      "gauge",
      "consuming",
      "1 while the queue is subscribed, not paused and not waiting for the broker.",
      () => {
        const queues = states().flatMap((state) => state.queues);
        const stalled = queues.filter((each) => !each.consuming).map((each) => each.queue);
        return [...new Set(queues.map((each) => each.queue))].map((queue) => {
          return { labels: { queue }, value: Number(!stalled.includes(queue)) };
        });
      },
    ],
    [
      "gauge",
      "store_up",
      "0 while a worker is waiting for its store.",
      () => [{ labels: {}, value: Number(states().every((state) => state.storeUp)) }],
    ],
    [
      "counter",
      "publishes_total",
      "Publishes, by how they ended.",
      () => labelled("outcome", tally.publishes),
    ],
    [
      "counter",
      "outbox_failures_total",
      "Times that an outbox row could not be published, and was kept for later.",
      () => [{ labels: {}, value: tally.outboxFailures }],
    ],
  ];
}

/** One sample for each count, with its name as the value of `label`. */
function labelled(label: string, counts: Record<string, number>, labels: Labels = {}): Sample[] {
  return Object.entries(counts).map(([name, value]) => ({
    labels: { ...labels, [label]: name },
    value,
  }));
}
