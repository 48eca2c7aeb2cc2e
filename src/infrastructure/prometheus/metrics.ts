import { Gauge, Registry, type RegistryContentType } from "prom-client";
import * as v from "valibot";
import { OncehopError } from "../../application/errors.ts";
import * as option from "../../application/options.ts";
import {
  type DeliveryReport,
  FLOW_STATES,
  type Observer,
  PARK_REASONS,
  POSTPONE_REASONS,
} from "../../application/ports/observer.ts";
import { type KnownWorker, withWorker } from "../known-workers.ts";
import { counter, histogram } from "./zeroed.ts";

/** Metrics, and the observer that feeds them. */
export interface PrometheusMetrics {
  /** Give this to every `startWorker` and `createPublisher` of the process, in `observers`. */
  readonly observe: Observer;
  /** Give this to `statusEndpoints`, as `metrics`. */
  readonly registry: Registry;
}

// These lists and the workers' queues are the only values that a label can take.
const OUTCOMES = ["handled", "duplicate", "ignored", "retried", "abandoned"] as const;
const FAILURES = ["unconfirmed", "unroutable", "queue_full", "overloaded", "too_large"] as const;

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
  const queues = new Map<string, ReturnType<typeof bind>>();
  let workers: KnownWorker[] = [];

  const deliveries = counter(registry, {
    name: "oncehop_deliveries_total",
    help: "Deliveries, by how they ended.",
    labelNames: ["queue", "outcome", "reason"],
  });
  const handlerTime = histogram(registry, {
    name: "oncehop_handler_duration_seconds",
    help: "How long handlers ran, whatever the outcome.",
    buckets: [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800],
  });
  const eventAge = histogram(registry, {
    name: "oncehop_event_age_seconds",
    help: "From an event's creation until it was handled.",
    buckets: [0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600, 21_600, 86_400],
  });
  const leasesLost = counter(registry, {
    name: "oncehop_leases_lost_total",
    help: "Leases that lapsed while their handler ran.",
    labelNames: ["queue"],
  });
  const reconnects = counter(registry, {
    name: "oncehop_reconnects_total",
    help: "Times that a subscription was lost and had to be made again.",
    labelNames: ["queue"],
  });
  const publishes = counter(registry, {
    name: "oncehop_publishes_total",
    help: "Publishes, by how they ended.",
    labelNames: ["outcome"],
  });
  const outboxFailures = counter(registry, {
    name: "oncehop_outbox_failures_total",
    help: "Times that an outbox row could not be published, and was kept for later.",
  })({});
  new Gauge({
    name: "oncehop_handlers_running",
    help: "Handlers that have started, and whose delivery has not ended.",
    labelNames: ["queue"],
    registers: [registry],
    // Counted outside the gauge, which a reset during a run would leave below zero.
    collect() {
      for (const [queue, { running }] of queues) this.set({ queue }, running);
    },
  });
  // Asked of the workers, not pieced together from reports: a wait can end with no "recovered".
  new Gauge({
    name: "oncehop_consuming",
    help: "1 while the queue is subscribed, not paused and not waiting for the broker.",
    labelNames: ["queue"],
    registers: [registry],
    collect() {
      const states = workers.flatMap(({ health }) => health().queues);
      this.reset();
      for (const { queue } of states) this.set({ queue }, 1);
      for (const { queue, consuming } of states) if (!consuming) this.set({ queue }, 0);
    },
  });
  new Gauge({
    name: "oncehop_queue_state",
    help: "1 for the state that the queue is in, which says what keeps its handlers from starting.",
    labelNames: ["queue", "state"],
    registers: [registry],
    collect() {
      const states = workers.flatMap(({ health }) => health().queues);
      this.reset();
      for (const { queue } of states)
        for (const state of FLOW_STATES) this.set({ queue, state }, 0);
      for (const { queue, state } of states) this.set({ queue, state }, 1);
    },
  });
  new Gauge({
    name: "oncehop_keys_held",
    help: "Ordered keys whose events wait for one that is retried, postponed or parked.",
    labelNames: ["queue"],
    registers: [registry],
    collect() {
      this.reset();
      for (const { health } of workers)
        for (const { queue, heldKeys } of health().queues) this.inc({ queue }, heldKeys);
    },
  });
  new Gauge({
    name: "oncehop_store_up",
    help: "0 while a worker is waiting for its store.",
    registers: [registry],
    collect() {
      this.set(Number(workers.every(({ health }) => health().storeUp)));
    },
  });

  const published = each(["confirmed", ...FAILURES, "other"], (outcome) => publishes({ outcome }));

  const bind = (queue: string) => ({
    outcomes: each(OUTCOMES, (outcome) => deliveries({ queue, outcome })),
    postponed: each(POSTPONE_REASONS, (reason) =>
      deliveries({ queue, outcome: "postponed", reason }),
    ),
    parked: each(PARK_REASONS, (reason) => deliveries({ queue, outcome: "parked", reason })),
    handlerTime: handlerTime(queue),
    eventAge: eventAge(queue),
    leasesLost: leasesLost({ queue }),
    reconnects: reconnects({ queue }),
    running: 0,
  });
  const seriesOf = (queue: string) =>
    queues.get(queue) ?? queues.set(queue, bind(queue)).get(queue)!;

  function countDelivery(report: DeliveryReport): void {
    const series = seriesOf(report.queue);
    if (report.type === "parked") series.parked[report.reason].inc();
    else if (report.type === "postponed") series.postponed[report.reason].inc();
    else series.outcomes[report.type].inc();

    if (report.handlerMs === undefined) return;
    series.running--;
    series.handlerTime.observe(report.handlerMs / 1000);
    if (report.type !== "handled") return;
    // The producer's clock may be ahead of ours.
    series.eventAge.observe(Math.max(Date.now() - report.event!.createdAt.getTime(), 0) / 1000);
  }

  const observe: Observer = (report) => {
    if ("attempt" in report) countDelivery(report);
    else if (report.type === "started") seriesOf(report.queue).running++;
    else if (report.type === "published") published[publishOutcome(report.error)].inc();
    else if (report.type === "lease-lost") seriesOf(report.queue).leasesLost.inc();
    else if (report.type === "disconnected") seriesOf(report.queue).reconnects.inc();
    else if (report.type === "relay-failed") outboxFailures.inc();
    else if (report.type === "starting") {
      workers = withWorker(workers, report);
      for (const { queue } of report.health().queues) seriesOf(queue);
    }
  };
  return { registry, observe };
}

function publishOutcome(error: unknown): "confirmed" | (typeof FAILURES)[number] | "other" {
  if (error === undefined) return "confirmed";
  const code = error instanceof OncehopError && error.code.toLowerCase();
  return FAILURES.find((failure) => failure === code) ?? "other";
}

function each<Key extends string, T>(keys: readonly Key[], make: (key: Key) => T): Record<Key, T> {
  return Object.fromEntries(keys.map((key) => [key, make(key)])) as Record<Key, T>;
}
