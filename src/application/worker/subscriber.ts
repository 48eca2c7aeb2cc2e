import type { Consumer } from "../consumer/consumer.ts";
import { topologyOf } from "../consumer/topology.ts";
import { describeError } from "../error-text.ts";
import { ignore } from "../errors.ts";
import { backoffMs, Outage } from "../outage.ts";
import type { Delivery, Receiver, Subscription } from "../ports/broker.ts";
import { sleep } from "../ports/clock.ts";
import { Feed } from "./feed.ts";
import { Mover } from "./mover.ts";
import { pipeline } from "./pipeline.ts";
import { Runner } from "./runner.ts";
import { givesUp, isStopping, type Runtime } from "./runtime.ts";

/** Keeps one consumer subscribed to its queue, for as long as it is neither paused nor stopped. */
export class Subscriber {
  readonly queue: string;
  readonly #consumer: Consumer;
  readonly #runtime: Runtime;
  readonly #outage: Outage;
  readonly #runner: Runner;
  readonly #process: (delivery: Delivery) => Promise<void>;
  /** The one being consumed, and earlier ones whose handlers are still running. */
  readonly #feeds = new Set<Feed>();
  #current: Feed | undefined;
  #subscribing: Promise<void> | undefined;
  #declaring: Promise<void> | undefined;
  #paused = false;

  constructor(consumer: Consumer, runtime: Runtime) {
    const dependency = { for: "broker", queue: consumer.queue } as const;
    this.queue = consumer.queue;
    this.#consumer = consumer;
    this.#runtime = runtime;
    this.#outage = new Outage(runtime.clock, {
      down: (error) => runtime.report({ type: "waiting", ...dependency, error }),
      up: () => runtime.report({ type: "recovered", ...dependency }),
    });
    this.#runner = new Runner(consumer, runtime, this.#outage);
    const mover = new Mover(consumer, runtime, this.#outage, () => this.#declare());
    this.#process = pipeline(consumer, runtime, this.#runner, mover);
  }

  /** Why this consumer is not ready, if it is not. */
  get problem(): string | undefined {
    const { error } = this.#outage;
    if (this.#paused) return `${this.queue}: paused`;
    if (error) return `${this.queue}: ${describeError(error).message}`;
    return this.#current ? undefined : `${this.queue}: not consuming`;
  }

  /** Waits for the broker, and declares the topology. */
  prepare(): Promise<void> {
    return this.#outage.retry(() => this.#declare(), givesUp(this.#runtime));
  }

  /** Resolves once consuming, or no longer meant to be. A lost subscription is made again. */
  async subscribe(): Promise<void> {
    while (!this.#current && this.#isWanted()) {
      await (this.#subscribing ??= this.#openFeed().finally(() => (this.#subscribing = undefined)));
    }
  }

  async pause(): Promise<void> {
    if (this.#paused || isStopping(this.#runtime)) return;
    this.#paused = true;
    this.#runtime.report({ type: "paused", queue: this.queue });
    await Promise.all(this.#retireAll().map((feed) => feed.cancel()));
  }

  resume(): Promise<void> {
    this.#paused = false;
    return this.subscribe();
  }

  /** Takes no more deliveries, and resolves when those in hand are finished. */
  async drain(): Promise<void> {
    await Promise.all(this.#retireAll().map((feed) => feed.retire()));
  }

  abandon(): void {
    this.#outage.wake();
    this.#runner.abandonAll();
  }

  /** Gives whatever is still unsettled back to the broker. */
  async close(): Promise<void> {
    await Promise.all([...this.#feeds].map((feed) => feed.close()));
  }

  #isWanted(): boolean {
    return !this.#paused && !isStopping(this.#runtime);
  }

  async #openFeed(): Promise<void> {
    const { queue, prefetch } = this.#consumer;
    const { broker, report } = this.#runtime;
    const consume = (receive: Receiver): Promise<Subscription> =>
      this.#outage.retry(
        () => this.#declare().then(() => broker.consume(queue, prefetch, receive)),
        (error) => feed.isCancelled || givesUp(this.#runtime)(error),
      );
    const feed: Feed = new Feed(consume, this.#process);
    this.#feeds.add(feed);
    try {
      const { lost } = await feed.opened;
      if (feed.isCancelled) return;
      this.#current = feed;
      report({ type: "consuming", queue });
      lost.then((error) => this.#replace(feed, error)).catch(ignore);
    } catch (error) {
      if (!feed.isCancelled) throw error;
    }
  }

  async #replace(feed: Feed, error: Error): Promise<void> {
    if (feed !== this.#current) return;
    this.#retireAll();
    this.#runtime.report({ type: "disconnected", queue: this.queue, error });
    await sleep(this.#runtime.clock, backoffMs(0));
    await this.subscribe();
  }

  #retireAll(): Feed[] {
    this.#current = undefined;
    this.#outage.wake();
    for (const feed of this.#feeds) void feed.retire().then(() => this.#feeds.delete(feed));
    return [...this.#feeds];
  }

  /** Many copies find a queue missing at once, and share one repair. */
  #declare(): Promise<void> {
    return (this.#declaring ??= this.#runtime.broker
      .declare(topologyOf(this.#consumer))
      .finally(() => (this.#declaring = undefined)));
  }
}
