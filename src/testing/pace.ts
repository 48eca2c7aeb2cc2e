import { WAIT_MS } from "../application/consumer/topology.ts";
import type { Delivery, Receiver } from "../application/ports/broker.ts";
import type { Alarm, Purpose } from "../application/ports/clock.ts";
import { VirtualClock } from "./virtual-clock.ts";

/** Waits for a turn of the event loop. Not by `setImmediate`, which a runner's fake timers stop. */
async function nextTurn(): Promise<void> {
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
  readonly #unsettled = new Set<Delivery>();
  readonly #waiters: (() => void)[] = [];
  readonly #pending: Record<Purpose, Set<() => void>> = {
    timeout: new Set(),
    flow: new Set(),
    poll: new Set(),
  };
  #hasChanged = false;
  /** Calls to the store that have no answer yet. No virtual time may pass during one. */
  readonly #asking = { claim: 0, other: 0 };

  watch(receive: Receiver): Receiver {
    return (delivery) => {
      this.#unsettled.add(delivery);
      for (const how of ["ack", "reject", "requeue"] as const) {
        const settle = delivery[how].bind(delivery);
        delivery[how] = () => {
          if (this.#unsettled.delete(delivery)) settle();
          this.#wake();
        };
      }
      receive(delivery);
    };
  }

  override after(ms: number, ring: () => void, purpose?: Purpose): Alarm {
    this.#wake();
    if (!purpose) return super.after(ms, ring, purpose);
    const pending = this.#pending[purpose];
    const cancel = (): void => {
      pending.delete(ringNow);
      alarm?.cancel();
      this.#wake();
    };
    const ringNow = (): void => (cancel(), ring());
    // Polls would make a virtual day take many thousands of turns of the event loop.
    const alarm = purpose === "poll" ? undefined : super.after(ms, ringNow, purpose);
    pending.add(ringNow);
    return { cancel };
  }

  /** Says that a record has changed, so that the polls are due. */
  noteChange(): void {
    this.#hasChanged = true;
    this.#wake();
  }

  track<T>(kind: "claim" | "other", call: Promise<T>): Promise<T> {
    this.#asking[kind]++;
    return call.finally(() => (this.#asking[kind]--, this.#wake()));
  }

  /** A claim may be waiting for the connection of a handler that hangs, and is then not waited for. */
  async untilAnswered(): Promise<void> {
    const asking = this.#asking;
    for (
      await nextTurn();
      this.#hasChanged || asking.other > 0 || (asking.claim > 0 && this.#running === 0);
      await nextTurn()
    ) {
      if (this.#hasChanged) this.#poll();
      else await this.#change();
    }
  }

  async untilIdle(): Promise<void> {
    for (await nextTurn(); this.#hasChanged || this.#isBusy; await nextTurn()) {
      const isWorking = this.#running + this.#asking.claim + this.#asking.other > 0;
      if (this.#hasChanged) this.#poll();
      // A duplicate that met its original's lease sleeps briefly before it looks again.
      else if (!isWorking && this.hasPlainAlarmShorterThan(WAIT_MS)) this.step(Infinity);
      else if (!isWorking && this.#pending.flow.size > 0) return;
      // Polling instead would keep the process alive for ever beside a handler that hangs.
      else await this.#change();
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
    for (await this.untilAnswered(); !stopped; await this.untilAnswered())
      this.step(this.now() + WAIT_MS);
  }

  #poll(): void {
    this.#hasChanged = false;
    for (const ring of [...this.#pending.poll]) ring();
  }

  /** Handlers, codecs and schemas that the worker is waiting for. */
  get #running(): number {
    return this.#pending.timeout.size;
  }

  get #isBusy(): boolean {
    return [...this.#unsettled].some(({ live }) => live);
  }

  #change(): Promise<void> {
    return new Promise((resolve) => this.#waiters.push(resolve));
  }

  #wake(): void {
    for (const wake of this.#waiters.splice(0)) wake();
  }
}
