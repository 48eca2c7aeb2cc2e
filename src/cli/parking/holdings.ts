import { parkingQueue } from "../../application/consumer/topology.ts";
import { quote } from "../../application/error-text.ts";
import type { Delivery, Subscription } from "../../application/ports/broker.ts";
import { freshHeaders, deathIn, readHistory } from "../../application/worker/history.ts";
import type { Context } from "../context.ts";
import { countQueue, countUntil } from "./counts.ts";

interface Holding {
  readonly subscription: Subscription;
  readonly count: number;
  /** The messages themselves, if there was room for them. */
  readonly spares: readonly Delivery[] | undefined;
}

/** How much is kept in memory against a broker that deletes what it is given back. */
const MAX_SPARE_BYTES = 32 * 2 ** 20;

/** The messages that a scan has read and left. The broker holds them, unacknowledged. */
export class Holdings {
  readonly #context: Context;
  readonly #queue: string;
  readonly #holdings: Holding[] = [];
  #bytes = 0;

  constructor(context: Context) {
    this.#context = context;
    this.#queue = parkingQueue(context.consumer.queue);
  }

  /** `bytes` is the size of the whole batch, whose buffers those that are `left` share. */
  async add(subscription: Subscription, left: readonly Delivery[], bytes: number): Promise<void> {
    if (left.length === 0) return subscription.close();
    const spares = (this.#bytes += bytes) <= MAX_SPARE_BYTES ? left : undefined;
    this.#holdings.push({ subscription, count: left.length, spares });
  }

  /** One batch at a time, since a quorum queue keeps messages in the order in which they return. */
  async giveBack(): Promise<void> {
    const { broker, progress } = this.#context;
    let [deleted, restored] = [0, 0];
    for (const { subscription, count, spares } of this.#holdings) {
      const before = await countQueue(broker, this.#queue);
      await subscription.close();
      const expected = before.messages + count;
      const after = await countUntil(
        broker,
        this.#queue,
        // Someone else who has begun to read may have them now.
        ({ messages, consumers }) => messages >= expected || consumers > before.consumers,
      );
      if (after.messages >= expected || after.consumers > before.consumers) continue;
      deleted += expected - after.messages;
      restored += await this.#restore(spares ?? []);
    }
    if (deleted === 0) return;
    const news =
      `${deleted} messages did not return to ${quote(this.#queue)} after being read, and ` +
      `${restored} were put back from memory. Remove the queue's delivery limit, which a policy ` +
      "may set, before reading it again";
    if (restored < deleted) throw new Error(news);
    progress.warn(news);
  }

  /** A delivery limit takes those that have been read most often. A copy starts from zero. */
  async #restore(spares: readonly Delivery[]): Promise<number> {
    const { queue } = this.#context.consumer;
    const reads = ({ headers }: Delivery): number => Number(headers["x-delivery-count"] ?? 0);
    const most = Math.max(...spares.map(reads));
    const copies = spares
      .filter((delivery) => reads(delivery) === most)
      .map((delivery) => {
        // A copy drops the broker's record, and the route in it.
        const route = deathIn(queue, delivery) ? freshHeaders(readHistory(delivery, queue)) : {};
        return delivery.copyTo(this.#queue, route);
      });
    return (await Promise.allSettled(copies)).filter(({ status }) => status === "fulfilled").length;
  }
}
