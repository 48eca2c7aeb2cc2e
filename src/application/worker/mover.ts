import type { Consumer } from "../consumer/consumer.ts";
import { delayQueue, parkingQueue } from "../consumer/topology.ts";
import { truncate } from "../error-text.ts";
import { hasCode } from "../errors.ts";
import { HEADER, headerWeight, OUR_HEADER_PREFIX } from "../headers.ts";
import type { Outage } from "../outage.ts";
import type { Delivery, HeaderChanges } from "../ports/broker.ts";
import type { Fate } from "../ports/observer.ts";
import { parkedHeaders, type Parking, retryHeaders } from "./copy-headers.ts";
import type { History } from "./history.ts";
import type { Runtime } from "./runtime.ts";

type Move = Extract<Fate, { type: "retried" | "postponed" | "parked" }>;
type Identity = Pick<Parking, "eventId" | "storeKey">;

/** Moves a message to a delay queue or to parking: a confirmed copy first, the ack after. */
export class Mover {
  readonly #consumer: Consumer;
  readonly #runtime: Runtime;
  readonly #outage: Outage;
  readonly #redeclare: () => Promise<void>;

  constructor(
    consumer: Consumer,
    runtime: Runtime,
    outage: Outage,
    redeclare: () => Promise<void>,
  ) {
    this.#consumer = consumer;
    this.#runtime = runtime;
    this.#outage = outage;
    this.#redeclare = redeclare;
  }

  /** Resolves to the fate that the message really met. Never rejects. */
  async move(delivery: Delivery, history: History, fate: Move, identity: Identity): Promise<Fate> {
    if (!delivery.live) return { type: "abandoned" };
    const { queue, declare } = this.#consumer;
    try {
      if (fate.type === "parked") {
        const headers = parkedHeaders(history, { ...fate, ...identity });
        await this.#copy(delivery, parkingQueue(queue), headers);
      } else {
        const headers = retryHeaders(history, fate, this.#runtime.clock.epochMs());
        await this.#copy(delivery, delayQueue(this.#consumer, fate.delayMs), headers);
      }
      delivery.ack();
      return fate;
    } catch (error) {
      if (!hasCode(error, "TOO_LARGE") || !delivery.live) return { type: "abandoned" };
      const parked = fate.type === "parked" ? fate : ({ reason: "invalid", error } as const);
      if (declare === "all") {
        // Our own dead-letter route needs no copy, so it parks the message whole.
        delivery.reject();
        return { ...parked, type: "parked" };
      }
      const headers = parkedHeaders(history, { ...parked, ...identity });
      const moved = await this.#parkLightened(delivery, headers);
      return moved ? { ...parked, type: "parked" } : { type: "abandoned" };
    }
  }

  #copy(delivery: Delivery, queue: string, headers: HeaderChanges): Promise<void> {
    return this.#outage.retry(
      () => this.#copyOrRepair(delivery, queue, headers),
      (error) => hasCode(error, "TOO_LARGE") || this.#isHopeless(delivery),
    );
  }

  async #copyOrRepair(delivery: Delivery, queue: string, headers: HeaderChanges): Promise<void> {
    try {
      await delivery.copyTo(queue, headers);
    } catch (error) {
      if (hasCode(error, "UNROUTABLE")) await this.#redeclare();
      throw error;
    }
  }

  /** Someone else's dead-letter route may lead nowhere, so shed the largest headers instead. */
  async #parkLightened(delivery: Delivery, headers: HeaderChanges): Promise<boolean> {
    const heaviestFirst = Object.entries(delivery.headers)
      .filter(([name]) => !name.startsWith(OUR_HEADER_PREFIX))
      .sort(([, a], [, b]) => headerWeight(b) - headerWeight(a))
      .map(([name]) => name);
    const queue = parkingQueue(this.#consumer.queue);

    const copyWithout = async (count: number): Promise<void> => {
      const dropped = heaviestFirst.slice(0, count);
      try {
        await this.#copyOrRepair(delivery, queue, {
          ...headers,
          ...Object.fromEntries(dropped.map((name) => [name, undefined])),
          [HEADER.droppedHeaders]: truncate(dropped.join(", "), 1000),
        });
      } catch (error) {
        if (!hasCode(error, "TOO_LARGE") || count >= heaviestFirst.length) throw error;
        await copyWithout(count * 2);
      }
    };

    try {
      await this.#outage.retry(
        () => copyWithout(1),
        () => this.#isHopeless(delivery),
      );
    } catch {
      return false;
    }
    delivery.ack();
    return true;
  }

  #isHopeless(delivery: Delivery): boolean {
    return !delivery.live || this.#runtime.phase === "over";
  }
}
