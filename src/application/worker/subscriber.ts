import type { Consumer } from "../consumer/consumer.ts";
import { topologyOf } from "../consumer/topology.ts";
import { describeError } from "../error-text.ts";
import { ignore } from "../errors.ts";
import { backoffMs, Outage } from "../outage.ts";
import type { Delivery, Subscription } from "../ports/broker.ts";
import { sleep } from "../ports/clock.ts";
import { Mover } from "./mover.ts";
import { pipeline } from "./pipeline.ts";
import { Runner } from "./runner.ts";
import { givesUp, isStopping, type Runtime } from "./runtime.ts";

/** Keeps one consumer subscribed to its queue, and knows which deliveries are unfinished. */
export class Subscriber {
  readonly #consumer: Consumer;
  readonly #runtime: Runtime;
  readonly #outage: Outage;
  readonly #runner: Runner;
  readonly #process: (delivery: Delivery) => Promise<void>;
  #subscription: Subscription | undefined;
  #declaring: Promise<void> | undefined;
  #unfinished = 0;
  #onDrained: (() => void) | undefined;

  constructor(consumer: Consumer, runtime: Runtime) {
    const dependency = { for: "broker", queue: consumer.queue } as const;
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
    if (error) return `${this.#consumer.queue}: ${describeError(error).message}`;
    return this.#subscription ? undefined : `${this.#consumer.queue}: not consuming`;
  }

  /** Waits for the broker, and declares the topology. */
  prepare(): Promise<void> {
    return this.#outage.retry(() => this.#declare(), givesUp(this.#runtime));
  }

  /** Resolves once consuming. From then on a lost subscription is made again. */
  async subscribe(): Promise<void> {
    const { queue, prefetch } = this.#consumer;
    const { broker, report } = this.#runtime;
    const subscription = await this.#outage.retry(async () => {
      await this.#declare();
      return broker.consume(queue, prefetch, this.#receive);
    }, givesUp(this.#runtime));
    if (isStopping(this.#runtime)) return subscription.close();

    this.#subscription = subscription;
    report({ type: "consuming", queue });
    subscription.lost.then((error) => this.#resubscribe(error)).catch(ignore);
  }

  /** Takes no more deliveries, and resolves when those in hand are finished. */
  async drain(): Promise<void> {
    this.#outage.wake();
    await this.#subscription?.cancel();
    if (this.#unfinished > 0) await new Promise<void>((resolve) => (this.#onDrained = resolve));
  }

  abandon(): void {
    this.#outage.wake();
    this.#runner.abandonAll();
  }

  async close(): Promise<void> {
    await this.#subscription?.close();
  }

  readonly #receive = (delivery: Delivery): void => {
    // One that crossed our cancel on the wire goes back when the subscription closes.
    if (isStopping(this.#runtime)) return;
    this.#unfinished++;
    void this.#process(delivery).then(this.#finished);
  };

  readonly #finished = (): void => {
    if (--this.#unfinished === 0) this.#onDrained?.();
  };

  async #resubscribe(error: Error): Promise<void> {
    this.#subscription = undefined;
    this.#runtime.report({ type: "disconnected", queue: this.#consumer.queue, error });
    await sleep(this.#runtime.clock, backoffMs(0));
    if (!isStopping(this.#runtime)) await this.subscribe();
  }

  /** Many copies find a queue missing at once, and share one repair. */
  #declare(): Promise<void> {
    return (this.#declaring ??= this.#runtime.broker
      .declare(topologyOf(this.#consumer))
      .finally(() => (this.#declaring = undefined)));
  }
}
