import { setImmediate as nextTurn } from "node:timers/promises";
import * as v from "valibot";
import type { Consumer } from "../application/consumer/consumer.ts";
import { WAIT_MS } from "../application/consumer/topology.ts";
import { quote } from "../application/error-text.ts";
import { hasCode } from "../application/errors.ts";
import type { EventDefinition, ReceivedEvent } from "../application/events/event.ts";
import { normalizeId } from "../application/events/id.ts";
import { createPublisher } from "../application/events/publisher.ts";
import { readEvent } from "../application/events/read-event.ts";
import type { PublishOptions } from "../application/events/write-event.ts";
import * as option from "../application/options.ts";
import type { Broker, OutgoingMessage } from "../application/ports/broker.ts";
import type { Observer, Report } from "../application/ports/observer.ts";
import type { Middleware } from "../application/worker/runtime.ts";
import { startWorker } from "../application/worker/worker.ts";
import { memoryBroker } from "../infrastructure/memory/memory-broker.ts";
import { memoryStore } from "../infrastructure/memory/memory-store.ts";
import { VirtualClock } from "./virtual-clock.ts";

/** The reports of one type. */
export type ReportsOf<Type extends Report["type"]> = (Report & { type: Type })[];

/** What {@link TestWorker.start} takes besides the consumers. */
export interface TestWorkerOptions {
  /** Default: none. */
  middleware?: readonly Middleware[];
  /** Default: none. */
  observers?: readonly Observer[];
}

const testWorkerOptions = option.optionsOf({
  middleware: v.optional(option.listOf(option.callback<Middleware>()), []),
  observers: v.optional(option.listOf(option.callback<Observer>()), []),
});

/**
 * The real worker on the in-memory broker and store, in virtual time. It holds no timer or socket,
 * so a test that forgets to stop it still ends.
 */
export class TestWorker {
  /**
   * For the code under test to publish through. What no consumer of this worker takes is accepted
   * all the same, as another service's queue would, and shows in {@link published}.
   */
  readonly broker: Broker;
  /** Everything that the worker has reported, oldest first. */
  readonly reports: Report[] = [];

  readonly #clock = new VirtualClock();
  readonly #memory = memoryBroker({ clock: this.#clock });
  readonly #sent = new Map<string, OutgoingMessage>();
  readonly #published: OutgoingMessage[] = [];
  readonly #running = new Set<ReceivedEvent<unknown>>();
  #unfinished = 0;
  #stop: (() => Promise<void>) | undefined;

