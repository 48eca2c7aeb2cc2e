import { ignore } from "../errors.ts";
import type { Delivery, Receiver, Subscription } from "../ports/broker.ts";

/** One subscription, from the asking to its last delivery. It can be retired at any moment. */
export class Feed {
  readonly opened: Promise<Subscription>;
  readonly #process: (delivery: Delivery) => Promise<void>;
  #subscription: Subscription | undefined;
  #unfinished = 0;
  #onDrained: (() => void) | undefined;
  #cancelled: Promise<void> | undefined;
  #retired: Promise<void> | undefined;

  constructor(
    subscribe: (receive: Receiver) => Promise<Subscription>,
    process: (delivery: Delivery) => Promise<void>,
  ) {
    this.#process = process;
    this.opened = subscribe(this.#receive).then((opened) => (this.#subscription = opened));
  }

  get isCancelled(): boolean {
    return this.#cancelled !== undefined;
  }

  /** Takes no more deliveries. */
  cancel(): Promise<void> {
    return (this.#cancelled ??= this.opened.then((opened) => opened.cancel(), ignore));
  }

  /** Cancels, waits for the deliveries in hand to finish, and closes. */
  retire(): Promise<void> {
    return (this.#retired ??= this.cancel().then(async () => {
      if (this.#unfinished > 0) await new Promise<void>((resolve) => (this.#onDrained = resolve));
      await this.close();
    }));
  }

  async close(): Promise<void> {
    await this.#subscription?.close();
  }

  readonly #receive = (delivery: Delivery): void => {
    // One that crossed our cancel on the wire goes back when the subscription closes.
    if (this.#cancelled) return;
    this.#unfinished++;
    void this.#process(delivery).then(this.#finished);
  };

  readonly #finished = (): void => {
    if (--this.#unfinished === 0) this.#onDrained?.();
  };
}
