import { Buffer } from "node:buffer";
import { setImmediate as nextTurn } from "node:timers/promises";
import type { AMQPMessage } from "@cloudamqp/amqp-client";
import { Bag, type InBag } from "../../application/bag.ts";
import { hasCode, ignore, OncehopError } from "../../application/errors.ts";
import { Outage } from "../../application/outage.ts";
import {
  headersTooLargeError,
  queueFullError,
  unroutableError,
} from "../../application/ports/broker-errors.ts";
import type { Alarm } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";
import { maxPropertiesBytes } from "../field-table/headers.ts";
import type { Content } from "./client.ts";
import type { Channel } from "./connection.ts";
import { type BrokerFailure, REPLY } from "./failure.ts";
import type { Link } from "./link.ts";

export interface Outgoing extends Content {
  /** 0 for properties with no headers, which fit any frame. */
  readonly propertiesBytes: number;
}

export interface Publish extends Outgoing, InBag {
  readonly messageId: string | undefined;
  readonly deadline: number;
  body: Uint8Array;
  /** Its place in the order of sending. */
  sequence: number;
  lane: Lane | undefined;
  returned: boolean;
  settled: boolean;
  resolve(): void;
  reject(error: Error): void;
}

type Settle = (publish: Publish, error?: Error) => void;

/** Enough to keep the broker busy. A confirm or a return costs more with each that is outstanding. */
const WINDOW = 2048;
/** A window that stays full this long holds publishes for a stuck queue, and others go past them. */
const STUCK_MS = 500;

/**
 * Publishes in order on a confirm channel. What a lost channel leaves unconfirmed is sent again on the
 * next, before anything newer.
 */
export class Lane {
  readonly #link: Link;
  readonly #outage = new Outage(systemClock);
  readonly #settle: Settle;
  readonly #closing: AbortSignal;
  readonly #divert: ((exchange: string) => Lane) | undefined;
  #waiting = new Set<Publish>();
  readonly #inFlight = new Bag<Publish>();
  #sent = 0;
  #window = WINDOW;
  #stuckAlarm: Alarm | undefined;
  #channel: Channel | undefined;
  #opening = false;
  /** How many publishes must still go one at a time, to find the one that the broker refuses. */
  #goAlone = 0;
  /** The one that has gone alone, until the broker is known to have taken it. */
  #lone: Publish | undefined;
  /**
   * The exchanges that have taken a publish. The first to any other goes by itself, since the channel's
   * end would have the unconfirmed ones around it sent twice.
   */
  readonly #proven = new Set([""]);

  /** `divert` gives another lane for an exchange that is missing or forbidden, and so closes the channel. */
  constructor(
    link: Link,
    settle: Settle,
    closing: AbortSignal,
    divert?: (exchange: string) => Lane,
  ) {
    this.#divert = divert;
    this.#settle = settle;
    this.#link = link;
    this.#closing = closing;
  }

  /** What is holding publishes up, as far as is known. */
  get obstacle(): string {
    const blocked = this.#channel?.connection.client.blocked;
    if (blocked) return `RabbitMQ is blocking publishers: ${blocked}`;
    return (this.#outage.error as Error | undefined)?.message ?? "RabbitMQ did not answer";
  }

  get publishes(): Publish[] {
    return [...this.#inFlight.members, ...this.#waiting];
  }

  get isIdle(): boolean {
    return this.#inFlight.members.length + this.#waiting.size === 0;
  }

  add(publish: Publish): void {
    publish.lane = this;
    if (this.#waiting.size === 0 && this.#channel && this.#hasRoom(this.#channel, publish))
      return this.#send(this.#channel, publish);
    this.#waiting.add(publish);
    this.#pump();
  }

  withdraw(publish: Publish): void {
    this.#waiting.delete(publish);
    if (this.#inFlight.delete(publish)) queueMicrotask(() => this.#pump());
    if (this.#waiting.size === 0) this.#stuckAlarm &&= void this.#stuckAlarm.cancel();
  }

  #pump(): void {
    if (this.#waiting.size === 0) return;
    const channel = this.#channel;
    if (!channel) return void this.#open();
    for (const publish of this.#waiting) {
      if (!this.#hasRoom(channel, publish)) return this.#widenIfStuck();
      this.#waiting.delete(publish);
      this.#send(channel, publish);
    }
  }

  #hasRoom({ connection }: Channel, { exchange }: Publish): boolean {
    // What the window has been widened by is stuck, and is not waited for.
    const limit = this.#proven.has(exchange)
      ? this.#window
      : Math.max(this.#window - WINDOW, 0) + 1;
    return !this.#lone && this.#inFlight.members.length < limit && connection.client.isWritable;
  }

  #widenIfStuck(): void {
    this.#stuckAlarm ??= systemClock.after(STUCK_MS, () => {
      this.#stuckAlarm = undefined;
      this.#window = this.#inFlight.members.length + WINDOW;
      this.#pump();
    });
  }

  #send(channel: Channel, publish: Publish): void {
    const { client } = channel.connection;
    const limit = maxPropertiesBytes(client.frameMax);
    if (publish.propertiesBytes > limit) {
      return this.#settle(
        publish,
        headersTooLargeError(publish.propertiesBytes, limit, publish.messageId),
      );
    }
    publish.returned = false;
    publish.sequence = this.#sent++;
    this.#inFlight.add(publish);
    client.publish(channel.raw, publish).then(
      () => this.#onAnswer(publish, publish.returned ? unroutableError(publish) : undefined),
      (error: Error) => {
        // What a channel's end leaves unconfirmed is sent again.
        if (channel.failure) return;
        const { messageId: id } = publish;
        const isNack = !(error instanceof RangeError);
        this.#onAnswer(
          publish,
          isNack
            ? queueFullError(publish)
            : new OncehopError("INVALID_OPTIONS", `publish: ${error.message}`, { id }),
        );
      },
    );
    if (this.#goAlone > 0 || !this.#proven.has(publish.exchange))
      this.#awaitVerdict(channel, publish);
  }

  /** A refusal ends the channel before it answers anything later. A confirm might never come. */
  #awaitVerdict(channel: Channel, publish: Publish): void {
    this.#lone = publish;
    channel.raw.basicQos(0).then(() => {
      this.#lone = undefined;
      this.#goAlone = Math.max(this.#goAlone - 1, 0);
      this.#proven.add(publish.exchange);
      this.#pump();
    }, ignore);
  }

