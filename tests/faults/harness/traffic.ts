import { setTimeout as sleep } from "node:timers/promises";
import { createPublisher, defineEvent } from "../../../src/index.ts";
import { ALWAYS, choreEvent } from "./chore.ts";

const MAX_UNCONFIRMED = 200;

/** The refusals after which a producer is told to publish again with the same id. */
const TRY_AGAIN = ["UNCONFIRMED", "UNROUTABLE", "QUEUE_FULL"];

/** Publishes numbered events, and remembers which of them the broker confirmed. */
export class Traffic {
  /** By number, which is also the event's id. */
  readonly chores: any[] = [];
  readonly confirmed = new Set<string>();
  duplicates = 0;
  /** If set, the mix is spread over this many keys, and none of it always throws. */
  keys = 0;
  readonly #publisher;
  readonly #random;
  readonly #unconfirmed = new Set<Promise<void>>();
  #flowing = false;
  #failure: Error | undefined;

  constructor(broker, queue, random) {
    this.#publisher = createPublisher(broker, choreEvent(queue, defineEvent));
    this.#random = random;
  }

  /** Sends `count` events, and gives their ids once confirmed. Default: the mix, with duplicates. */
  async send(count, chore?) {
    const ids: string[] = [];
    while (ids.length < count) {
      while (this.#unconfirmed.size >= MAX_UNCONFIRMED) await sleep(1);
      ids.push(this.#sendOne(chore));
    }
    await this.#allConfirmed();
    return ids;
  }

  /** Publishes these events once more. */
  async repeat(ids) {
    for (const id of ids) this.#duplicate(id);
    await this.#allConfirmed();
  }

  /** Sends the mix in the background until `stop`. It does not make up for time spent waiting. */
  flow(perSecond = 200) {
    this.#flowing = true;
    const pour = () => {
      if (!this.#flowing) return;
      const room = MAX_UNCONFIRMED - this.#unconfirmed.size;
      for (let i = 0; i < Math.min(perSecond / 20, room); i++) this.#sendOne();
      setTimeout(pour, 50).unref();
    };
    pour();
  }

  async stop() {
    this.#flowing = false;
    await this.#allConfirmed();
  }

  #sendOne(chore?) {
    const { below, chance } = this.#random;
    const n = this.chores.length;
    this.chores.push(chore ?? this.#mixed());
    this.#publish(String(n));
    // One kind of duplicate races its original, and the other comes after it.
    if (!chore && chance(0.05)) this.#duplicate(String(n));
    if (!chore && chance(0.05)) this.#duplicate(String(Math.max(0, n - below(500))));
    return String(n);
  }

  #mixed() {
    const { below, chance } = this.#random;
    const throws = chance(0.001) && !this.keys ? ALWAYS : chance(0.02) ? 1 : 0;
    const key = this.keys ? `key ${below(this.keys)}` : undefined;
    return { key, throws, ms: chance(0.02) ? below(300) : below(10), heeds: chance(0.5) };
  }

  #duplicate(id) {
    this.duplicates++;
    this.#publish(id);
  }

  #publish(id) {
    const publishing = this.#insist(id)
      .catch((error) => void (this.#failure ??= error))
      .finally(() => this.#unconfirmed.delete(publishing));
    this.#unconfirmed.add(publishing);
  }

  async #insist(id) {
    for (;;) {
      try {
        await this.#publisher.publish(this.chores[id], { id });
        return void this.confirmed.add(id);
      } catch (error: any) {
        if (!TRY_AGAIN.includes(error.code)) throw error;
        await sleep(100);
      }
    }
  }

  async #allConfirmed() {
    await Promise.all(this.#unconfirmed);
    if (this.#failure) throw this.#failure;
  }
}
