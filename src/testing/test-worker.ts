import * as v from "valibot";
import type { Consumer } from "../application/consumer/consumer.ts";
import { declareTopology } from "../application/consumer/topology.ts";
import { quote } from "../application/error-text.ts";
import { hasCode, ignore } from "../application/errors.ts";
import type { EventDefinition, ReceivedEvent } from "../application/events/event.ts";
import { normalizeId } from "../application/events/id.ts";
import { createPublisher } from "../application/events/publisher.ts";
import { readEvent } from "../application/events/read-event.ts";
import type { PublishOptions } from "../application/events/write-event.ts";
import { pauseQueue, resumeQueue } from "../application/flow/queue-record.ts";
import { storeOption } from "../application/guard/guard-options.ts";
import * as option from "../application/options.ts";
import type { Broker, Message, OutgoingMessage } from "../application/ports/broker.ts";
import type { Observer, Report } from "../application/ports/observer.ts";
import type { IdempotencyStore } from "../application/ports/store.ts";
import type { Middleware } from "../application/worker/middleware.ts";
import { startWorker, type Worker } from "../application/worker/worker.ts";
import { memoryBroker } from "../infrastructure/memory/memory-broker.ts";
import { KitStore } from "./kit-store.ts";
import { Pace } from "./pace.ts";

/** The reports of one type. */
export type ReportsOf<Type extends Report["type"]> = (Report & { type: Type })[];

/** An event that the code under test published, as a consumer would get it. */
export type PublishedEvent<Payload> = ReceivedEvent<Payload> &
  Pick<Message, "routingKey" | "headers" | "correlationId">;

/** What {@link TestWorker.start} takes besides the consumers. */
export interface TestWorkerOptions {
  /** As for `startWorker`. Default: none. */
  middleware?: readonly Middleware[];
  /** As for `startWorker`. Default: none. */
  observers?: readonly Observer[];
}

const startOptions = option.optionsOf({
  middleware: v.optional(option.listOf(option.callback<Middleware>()), []),
  observers: v.optional(option.listOf(option.callback<Observer>()), []),
});

const advanceOptions = option.optionsOf({
  ms: option.wholeNumber(0),
  whileRunning: v.optional(v.boolean("must be true or false")),
});

const kitOptions = option.optionsOf({ store: v.optional(storeOption) });

/**
 * The real worker on the in-memory broker and store, in virtual time. It holds no timer or socket,
 * so a test that forgets to stop it still ends.
 */
export class TestWorker<Tx = unknown> {
  /**
   * For the code under test to publish through. What no consumer of this worker takes is accepted
   * all the same, as another service's queue would, and shows in {@link published}.
   */
  readonly broker: Broker;
  /** Everything that the worker has reported, oldest first. */
  readonly reports: Report[] = [];

  readonly #pace = new Pace();
  readonly #memory = memoryBroker({ clock: this.#pace });
  readonly #store: KitStore;
  readonly #workers: Worker[] = [];
  readonly #sent = new Map<string, Message>();
  readonly #published: Message[] = [];

