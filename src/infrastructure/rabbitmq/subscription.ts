import { Buffer } from "node:buffer";
import { quote } from "../../application/error-text.ts";
import { ignore, OncehopError } from "../../application/errors.ts";
import { parseTimestamp } from "../../application/events/timestamp.ts";
import {
  type Delivery,
  type HeaderChanges,
  type Headers,
  NO_HEADERS,
  type Receiver,
  type Subscription,
} from "../../application/ports/broker.ts";
import { readShortText, readU64 } from "../field-table/bytes.ts";
import { readTable } from "../field-table/field-table.ts";
import { Acks } from "./acks.ts";
import type { Delivered } from "./client.ts";
import type { Channel, Connection } from "./connection.ts";
import { type BrokerFailure, REPLY } from "./failure.ts";
import { copyProperties, findProperty, PROPERTY } from "./properties.ts";
import type { Sender } from "./sender.ts";

/** The default priority. It changes nothing on a queue, and a stream refuses it by its type's name. */
const NOT_FOR_STREAMS = { "x-priority": 0 };

/** What a subscription's deliveries share. */
interface Origin {
  readonly channel: Channel;
  readonly acks: Acks;
  readonly sender: Sender;
  requeue(tag: number): void;
}

/** One consumer on a channel of its own, so that its tags and its end are its own too. */
export async function subscribe(
  connection: Connection,
  sender: Sender,
  { queue, prefetch, receive }: { queue: string; prefetch: number; receive: Receiver },
): Promise<Subscription> {
  const channel = await connection.openChannel();
  const acks = new Acks(channel);
  let reportLoss: (reason: Error) => void;
  const lost = new Promise<Error>((resolve) => (reportLoss = resolve));
  const stopWatching = channel.onEnd((failure) => reportLoss(failure));
  let isClosing = false;
  let consumerTag: string | undefined;
  /** Each change to the consumer waits for the one before it. */
  let changed: Promise<unknown>;

  async function consume(window: number): Promise<void> {
    await channel.call((raw) => raw.basicQos(window));
    const consumer = await channel.call((raw) =>
      raw.basicConsume(queue, { noAck: false, args: NOT_FOR_STREAMS }, ignore),
    );
    consumerTag = consumer.tag;
    consumer.wait().catch(() => {
      if (channel.failure) return;
      void close(false);
      const message = "RabbitMQ cancelled the consumer: its queue was deleted, or it timed out";
      reportLoss(new OncehopError("UNAVAILABLE", message));
    });
  }

  /** A prefetch holds only for consumers that start after it is set, so each needs a new one. */
  async function change(window?: number): Promise<void> {
    const tag = consumerTag;
    if (tag === undefined) return;
    consumerTag = undefined;
    await channel.call((raw) => raw.basicCancel(tag));
    if (window !== undefined) await consume(window);
  }

  const inTurn = (window?: number): Promise<void> =>
    (changed = changed.then(() => change(window)).catch(ignore));

  async function close(mayLinger: boolean): Promise<void> {
    isClosing = true;
    stopWatching();
    // A delivery that the broker has taken back must not stay live while the last acks land.
    if (mayLinger) await acks.linger();
    acks.flush();
    await channel.close();
  }

  const origin: Origin = {
    channel,
    acks,
    sender,
    requeue: (tag) => void changed.then(() => acks.reject(tag, true)),
  };
  connection.client.onDelivery(channel.raw, (message) => {
    acks.delivered(message.deliveryTag);
    if (!isClosing && !channel.failure) receive(new RabbitDelivery(message, origin));
  });

  await (changed = consume(prefetch)).catch((failure: BrokerFailure) => {
    if (failure.reply !== REPLY.conflict || !failure.reason.includes("rabbit_stream_queue"))
      throw failure;
    throw new OncehopError(
      "TOPOLOGY_CONFLICT",
      `${quote(queue)} is a stream, whose consumers miss all that is sent while they are away; ` +
        "bind a quorum or classic queue to the same exchange, and consume that",
    );
  });
  return {
    lost,
    resize: inTurn,
    cancel: () => inTurn(),
    close: () => close(true),
    requeueOldest: () => acks.requeueOldest(),
  };
}

/** A delivery that decodes each property only when it is asked for. */
class RabbitDelivery implements Delivery {
  readonly body: Uint8Array;
  readonly exchange: string;
  readonly routingKey: string;
  readonly redelivered: boolean;
  readonly #message: Delivered;
  readonly #origin: Origin;
  #headers: Headers | undefined;

  constructor(message: Delivered, origin: Origin) {
    this.body = Buffer.from(message.body.buffer);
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

  get replyTo(): string | undefined {
    return this.#text(PROPERTY.replyTo);
  }

  get appId(): string | undefined {
    return this.#text(PROPERTY.appId);
  }

  get userId(): string | undefined {
    return this.#text(PROPERTY.userId);
  }

  get priority(): number | undefined {
    const at = this.#find(PROPERTY.priority);
    return at === undefined ? undefined : this.#message.properties[at];
  }

  get expirationMs(): number | undefined {
    const text = this.#text(PROPERTY.expiration);
    return text ? Number(text) : undefined;
  }

  get timestamp(): Date | undefined {
    const at = this.#find(PROPERTY.timestamp);
    return at === undefined ? undefined : parseTimestamp(readU64(this.#message.properties, at));
  }

  get live(): boolean {
    return this.#origin.channel.failure === undefined;
  }

  ack(backlog?: number): void {
    this.#origin.acks.ack(this.#message.deliveryTag, backlog);
  }

  reject(): void {
    this.#origin.acks.reject(this.#message.deliveryTag, false);
  }

  requeue(): void {
    // Only the tag waits for the resize, so that the body can be collected.
    this.#origin.requeue(this.#message.deliveryTag);
  }

  copyTo(queue: string, changes: HeaderChanges, priority = this.priority ?? null): Promise<void> {
    const properties = copyProperties(this.#message.properties, changes, priority);
    const copy = {
      exchange: "",
      routingKey: queue,
      properties,
      body: this.body,
      propertiesBytes: properties.length,
    };
    return this.#origin.sender.send(copy, this.messageId, true);
  }

  #find(flag: number): number | undefined {
    return findProperty(this.#message.properties, flag);
  }

  #text(flag: number): string | undefined {
    const at = this.#find(flag);
    return at === undefined ? undefined : readShortText(this.#message.properties, at);
  }
}
