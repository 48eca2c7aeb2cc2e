import { parseTimestamp } from "../../application/events/timestamp.ts";
import {
  type Delivery,
  type HeaderChanges,
  type Headers,
  NO_HEADERS,
} from "../../application/ports/broker.ts";
import type { Acks } from "./acks.ts";
import type { Channel } from "./connection.ts";
import type { Sender } from "./sender.ts";
import { readShortText, readU64 } from "./wire/bytes.ts";
import { readTable } from "./wire/field-table.ts";
import type { Incoming } from "./wire/inbound.ts";
import { copyProperties, findProperty, PROPERTY } from "./wire/properties.ts";

/** What a subscription's deliveries share. */
export interface Origin {
  readonly channel: Channel;
  readonly acks: Acks;
  readonly sender: Sender;
}

/** A delivery that decodes each property only when it is asked for. */
export class RabbitDelivery implements Delivery {
  readonly body: Uint8Array;
  readonly exchange: string;
  readonly routingKey: string;
  readonly redelivered: boolean;
  readonly #message: Incoming;
  readonly #origin: Origin;
  #headers: Headers | undefined;

  constructor(message: Incoming, origin: Origin) {
    this.body = message.body;
    this.exchange = message.exchange;
    this.routingKey = message.routingKey;
    this.redelivered = message.redelivered;
    this.#message = message;
    this.#origin = origin;
  }

  get headers(): Headers {
    const at = this.#find(PROPERTY.headers);
    if (at === undefined) return NO_HEADERS;
    return (this.#headers ??= readTable(this.#message.properties, at));
  }

  get messageId(): string | undefined {
    return this.#text(PROPERTY.messageId);
  }

  get type(): string | undefined {
    return this.#text(PROPERTY.type);
  }

  get contentType(): string | undefined {
    return this.#text(PROPERTY.contentType);
  }

  get contentEncoding(): string | undefined {
    return this.#text(PROPERTY.contentEncoding);
  }

  get correlationId(): string | undefined {
    return this.#text(PROPERTY.correlationId);
  }

  get timestamp(): Date | undefined {
    const at = this.#find(PROPERTY.timestamp);
    return at === undefined ? undefined : parseTimestamp(readU64(this.#message.properties, at));
  }

  get live(): boolean {
    return this.#origin.channel.failure === undefined;
  }

  ack(): void {
    this.#origin.acks.ack(this.#message.tag);
  }

  reject(): void {
    this.#origin.acks.reject(this.#message.tag);
  }

  copyTo(queue: string, changes: HeaderChanges): Promise<void> {
    const properties = copyProperties(this.#message.properties, changes);
    const copy = { exchange: "", routingKey: queue, properties, body: this.body };
    return this.#origin.sender.send(copy, this.messageId);
  }

  #find(flag: number): number | undefined {
    return findProperty(this.#message.properties, flag);
  }

  #text(flag: number): string | undefined {
    const at = this.#find(flag);
    return at === undefined ? undefined : readShortText(this.#message.properties, at);
  }
}