  /** With a `store`, such as a Postgres one, claims and `context.tx` are that store's. You close it. */
  constructor(options: { store?: IdempotencyStore<Tx> } = {}) {
    const { store } = option.parseOptions("TestWorker", kitOptions, options);
    this.#store = new KitStore(this.#pace, store);
    this.broker = {
      ...this.#memory,
      publish: async (message) => {
        await this.#send(message).catch((error: unknown) => {
          if (!hasCode(error, "UNROUTABLE")) throw error;
        });
        this.#published.push(message);
      },
    };
  }

  /**
   * Starts the consumers. Queues that they expect someone else to declare are declared too. After
   * `stop()` it is a restart: the queues and the done markers are still there.
   */
  async start(consumers: readonly Consumer<Tx>[], options: TestWorkerOptions = {}): Promise<this> {
    const { middleware, observers } = option.parseOptions("start", startOptions, options);
    const pace = this.#pace;
    const broker: Broker = {
      ...this.broker,
      declare: () => declareTopology(this.#memory, consumers.map(asOwner)).then(ignore),
      consume: (queue, prefetch, receive) =>
        this.#memory.consume(queue, prefetch, pace.watch(receive)),
    };
    const worker = await startWorker({
      broker,
      store: await this.#store.forWorker(),
      consumers: consumers as readonly Consumer[],
      clock: pace,
      shutdownTimeoutMs: 0,
      observers: [(report) => this.reports.push(report), ...observers],
      middleware,
    });
    this.#workers.push(worker);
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

  /**
   * Puts a body in a queue as it is, with only the AMQP properties given, such as `messageId`,
   * `type` and `headers`. That is how to play a producer that does not use oncehop.
   */
  publishRaw(
    queue: string,
    body: string | Uint8Array,
    properties: Partial<Omit<Message, "body" | "exchange" | "routingKey">> = {},
  ): Promise<void> {
    const bytes = typeof body === "string" ? new TextEncoder().encode(body) : body;
    return this.#send({ headers: {}, ...properties, exchange: "", routingKey: queue, body: bytes });
  }

  /** Delivers an event that was published earlier once more, as RabbitMQ may at any time. */
  async redeliver(id: string): Promise<void> {
    const message = this.#sent.get(normalizeId(id));
    if (!message) throw option.invalidOptions("redeliver", `no event ${quote(id)} was published`);
    await this.#send(message);
  }

  /** Resolves when every message has met its fate or waits in a delay queue or for a limit. */
  async runUntilIdle(): Promise<void> {
    do await this.#pace.untilIdle();
    while (await this.#store.relayTo(this.broker));
  }

  /**
   * Lets `ms` of virtual time pass, running until idle before, between and after. Handlers take no
   * virtual time unless `whileRunning` is true, which is how to make one time out. Default: false.
   */
  async advance(ms: number, options: { whileRunning?: boolean } = {}): Promise<void> {
    const { whileRunning } = option.parseOptions("advance", advanceOptions, { ...options, ms });
    await this.#pace.pass(ms, () =>
      whileRunning ? this.#pace.untilAnswered() : this.runUntilIdle(),
    );
  }

  /** Pauses a queue as `oncehop pause` does, so that the pause outlasts a restart. */
  async pause(queue: string): Promise<void> {
    await pauseQueue(this.#store.shared, queue);
    await this.#pace.untilAnswered();
  }

  /** Ends a pause, or a `RetryLater` for the whole queue, as `oncehop resume` does. */
  async resume(queue: string): Promise<void> {
    await resumeQueue(this.#store.shared, queue);
    await this.#pace.untilAnswered();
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

  /** The events of one kind that the code under test has published, oldest first. */
  published<Output>(event: EventDefinition<unknown, Output>): Promise<PublishedEvent<Output>[]> {
    const isOfKind = ({ type, exchange }: Message): boolean =>
      type === event.name && exchange === (event.exchange?.name ?? "");
    return Promise.all(
      this.#published.filter(isOfKind).map(async (message) => {
        const { routingKey, headers, correlationId } = message;
        return { ...(await readEvent(event, message)), routingKey, headers, correlationId };
      }),
    );
  }

  /** Stops the worker, aborting any handler that is still running. Its message is put back. */
  stop(): Promise<void> {
    return this.#pace.shutDown(Promise.all(this.#workers.splice(0).map((each) => each.stop())));
  }

  #send(message: Message): Promise<void> {
    if (message.messageId) this.#sent.set(normalizeId(message.messageId), message);
    return this.#memory.publish(message as OutgoingMessage);
  }

  #reportsOf<Type extends Report["type"]>(type: Type): ReportsOf<Type> {
    return this.reports.filter((report) => report.type === type) as ReportsOf<Type>;
  }
}

function asOwner(consumer: Consumer<never>): Consumer<never> {
  return { ...consumer, declare: "all" };
}
