import { describeError, quote } from "../error-text.ts";
import { ignore } from "../errors.ts";
import { Order } from "../order/order.ts";
import type { ReadingInPlace } from "../order/reading-in-place.ts";
import type { Patience } from "../outage.ts";
import type { Delivery, Subscription } from "../ports/broker.ts";
import { manyWaiters } from "../ports/clock.ts";
import type { DeliveryReport } from "../ports/observer.ts";
import type { Pipeline } from "./pipeline.ts";
import type { ConsumerRuntime } from "./runtime.ts";
import type { Scheduler } from "./scheduler.ts";
import { Window } from "./window.ts";

/** One subscription: passes each delivery to the pipeline, reports its end, and sizes the window. */
export class Intake {
  readonly opened: Promise<Subscription>;
  /** Resolves with the reason once the subscription must be made again. */
  readonly lost: Promise<Error>;
  /** With `orderBy`, from the first delivery on, which shows that this is the active consumer. */
  order: Order | undefined;
  /** Resolves once it is retired, its last delivery has ended, and it is closed. */
  readonly drained: Promise<void>;
  /** Set once the window holds nothing but deliveries that can be neither handled nor moved. */
  blockage: unknown;

  readonly #runtime: ConsumerRuntime;
  readonly #scheduler: Scheduler;
  readonly #pipeline: Pipeline;
  readonly #window: Window;
  readonly #retirement = manyWaiters(new AbortController());
  readonly #newOrder: () => Order;
  #subscription: Subscription | undefined;
  #cancelled: Promise<void> | undefined;
  #onIdle = ignore;
  #unfinished = 0;
  #stuck = 0;

  constructor(
    runtime: ConsumerRuntime,
    scheduler: Scheduler,
    pipeline: Pipeline,
    inPlace: ReadingInPlace,
    giveUp: Patience["giveUp"],
  ) {
    const { broker, brokerOutage, consumer, clock, declare } = runtime;
    this.#runtime = runtime;
    this.#scheduler = scheduler;
    this.#pipeline = pipeline;
    this.#window = new Window(consumer, clock, (hasShrunk) => this.#resize(hasShrunk));
    const consume = async (): Promise<Subscription> => {
      await declare();
      return (this.#subscription = await broker.consume(
        consumer.queue,
        this.#window.size,
        (delivery) => this.#receive(delivery),
      ));
    };
    this.opened = brokerOutage.retry(consume, { signal: this.#retirement.signal, giveUp });
    let onLost: (reason: Error) => void;
    this.lost = new Promise((resolve) => (onLost = resolve));
    this.opened.then(({ lost }) => lost.then(onLost), ignore);
    this.#newOrder = () => new Order(runtime, scheduler.flow, inPlace, onLost);
    this.drained = new Promise<void>((resolve) => (this.#onIdle = resolve)).then(async () => {
      await this.#cancelled;
      await this.order?.close();
      await this.close();
    });
  }

  get isRetired(): boolean {
    return this.#retirement.signal.aborted;
  }

  /** Starts nothing more, and gives back what has not started. Resolves once the broker knows. */
  retire(): Promise<void> {
    if (this.#cancelled) return this.#cancelled;
    // A cancel would let a standby start while our handlers still run. Closing hands over in order.
    const { singleActiveConsumer } = this.#runtime.consumer;
    const cancel = (opened: Subscription): unknown => singleActiveConsumer || opened.cancel();
    this.#cancelled = this.opened.then(cancel).then(ignore, ignore);
    this.#retirement.abort();
    this.#window.close();
    this.order?.end();
    this.#scheduler.dismiss();
    if (this.#unfinished === 0) this.#onIdle();
    return this.#cancelled;
  }

  async close(): Promise<void> {
    await this.#subscription?.close();
  }

  #receive(delivery: Delivery): void {
    // One that comes now goes back when the subscription closes.
    if (this.isRetired) return;
    if (!this.#window.take(delivery.body.length)) return delivery.requeue();
    this.#unfinished++;
    if (this.#runtime.consumer.orderBy) this.order ??= this.#newOrder();
    this.#pipeline(delivery, this.#retirement.signal, this.order).then(
      (report) => this.#end(delivery, report),
      (error: unknown) => {
        const unread = { eventId: undefined, event: undefined, attempt: 1, handlerMs: undefined };
        const { queue } = this.#runtime.consumer;
        this.#end(delivery, { queue, ...unread, type: "abandoned", error });
      },
    );
  }

  #end(delivery: Delivery, report: DeliveryReport): void {
    const isAbandoned = report.type === "abandoned";
    this.#runtime.report(report);
    const showsPace = !isAbandoned && !this.isRetired;
    this.#window.release(delivery.body.length, showsPace, !this.#scheduler.flow.isThrottled);
    if (isAbandoned && delivery.live) {
      if (report.error !== undefined) this.#setAside(report.error);
      else if (!this.order) this.#giveBack(delivery);
    }
    if (--this.#unfinished === 0 && this.isRetired) this.#onIdle();
  }

  /** With a single active consumer, what waits at the end goes back in order when the subscription closes. */
  #giveBack(delivery: Delivery): void {
    if (!this.isRetired) delivery.requeue();
    else if (!this.#runtime.consumer.singleActiveConsumer)
      void this.#cancelled!.then(() => delivery.requeue());
  }

  /** A message that cannot be settled stays unacknowledged, since given back it would come at once. */
  #setAside(error: unknown): void {
    const { consumer, report } = this.#runtime;
    const message = `a message stays in ${quote(consumer.queue)} until the subscription ends: ${describeError(error).message}`;
    report({ type: "warning", message });
    // A new window does not count what the old one holds. But it would hand a single consumer's place on.
    if (!consumer.singleActiveConsumer) void this.#resize(false);
    else if (++this.#stuck >= this.#window.size) this.blockage = message;
  }

  async #resize(hasShrunk: boolean): Promise<void> {
    if (this.isRetired) return;
    const resize = (opened: Subscription): Promise<void> => opened.resize(this.#window.size);
    // The first deliveries can come before the broker has said that the subscription is open.
    const resizing = this.#subscription
      ? resize(this.#subscription)
      : this.opened.then(resize, ignore);
    if (hasShrunk) this.#scheduler.dismiss();
    await resizing;
  }
}