  #onAnswer(publish: Publish, error: Error | undefined): void {
    this.#inFlight.delete(publish);
    this.#window = Math.min(this.#window, this.#inFlight.members.length + WINDOW);
    this.#stuckAlarm &&= void this.#stuckAlarm.cancel();
    this.#settle(publish, error);
    this.#pump();
  }

  async #open(): Promise<void> {
    if (this.#opening) return;
    this.#opening = true;
    const isFinal = (error: unknown): boolean => !hasCode(error, "UNAVAILABLE");
    try {
      const giveUp = (error: unknown): boolean => isFinal(error) || this.#waiting.size === 0;
      const channel = await this.#outage.retry(() => this.#openChannel(), {
        signal: this.#closing,
        giveUp,
      });
      this.#opening = false;
      this.#use(channel);
    } catch (error) {
      this.#opening = false;
      if (isFinal(error)) this.#refuse([...this.#waiting], error as OncehopError);
    }
    this.#pump();
  }

  async #openChannel(): Promise<Channel> {
    const channel = await (await this.#link.connect()).openChannel();
    await channel.call((raw) => raw.confirmSelect());
    return channel;
  }

  #use(channel: Channel): void {
    this.#channel = channel;
    channel.raw.onReturn = (message) => this.#onReturned(message);
    const stopListening = channel.connection.onWritable(() => this.#pump());
    channel.onEnd((failure) => {
      stopListening();
      this.#channel = undefined;
      this.#opening = true;
      // First the confirms that came just before, and the library's own answer to the channel's end.
      void nextTurn().then(() => this.#afterChannelEnd(failure));
    });
  }

  /**
   * A return precedes its confirm but has no tag, and message ids repeat. So it counts against every
   * publish that it could be. Those have the same key and bytes, and so the same route.
   */
  #onReturned({ exchange, routingKey, body }: AMQPMessage): void {
    for (const publish of this.#inFlight.members) {
      if (publish.returned || publish.routingKey !== routingKey || publish.exchange !== exchange)
        continue;
      publish.returned = Buffer.compare(publish.body, body!) === 0;
    }
  }

  #afterChannelEnd(failure: BrokerFailure): void {
    const unconfirmed = this.#inFlight.members.toSorted((a, b) => a.sequence - b.sequence);
    for (const publish of unconfirmed) this.#inFlight.delete(publish);
    const accused = this.#lone ? [this.#lone] : unconfirmed;
    this.#lone = undefined;
    this.#opening = false;

    const { reply, reason } = failure;
    const isMissing = reply === REPLY.notFound && reason.includes("no exchange");
    const isForbidden = reply === REPLY.accessRefused;
    // The broker does not say which publish it refused. It names the exchange, unless that is too long.
    const sole = accused.length === 1 ? accused[0] : undefined;
    const named = unconfirmed.find(({ exchange }) =>
      reason.includes(`exchange '${exchange || "amq.default"}' in`),
    );
    const exchange = isMissing || isForbidden ? (named ?? sole)?.exchange : undefined;
    const aside = exchange === undefined ? undefined : this.#divert?.(exchange);
    if (isMissing && exchange !== undefined) {
      for (const publish of unconfirmed)
        if (publish.exchange === exchange) this.#settle(publish, unroutableError(publish));
      this.#goAlone = 0;
    } else if (isMissing || isForbidden || reply === REPLY.conflict) {
      if (sole) this.#refuse([sole], failure);
      this.#goAlone = sole || aside ? 0 : accused.length;
    }
    const again = unconfirmed.filter(({ settled }) => !settled);
    this.#waiting = new Set([...again, ...this.#waiting]);
    for (const publish of this.#waiting) {
      if (aside && publish.exchange === exchange && this.#waiting.delete(publish))
        aside.add(publish);
    }
    this.#pump();
  }

  #refuse(publishes: readonly Publish[], cause: OncehopError & { reply?: number }): void {
    const refusal = /message size/.test(cause.message) ? "TOO_LARGE" : "INVALID_OPTIONS";
    const code = cause.reply === REPLY.conflict ? refusal : cause.code;
    for (const publish of publishes) {
      this.#waiting.delete(publish);
      this.#settle(publish, new OncehopError(code, cause.message, { id: publish.messageId }));
    }
  }
}
