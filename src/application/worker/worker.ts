import * as v from "valibot";
import type { Consumer } from "../consumer/consumer.ts";
import { findClash } from "../consumer/contradictions.ts";
import { describeError } from "../error-text.ts";
import { OncehopError } from "../errors.ts";
import { clockOption, storeOption } from "../guard/guard-options.ts";
import * as option from "../options.ts";
import type { Broker } from "../ports/broker.ts";
import { type Clock, manyWaiters, within } from "../ports/clock.ts";
import type { Health, Observer } from "../ports/observer.ts";
import type { IdempotencyStore, Relay } from "../ports/store.ts";
import { observedPublish, reportTo } from "../reporting.ts";
import type { Middleware } from "./middleware.ts";
import type { Runtime } from "./runtime.ts";
import { findLack, StoreWatch } from "./store-watch.ts";
import { Subscriber } from "./subscriber.ts";

/** What `startWorker` takes. */
export interface WorkerOptions<Tx = unknown> {
  /** Where messages come from. The worker never closes it. */
  broker: Broker;
  /** Where done events are remembered. The worker never closes it. */
  store: IdempotencyStore<Tx>;
  /** One for each queue. */
  consumers: readonly Consumer<NoInfer<Tx>>[];
  /** Told of all that happens. Default: one that logs warnings and errors to standard error. */
  observers?: readonly Observer[];
  /** Wraps each handler run, the first outermost. Default: none. */
  middleware?: readonly Middleware[];
  /** How long `stop()` lets running handlers finish. Default: 25000. */
  shutdownTimeoutMs?: number;
  /** Ends the wait for the servers at start-up, and later stops the worker. Default: none. */
  signal?: AbortSignal;
  /** Default: real time. */
  clock?: Clock;
}

/** A running worker. */
export interface Worker {
  /** Whether it is consuming every queue and can reach its store. Makes no call to a server. */
  health(): Health;
  /**
   * Takes no more messages from one queue, or by default from any, and lets running handlers finish.
   * Resolves once the broker knows. Until `resume`, this worker is not ready.
   */
  pause(queue?: string): Promise<void>;
  /** Undoes `pause`, and resolves once consuming. */
  resume(queue?: string): Promise<void>;
  /**
   * Starts no more handlers, and lets the running ones finish and settle. At `shutdownTimeoutMs` it
   * aborts the rest and leaves them to the broker. Safe to call twice; never rejects.
   */
  stop(): Promise<void>;
}

/** After the deadline, time for the store to hear that the aborted runs were no crashes. */
const CLEAN_UP_MS = 1000;

const workerOptions = option.optionsOf({
  broker: option.objectWith<Broker>("consume", "a broker, such as rabbitmq(url)"),
  store: storeOption,
  consumers: v.pipe(
    option.listOf(
      option.objectWith<Consumer>("consumerTimeoutMs", "the result of defineConsumer()"),
    ),
    v.nonEmpty("must not be empty"),
  ),
  observers: v.optional(option.listOf(option.callback<Observer>()), []),
  middleware: v.optional(option.listOf(option.callback<Middleware>()), []),
  shutdownTimeoutMs: v.optional(option.wholeNumber(0), 25_000),
  signal: v.optional(option.objectWith<AbortSignal>("aborted", "an AbortSignal")),
  clock: clockOption,
});

export async function startWorker<Tx>(options: WorkerOptions<Tx>): Promise<Worker> {
  const { broker, store, consumers, observers, middleware, shutdownTimeoutMs, signal, clock } =
    option.parseOptions("startWorker", workerOptions, options);
  const clash = findClash(consumers) ?? findLack(store, consumers);
  if (clash) throw option.invalidOptions("startWorker", clash);
  signal?.throwIfAborted();

  const report = reportTo(observers);
  const stopping = manyWaiters(new AbortController());
  const deadline = manyWaiters(new AbortController());
  const { virtualHost } = broker;
  const storeWatch = new StoreWatch({ store, consumers, virtualHost, clock, report });
  const runtime: Runtime = {
    broker,
    sink: { publish: observedPublish(broker, report) },
    store,
    storeWatch,
    clock,
    middleware,
    report,
    deadline: deadline.signal,
    consumerCount: consumers.length,
  };
  const subscribers = consumers.map((consumer) => new Subscriber(consumer, runtime));
  let relay: Relay | undefined;

  async function start(): Promise<void> {
    // Now a person is there to fix a wrong password. Later the worker keeps trying, and is not ready.
    const giveUp = (error: unknown): boolean =>
      error instanceof OncehopError && error.code !== "UNAVAILABLE";
    const patience = { signal: stopping.signal, giveUp };
    // No handler runs until the store and every topology are known to be good.
    await Promise.all([
      storeWatch.start(patience),
      ...subscribers.map((each) => each.prepare(patience)),
    ]);
    if (!stopping.signal.aborted) relay = store.startRelay?.(runtime.sink, report);
    await Promise.all(subscribers.map((each) => each.start(patience)));
  }

  async function shutDown(): Promise<void> {
    signal?.removeEventListener("abort", onAbort);
    stopping.abort();
    const draining = Promise.all(subscribers.map((each) => each.drain())).then(() => true);
    report({ type: "stopping" });
    const drained = await within(clock, shutdownTimeoutMs, draining, () => false);

    deadline.abort();
    await within(clock, CLEAN_UP_MS, draining, () => false);
    await Promise.all([relay?.stop(), ...subscribers.map((each) => each.close())]);
    report({ type: "stopped", drained });
  }

  function health(): Health {
    const problems = subscribers.flatMap(({ problem }) => problem ?? []);
    if (storeWatch.error) problems.push(`store: ${describeError(storeWatch.error).message}`);
    const reasons = stopping.signal.aborted ? ["stopping"] : problems;
    return {
      ready: reasons.length === 0,
      reasons,
      stopping: stopping.signal.aborted,
      storeUp: !storeWatch.error,
      queues: subscribers.map((each) => each.health),
    };
  }

  async function forEach(queue: string | undefined, act: "pause" | "resume"): Promise<void> {
    const chosen = subscribers.filter((each) => queue === undefined || each.queue === queue);
    if (chosen.length === 0) {
      const known = subscribers.map((each) => each.queue).join(", ");
      throw option.invalidOptions(act, `no consumer has that queue; this worker has ${known}`);
    }
    await Promise.all(chosen.map((each) => each[act]()));
  }

  let stopped: Promise<void> | undefined;
  const stop = (): Promise<void> => (stopped ??= shutDown());
  let cancelStart: (reason: unknown) => void;
  function onAbort(): void {
    cancelStart(signal?.reason);
    void stop();
  }

  report({ type: "starting", health });
  try {
    await new Promise((resolve, reject) => {
      cancelStart = reject;
      signal?.addEventListener("abort", onAbort);
      start().then(resolve, reject);
    });
  } catch (error) {
    await stop();
    throw error;
  }
  const pause = (queue?: string): Promise<void> => forEach(queue, "pause");
  const resume = (queue?: string): Promise<void> => forEach(queue, "resume");
  return { health, pause, resume, stop };
}
