import { Buffer } from "node:buffer";
import type { Socket } from "node:net";
import { AMQPClient } from "@cloudamqp/amqp-client";
import { AMQPView } from "@cloudamqp/amqp-client/amqp-view";
import type { Endpoint } from "../endpoint.ts";
import { FRAME, frameReader, HEARTBEAT } from "./frames.ts";
import type { Inbound } from "./inbound.ts";

const WANTED_FRAME_MAX = 2 ** 20;
const TICKS_PER_HEARTBEAT = 4;
/** Joining small pieces costs less than handing each to the socket; with large ones it costs more. */
const MAX_COPIED_BYTES = 2 ** 15;
const SENT = Promise.resolve();

/**
 * The client library, for one connection and never a second: after a reconnect, an ack from the old
 * connection would settle some other message. The library shakes hands, opens channels and
 * declares. This class takes over the socket: framing, joined writes and heartbeats.
 *
 * It leans on protected members, which is why the library's version is pinned.
 */
export class Client extends AMQPClient {
  /** By channel number. */
  readonly inbound: (Inbound | undefined)[] = [];
  readonly #onEnd: (cause: unknown) => void;
  #socket: Socket | undefined;
  #outgoing: Uint8Array[] = [];
  #beforeWrite: (() => void)[] = [];
  #writeIsDue = false;
  #heartbeats: NodeJS.Timeout | undefined;
  #silentTicks = 0;
  #ended = false;

  constructor(endpoint: Endpoint, name: string, onEnd: (cause: unknown) => void) {
    // The library's own URL parsing turns an empty password into "guest" and keeps IPv6 brackets.
    super(endpoint.tls ? "amqps://unused" : "amqp://unused", endpoint.certificates);
    const { host, port, username, password, vhost } = endpoint;
    Object.assign(this, { host, port, username, password, vhost, name });
    this.#onEnd = onEnd;
    // The library takes the lower of our value and the broker's, though the broker's 0 means "any".
    this.#negotiateDownFrom("heartbeat", endpoint.heartbeatSeconds);
    this.#negotiateDownFrom("frameMax", WANTED_FRAME_MAX);
    this.ondisconnect = (error) => this.end(error);
  }

  /** A failure is reported to `onEnd` first, with more detail than this rejects with. */
  async open(): Promise<void> {
    const connected = this.connect();
    const socket = (this.#socket = this.socket!);
    const read = frameReader((bytes, start, end) => this.#onFrame(bytes, start, end));
    socket.setNoDelay(true);
    socket.removeAllListeners("data").on("data", (chunk: Buffer) => {
      this.#silentTicks = 0;
      try {
        read(chunk);
      } catch (error) {
        this.end(error);
      }
    });
    socket.prependListener("error", (error) => this.end(error));
    socket.prependListener("end", () => this.end(new Error("the server closed the connection")));
    socket.prependListener("close", () => this.end(new Error("the connection was closed")));
    await connected;
    socket.setTimeout(0);
    if (!this.#ended) this.#startHeartbeats();
  }

  /** Resolves at once. A write that fails ends the connection, which is where callers hear of it. */
  override send(bytes: Uint8Array): Promise<void> {
    this.write(new Uint8Array(bytes));
    return SENT;
  }

  /** Queues bytes that will not change. All of one event-loop turn go out in one write. */
  readonly write = (bytes: Uint8Array): void => {
    this.#outgoing.push(bytes);
    this.#scheduleWrite();
  };

  /** Calls `collect` just before the next write, so that it can sum up a whole turn. */
  beforeWrite(collect: () => void): void {
    this.#beforeWrite.push(collect);
    this.#scheduleWrite();
  }

  end(cause: unknown): void {
    if (this.#ended) return;
    this.#ended = true;
    clearInterval(this.#heartbeats);
    this.#onEnd(cause);
    this.#flush();
    this.#socket?.destroy();
  }

  protected override closeSocket(): void {
    this.end(new Error("the connection was closed"));
  }

  #onFrame(bytes: Buffer, start: number, end: number): void {
    if (this.#ended || bytes[start] === FRAME.heartbeat) return;
    if (this.inbound[bytes.readUInt16BE(start + 1)]?.read(bytes, start, end)) return;
    this.parseFrames(new AMQPView(bytes.buffer, bytes.byteOffset + start, end - start));
  }

  #scheduleWrite(): void {
    if (this.#writeIsDue) return;
    this.#writeIsDue = true;
    setImmediate(() => this.#flush());
  }

  #flush(): void {
    for (const collect of this.#beforeWrite.splice(0)) collect();
    const outgoing = this.#outgoing;
    this.#outgoing = [];
    this.#writeIsDue = false;
    if (outgoing.length === 0 || !this.#socket?.writable) return;
    if (outgoing.some(({ length }) => length > MAX_COPIED_BYTES)) {
      this.#socket.cork();
      for (const bytes of outgoing) this.#socket.write(bytes);
      this.#socket.uncork();
    } else {
      this.#socket.write(outgoing.length === 1 ? outgoing[0]! : Buffer.concat(outgoing));
    }
  }

  /** Counts ticks, not time, so that our own blocked event loop is not taken for a silent broker. */
  #startHeartbeats(): void {
    const tick = (): void => {
      if (++this.#silentTicks < 2 * TICKS_PER_HEARTBEAT) this.write(HEARTBEAT);
      else this.end(new Error(`no heartbeat for ${2 * this.heartbeat} s`));
    };
    this.#heartbeats = setInterval(tick, (this.heartbeat * 1000) / TICKS_PER_HEARTBEAT);
  }

  #negotiateDownFrom(setting: "heartbeat" | "frameMax", value: number): void {
    Object.defineProperty(this, setting, {
      get: () => value,
      set: (negotiated: number) => (value = negotiated || value),
    });
  }
}
