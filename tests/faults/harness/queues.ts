import { AMQPClient } from "@cloudamqp/amqp-client";

/** A look at a consumer's queues that goes around oncehop's adapter, and around any proxy. */
export class Queues {
  readonly main;
  readonly parking;
  readonly delays;
  /** Tried in turn, since a scenario may have halted some. */
  readonly #urls;
  readonly #parked = new Map<string, string>();

  constructor(urls, queue, retryDelaysMs) {
    this.#urls = urls;
    this.main = queue;
    this.parking = `${queue}.parked`;
    this.delays = [...new Set([1000, ...retryDelaysMs])].map((ms) => `${queue}.retry.${ms}`);
  }

  /** How many messages wait in these queues. Those in a worker's hands are not among them. */
  waiting(names = [this.main, ...this.delays]) {
    return this.#withChannel(async (channel) => {
      let count = 0;
      for (const name of names) {
        count += (await channel.queueDeclare(name, { passive: true })).messageCount;
      }
      return count;
    });
  }

  /** Empties the parking queue, and gives the reason of each event that was ever found there. */
  parked() {
    return this.#withChannel(async (channel) => {
      for (let message; (message = await channel.basicGet(this.parking, { noAck: false }));) {
        const { messageId, headers } = message.properties;
        this.#parked.set(messageId, headers?.["x-oncehop-reason"] ?? "dead-lettered");
        await message.ack();
      }
      return this.#parked;
    });
  }

  delete(names = [...this.delays, this.main, this.parking]) {
    return this.#withChannel(async (channel) => {
      for (const name of names) await channel.queueDelete(name);
    });
  }

  async #withChannel(use) {
    const client = await this.#connect();
    client.socket.setNoDelay(true);
    try {
      return await use(await client.channel());
    } finally {
      await client.close();
    }
  }

  async #connect(index = 0): Promise<any> {
    const connecting = new AMQPClient(this.#urls[index]).connect();
    return index + 1 < this.#urls.length
      ? connecting.catch(() => this.#connect(index + 1))
      : connecting;
  }
}
