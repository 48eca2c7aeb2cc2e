import { WAIT_MS } from "../application/consumer/topology.ts";
import type { Delivery, Receiver } from "../application/ports/broker.ts";
import type { Alarm } from "../application/ports/clock.ts";
import type { Observer } from "../application/ports/observer.ts";
import type { Middleware } from "../application/worker/middleware.ts";
import { VirtualClock } from "./virtual-clock.ts";

/** Waits for a turn of the event loop. Not by `setImmediate`, which a runner's fake timers stop. */
export async function nextTurn(): Promise<void> {
  const { port1, port2 } = new MessageChannel();
  await new Promise((resolve) => {
    port1.addEventListener("message", resolve);
    port1.start();
    port2.postMessage(null);
  });
  port1.close();
}

/** A virtual clock that watches a worker, and so knows when to wait for it and when to move on. */
export class Pace extends VirtualClock {
  readonly #running = new Set<unknown>();
  readonly #unsettled = new Set<Delivery>();
  readonly #waiters: (() => void)[] = [];

  readonly middleware: Middleware = (event, _context, next) => {
    this.#running.add(event);
    return next().finally(() => this.#endRun(event));
  };

  // A handler that timed out may never end, so its delivery's report ends its run too.
  readonly observer: Observer = (report) => this.#endRun("event" in report && report.event);

  watch(receive: Receiver): Receiver {
    return (delivery) => {
      this.#unsettled.add(delivery);
      for (const how of ["ack", "reject"] as const) {
        const settle = delivery[how].bind(delivery);
        delivery[how] = () => void (this.#unsettled.delete(delivery) && settle());
      }
      receive(delivery);
    };
  }

  override after(ms: number, ring: () => void): Alarm {
    this.#wake();
    return super.after(ms, ring);
  }

  async untilIdle(): Promise<void> {
    for (await nextTurn(); this.#isBusy; await nextTurn()) {
      // A duplicate that met its original's lease sleeps briefly before it looks again.
      if (this.#running.size === 0 && this.hasAlarmShorterThan(WAIT_MS)) this.step(Infinity);
      // Polling instead would keep the process alive for ever beside a handler that hangs.
      else await new Promise<void>((resolve) => this.#waiters.push(resolve));
    }
  }

  /** Rings each alarm of the next `ms` in turn, and lets `settle` finish before and after each. */
  async pass(ms: number, settle: () => Promise<void>): Promise<void> {
    await settle();
    const end = this.now() + ms;
    while (this.step(end)) await settle();
  }

  /** Moves on until the worker has stopped. */
  async shutDown(stopping: Promise<unknown>): Promise<void> {
    let stopped = false;
    void stopping.then(() => (stopped = true));
    for (await nextTurn(); !stopped; await nextTurn()) this.step(this.now() + WAIT_MS);
  }

  get #isBusy(): boolean {
    return [...this.#unsettled].some(({ live }) => live);
  }

  #endRun(event: unknown): void {
    this.#running.delete(event);
    this.#wake();
  }

  #wake(): void {
    for (const wake of this.#waiters.splice(0)) wake();
  }
}
