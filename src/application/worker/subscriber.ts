import type { Consumer } from "../consumer/consumer.ts";
import { queuesOf, topologyOf } from "../consumer/topology.ts";
import { describeError } from "../error-text.ts";
import { ignore } from "../errors.ts";
import { ReadingInPlace } from "../order/reading-in-place.ts";
import { backoffMs, Outage, type Patience } from "../outage.ts";
import { sleep } from "../ports/clock.ts";
import type { Health } from "../ports/observer.ts";
import { Intake } from "./intake.ts";
import { type Pipeline, pipeline } from "./pipeline.ts";
import type { ConsumerRuntime, Runtime } from "./runtime.ts";
import { Scheduler } from "./scheduler.ts";

const RENEW_EVERY_MS = 5000;

/** Keeps one consumer subscribed to its queue, for as long as it is neither paused nor stopped. */
export class Subscriber {
  readonly queue: string;
  readonly #runtime: ConsumerRuntime;
  readonly #scheduler: Scheduler;
  readonly #pipeline: Pipeline;
  /** The one being consumed, and earlier ones whose handlers are still running. */
  readonly #intakes = new Set<Intake>();
  readonly #inPlace: ReadingInPlace;
  #current: Intake | undefined;
  #subscribing: Promise<void> | undefined;
  #declaring: Promise<void> | undefined;
  #state: "starting" | "wanted" | "paused" | "stopped" = "starting";
  #isPausedByStore = false;

  constructor(consumer: Consumer, runtime: Runtime) {
    const dependency = { for: "broker", queue: consumer.queue } as const;
    const brokerOutage = new Outage(runtime.clock, {
      down: (error) => runtime.report({ type: "waiting", ...dependency, error }),
      up: () => runtime.report({ type: "recovered", ...dependency }),
    });
    this.queue = consumer.queue;
    this.#runtime = { ...runtime, consumer, brokerOutage, declare: () => this.#declare() };
    this.#scheduler = new Scheduler(this.#runtime, () => this.#followStore());
    this.#inPlace = new ReadingInPlace(this.#runtime, this.#scheduler.flow);
    this.#pipeline = pipeline(this.#runtime, this.#scheduler);
  }

  /** Why this consumer is not ready, if it is not. */
  get problem(): string | undefined {
    const error = this.#runtime.brokerOutage.error ?? this.#current?.blockage;
    if (this.#state === "paused") return `${this.queue}: paused`;
    if (error) return `${this.queue}: ${describeError(error).message}`;
    return this.#current || this.#isPausedByStore ? undefined : `${this.queue}: not consuming`;
  }

  get health(): Health["queues"][number] {
    const state = this.#state === "paused" ? "paused" : this.#scheduler.flow.state;
    const heldKeys = this.#current?.order?.heldKeys ?? 0;
    return { queue: this.queue, consuming: !this.problem && state !== "paused", state, heldKeys };
  }

  /** Waits for the broker, declares the topology, and makes sure that a message could be moved. */
  prepare(patience: Patience): Promise<void> {
    const { broker, brokerOutage } = this.#runtime;
    return brokerOutage.retry(() => this.#declare().then(() => broker.checkCopies?.()), patience);
  }

  /** Learns whether the queue is paused, and then consumes unless it is. */
  async start({ signal, giveUp }: Patience & { signal: AbortSignal }): Promise<void> {
    await this.#scheduler.flow.queue.start(signal);
    if (this.#state === "starting") this.#state = "wanted";
    await this.#subscribe(giveUp);
    void this.#keepQueues(signal);
  }

  /** A queue with no consumer looks unused to a policy. Resolves when `signal` aborts. */
  async #keepQueues(signal: AbortSignal): Promise<void> {
    const { broker, consumer, clock } = this.#runtime;
    if (!broker.renew) return;
    do {
      for (const { name } of queuesOf(consumer)) {
        if (!signal.aborted && !(name === this.queue && this.#current)) await broker.renew(name);
      }
    } while (await sleep(clock, RENEW_EVERY_MS, signal));
  }

  /** Resolves once consuming, or no longer meant to be. A lost subscription is made again. */
  async #subscribe(giveUp?: Patience["giveUp"]): Promise<void> {
    while (!this.#current && this.#state === "wanted" && !this.#isPausedByStore) {
      await (this.#subscribing ??= this.#open(giveUp).finally(
        () => (this.#subscribing = undefined),
      ));
    }
  }

  async pause(): Promise<void> {
    if (this.#state !== "wanted") return;
    this.#state = "paused";
    this.#runtime.report({ type: "paused", queue: this.queue });
    await this.#retireAll();
  }

  resume(): Promise<void> {
    if (this.#state === "paused") this.#state = "wanted";
    return this.#subscribe();
  }

  /** Starts nothing more, and resolves when what is running has finished. */
  async drain(): Promise<void> {
    this.#state = "stopped";
    void this.#retireAll();
    await Promise.all([...this.#intakes].map((intake) => intake.drained));
  }

  /** Gives whatever is still unsettled back to the broker. */
  async close(): Promise<void> {
    await Promise.all([...this.#intakes].map((intake) => intake.close()));
  }

  async #open(giveUp: Patience["giveUp"]): Promise<void> {
    const intake = new Intake(
      this.#runtime,
      this.#scheduler,
      this.#pipeline,
      this.#inPlace,
      giveUp,
    );
    this.#intakes.add(intake);
    void intake.drained.then(() => this.#intakes.delete(intake));
    try {
      await intake.opened;
      if (intake.isRetired) return;
      this.#current = intake;
      this.#runtime.report({ type: "consuming", queue: this.queue });
      intake.lost.then((error) => this.#replace(intake, error)).catch(ignore);
    } catch (error) {
      if (!intake.isRetired) throw error;
    }
  }

  async #replace(intake: Intake, error: Error): Promise<void> {
    if (intake !== this.#current) return;
    void this.#retireAll();
    this.#runtime.report({ type: "disconnected", queue: this.queue, error });
    await sleep(this.#runtime.clock, backoffMs(0));
    await this.#subscribe();
  }

  #followStore(): void {
    if (this.#isPausedByStore === (this.#scheduler.flow.state === "paused")) return;
    this.#isPausedByStore = !this.#isPausedByStore;
    (this.#isPausedByStore ? this.#retireAll() : this.#subscribe()).catch(ignore);
  }

  #retireAll(): Promise<unknown> {
    this.#current = undefined;
    return Promise.all([...this.#intakes].map((intake) => intake.retire()));
  }

  /** Many copies find a queue missing at once, and share one repair. */
  #declare(): Promise<void> {
    const { broker, consumer } = this.#runtime;
    return (this.#declaring ??= broker
      .declare(topologyOf(consumer))
      .finally(() => (this.#declaring = undefined)));
  }
}
