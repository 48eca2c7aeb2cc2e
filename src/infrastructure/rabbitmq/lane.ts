import { Buffer } from "node:buffer";
import { hasCode, OncehopError } from "../../application/errors.ts";
import { Outage } from "../../application/outage.ts";
import {
  headersTooLargeError,
  queueFullError,
  unroutableError,
} from "../../application/ports/broker-errors.ts";
import { systemClock } from "../../application/system-clock.ts";
import type { Channel } from "./connection.ts";
import { type BrokerFailure, REPLY } from "./failure.ts";
import type { Link } from "./link.ts";
import { type Content, maxPropertiesBytes, writePublish } from "./wire/frames.ts";

export interface Publish extends Content {
  readonly messageId: string | undefined;
  readonly deadline: number;
  returned: boolean;
  settled: boolean;
  settle(error?: Error): void;
}

// Enough to keep the broker busy. More would only sit in the socket's buffer.
const MAX_IN_FLIGHT = 2048;
const MAX_IN_FLIGHT_BYTES = 16 * 2 ** 20;

/**
 * Publishes to one exchange, in order, on a confirm channel. What a lost channel leaves unconfirmed
 * is sent again on the next. A missing exchange closes the channel, which is why each has its own.
 */
export class Lane {
  readonly #link: Link;
  readonly #outage = new Outage(systemClock);
  #waiting = new Set<Publish>();
  readonly #inFlight = new Map<number, Publish>();
  #inFlightBytes = 0;
  #channel: Channel | undefined;
  #opening = false;
  #lastTag = 0;
  /** How many publishes must still go one at a time, to find the one that the broker refuses. */
  #goAlone = 0;

  constructor(link: Link) {
    this.#link = link;
  }

  /** What is holding publishes up, as far as is known. */
  get obstacle(): string {
    const blocked = this.#channel?.connection.client.blocked;
    if (blocked) return `RabbitMQ is blocking publishers: ${blocked}`;
    return (this.#outage.error as Error | undefined)?.message ?? "RabbitMQ did not answer";
  }

  add(publish: Publish): void {
    this.#waiting.add(publish);
    this.#pump();
  }

  withdraw(publish: Publish): void {
    this.#waiting.delete(publish);
  }

  close(): void {
    this.#outage.wake();
  }

  #pump(): void {
    if (this.#waiting.size === 0) return;
    const channel = this.#channel;
    if (!channel) return void this.#open();
    const { client } = channel.connection;
    for (const publish of this.#waiting) {
      if (client.blocked || this.#inFlightBytes >= MAX_IN_FLIGHT_BYTES) return;
      if (this.#inFlight.size >= (this.#goAlone > 0 ? 1 : MAX_IN_FLIGHT)) return;
      this.#waiting.delete(publish);
      const limit = maxPropertiesBytes(client.frameMax);
      if (publish.properties.length > limit) {
        publish.settle(headersTooLargeError(publish.properties.length, limit, publish.messageId));
        continue;
      }
      publish.returned = false;
      this.#inFlight.set(++this.#lastTag, publish);
      this.#inFlightBytes += publish.body.length + publish.properties.length;
      writePublish(channel.id, publish, client.frameMax, client.write);
    }
  }

  async #open(): Promise<void> {
    if (this.#opening) return;
    this.#opening = true;
    const isFinal = (error: unknown): boolean => !hasCode(error, "UNAVAILABLE");
    try {
      const giveUp = (error: unknown): boolean => isFinal(error) || this.#waiting.size === 0;
      this.#use(await this.#outage.retry(() => this.#openChannel(), giveUp));
    } catch (error) {
      if (isFinal(error)) this.#refuse([...this.#waiting], error as OncehopError);
    }
    this.#opening = false;
    this.#pump();
  }

  async #openChannel(): Promise<Channel> {
    const channel = await (await this.#link.connect()).openChannel();
    await channel.call((raw) => raw.confirmSelect());
    return channel;
  }

  #use(channel: Channel): void {
    this.#channel = channel;
    this.#lastTag = 0;
    channel.listen({
      returned: (message) => this.#onReturned(message),
      confirmed: (tag, multiple, accepted) => this.#onConfirmed(tag, multiple, accepted),
    });
    const stopListening = channel.connection.onUnblocked(() => this.#pump());
    channel.onEnd((failure) => {
      stopListening();
      this.#onChannelEnd(failure);
    });
  }

  /**
   * A return precedes its confirm but has no tag, and message ids repeat. So it counts against every
   * publish that it could be. Those have the same key and bytes, and so the same route.
   */
  #onReturned({ routingKey, body }: Content): void {
    for (const publish of this.#inFlight.values()) {
      if (publish.returned || publish.routingKey !== routingKey) continue;
      publish.returned = Buffer.compare(publish.body, body) === 0;
    }
  }

  #onConfirmed(lastTag: number, multiple: boolean, accepted: boolean): void {
    for (const tag of multiple ? this.#inFlight.keys() : [lastTag]) {
      const publish = this.#inFlight.get(tag);
      if (!publish || tag > lastTag) break;
      this.#inFlight.delete(tag);
      this.#inFlightBytes -= publish.body.length + publish.properties.length;
      if (this.#goAlone > 0) this.#goAlone--;
      if (publish.returned) publish.settle(unroutableError(publish));
      else publish.settle(accepted ? undefined : queueFullError(publish));
    }
    this.#pump();
  }

  #onChannelEnd(failure: BrokerFailure): void {
    const unconfirmed = [...this.#inFlight.values()];
    this.#channel = undefined;
    this.#inFlight.clear();
    this.#inFlightBytes = 0;

    const { reply, reason } = failure;
    if (reply === REPLY.notFound && reason.includes("no exchange")) {
      for (const publish of unconfirmed) publish.settle(unroutableError(publish));
    } else if (reply === REPLY.accessRefused || reply === REPLY.conflict) {
      // The broker does not say which publish it refused, unless there was only one.
      if (unconfirmed.length === 1) this.#refuse(unconfirmed, failure);
      this.#goAlone = unconfirmed.length > 1 ? unconfirmed.length : 0;
    }
    const again = unconfirmed.filter(({ settled }) => !settled);
    this.#waiting = new Set([...again, ...this.#waiting]);
    // Not at once: the client library has yet to confirm this channel's end to the broker.
    queueMicrotask(() => this.#pump());
  }

  #refuse(publishes: readonly Publish[], cause: OncehopError & { reply?: number }): void {
    const refusal = /message size/.test(cause.message) ? "TOO_LARGE" : "INVALID_OPTIONS";
    const code = cause.reply === REPLY.conflict ? refusal : cause.code;
    for (const publish of publishes) {
      this.#waiting.delete(publish);
      publish.settle(new OncehopError(code, cause.message, { id: publish.messageId }));
    }
  }
}
