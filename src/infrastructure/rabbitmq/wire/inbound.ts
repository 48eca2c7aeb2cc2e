import { Buffer } from "node:buffer";
import { afterShortText, readShortText, readU64 } from "./bytes.ts";
import { BASIC, BODY_SIZE_AT, type Content, FRAME, PAYLOAD_AT, PROPERTIES_AT } from "./frames.ts";

/** A delivered or returned message, with its properties still as the broker's bytes. */
export interface Incoming extends Content {
  /** 0 for a returned message. */
  readonly tag: number;
  readonly redelivered: boolean;
}

/** What the broker sends on a channel unasked. */
export interface ChannelListener {
  delivered?(message: Incoming): void;
  returned?(message: Incoming): void;
  confirmed?(tag: number, multiple: boolean, accepted: boolean): void;
  cancelled?(): void;
}

type Assembly = { -readonly [Field in keyof Incoming]: Incoming[Field] };

const EMPTY = Buffer.alloc(0);

/**
 * Reads one channel's messages and confirms. The client library would decode every property, with
 * loss, and would throw on some; a faithful copy needs the bytes.
 */
export class Inbound {
  listener: ChannelListener = {};
  #message: Assembly | undefined;
  #bodySize = 0;
  #received = 0;

  /** Answers false for a frame that is the client library's to read. */
  read(bytes: Buffer, start: number, end: number): boolean {
    const at = start + PAYLOAD_AT;
    if (bytes[start] === FRAME.method) return this.#method(bytes, at);
    if (bytes[start] === FRAME.header) {
      this.#bodySize = readU64(bytes, at + BODY_SIZE_AT);
      this.#received = 0;
      this.#message!.properties = bytes.subarray(at + PROPERTIES_AT, end - 1);
    } else {
      this.#addToBody(bytes.subarray(at, end - 1));
    }
    if (this.#received === this.#bodySize) this.#finish();
    return true;
  }

  #method(bytes: Buffer, start: number): boolean {
    const method = bytes.readUInt32BE(start);
    const at = start + 4;
    if (method === BASIC.deliver) {
      const tagAt = afterShortText(bytes, at);
      this.#begin(bytes, tagAt + 9, readU64(bytes, tagAt), bytes[tagAt + 8] === 1);
    } else if (method === BASIC.return) {
      this.#begin(bytes, afterShortText(bytes, at + 2), 0, false);
    } else if (method === BASIC.ack || method === BASIC.nack) {
      const multiple = (bytes[at + 8]! & 1) === 1;
      this.listener.confirmed?.(readU64(bytes, at), multiple, method === BASIC.ack);
    } else if (method === BASIC.cancel) {
      this.listener.cancelled?.();
    } else {
      return false;
    }
    return true;
  }

  #begin(bytes: Buffer, exchangeAt: number, tag: number, redelivered: boolean): void {
    const exchange = readShortText(bytes, exchangeAt);
    const routingKey = readShortText(bytes, afterShortText(bytes, exchangeAt));
    this.#message = { tag, redelivered, exchange, routingKey, properties: EMPTY, body: EMPTY };
  }

  #addToBody(part: Buffer): void {
    const message = this.#message!;
    if (part.length === this.#bodySize) {
      message.body = part;
    } else {
      if (this.#received === 0) message.body = Buffer.allocUnsafe(this.#bodySize);
      message.body.set(part, this.#received);
    }
    this.#received += part.length;
  }

  #finish(): void {
    const message = this.#message!;
    this.#message = undefined;
    if (message.tag === 0) this.listener.returned?.(message);
    else this.listener.delivered?.(message);
  }
}