  constructor() {
    const memory = this.#memory;
    this.broker = {
      ...memory,
      publish: async (message) => {
        await this.#send(message).catch((error: unknown) => {
          if (!hasCode(error, "UNROUTABLE")) throw error;
        });
        this.#published.push(message);
      },
      consume: (queue, prefetch, receive) =>
        memory.consume(queue, prefetch, (delivery) => {
          this.#unfinished++;
          receive(delivery);
        }),
    };
  }

  /** Starts the consumers. Queues that they expect someone else to declare are declared too. */
  async start(consumers: readonly Consumer[], options: TestWorkerOptions = {}): Promise<this> {
    const { middleware, observers } = option.parseOptions("start", testWorkerOptions, options);
    const clock = this.#clock;
    const watchRuns: Middleware = (event, _context, next) => {
      this.#running.add(event);
      return next().finally(() => this.#running.delete(event));
    };
    const record: Observer = (report) => {
      this.reports.push(report);
      if (!("attempt" in report)) return;
      this.#unfinished--;
      if (report.event) this.#running.delete(report.event);
    };
    const ownsAll = consumers.map((consumer) => ({ ...consumer, declare: "all" as const }));
    const worker = await startWorker({
      ...{ broker: this.broker, store: memoryStore({ clock }), consumers: ownsAll, clock },
      observers: [record, ...observers],
      middleware: [watchRuns, ...middleware],
      shutdownTimeoutMs: 0,
    });
    this.#stop = () => worker.stop();
    return this;
  }

  /** Publishes as another service would, and resolves to the id. Rejects if no consumer takes it. */
  publish<Input>(
    event: EventDefinition<Input, unknown>,
    payload: NoInfer<Input>,
    options?: PublishOptions,
  ): Promise<string> {
    const direct: Broker = { ...this.#memory, publish: (message) => this.#send(message) };
    return createPublisher(direct, event).publish(payload, options);
  }

  /** Puts a body in a queue as it is, to see what becomes of a malformed message. */
  publishRaw(queue: string, body: string | Uint8Array): Promise<void> {
    const bytes = typeof body === "string" ? new TextEncoder().encode(body) : body;
    const address = { exchange: "", routingKey: queue, messageId: crypto.randomUUID() };
    return this.#send({ ...address, body: bytes, headers: {} });
  }

  /** Delivers an event that was published earlier once more, as RabbitMQ may at any time. */
  async redeliver(id: string): Promise<void> {
    const message = this.#sent.get(normalizeId(id));
    if (!message) throw option.invalidOptions("redeliver", `no event ${quote(id)} was published`);
    await this.#memory.publish(message);
  }

  /** Resolves when every message has met its fate or is waiting in a delay queue. */
  async runUntilIdle(): Promise<void> {
    for (await nextTurn(); this.#unfinished > 0; await nextTurn()) {
      // A duplicate that met its original's lease sleeps briefly before it looks again.
      const onlySleepers = this.#running.size === 0 && this.#clock.hasAlarmShorterThan(WAIT_MS);
      if (onlySleepers) this.#clock.step(Infinity);
    }
  }

  /**
   * Lets `ms` of virtual time pass, running until idle before, between and after. Handlers take no
   * virtual time unless `whileRunning` is true, which is how to make one time out. Default: false.
   */
  async advance(
    ms: number,
    { whileRunning = false }: { whileRunning?: boolean } = {},
  ): Promise<void> {
    option.parseOptions("advance", option.wholeNumber(0), ms);
    const settle = (): Promise<void> => (whileRunning ? nextTurn() : this.runUntilIdle());
    await settle();
    const end = this.#clock.now() + ms;
    while (this.#clock.step(end)) await settle();
  }

  /** The deliveries whose handler succeeded. */
  get handled(): ReportsOf<"handled"> {
    return this.#reportsOf("handled");
  }

  /** The deliveries that were skipped because their event was done. */
  get duplicates(): ReportsOf<"duplicate"> {
    return this.#reportsOf("duplicate");
  }

  /** The failed attempts that will be, or have been, tried again. */
  get retried(): ReportsOf<"retried"> {
    return this.#reportsOf("retried");
  }

  /** The deliveries that were parked, each with its reason and error. */
  get parked(): ReportsOf<"parked"> {
    return this.#reportsOf("parked");
  }

  /** The events of one kind that the code under test has published, as a consumer would get them. */
  published<Output>(event: EventDefinition<unknown, Output>): Promise<ReceivedEvent<Output>[]> {
    const messages = this.#published.filter(({ type }) => type === event.name);
    return Promise.all(messages.map((message) => readEvent(event, message)));
  }

  /** Stops the worker, aborting any handler that is still running. */
  async stop(): Promise<void> {
    let stopped = false;
    const stopping = this.#stop?.().then(() => (stopped = true));
    for (await nextTurn(); stopping && !stopped; await nextTurn()) {
      this.#clock.step(this.#clock.now() + WAIT_MS);
    }
  }

  #send(message: OutgoingMessage): Promise<void> {
    this.#sent.set(message.messageId, message);
    return this.#memory.publish(message);
  }

  #reportsOf<Type extends Report["type"]>(type: Type): ReportsOf<Type> {
    return this.reports.filter((report) => report.type === type) as ReportsOf<Type>;
  }
}
