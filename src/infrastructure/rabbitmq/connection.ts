import type { AMQPChannel } from "@cloudamqp/amqp-client";
import { ignore } from "../../application/errors.ts";
import { within } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";
import type { Endpoint } from "./endpoint.ts";
import { BrokerFailure } from "./failure.ts";
import { Client } from "./wire/client.ts";
import { type ChannelListener, Inbound } from "./wire/inbound.ts";

// The client library has no timeouts, so every wait here has a deadline.
const CONNECT_TIMEOUT_MS = 5000;
const CALL_TIMEOUT_MS = 20_000;
export const CLOSE_TIMEOUT_MS = 2000;

/** Something that ends once, and whose pending waits all end with it. */
class Mortal {
  /** Why it ended, once it has. */
  failure: BrokerFailure | undefined;
  readonly #mourners = new Set<(failure: BrokerFailure) => void>();

  /** Returns a function that takes the listener off again. */
  onEnd(listener: (failure: BrokerFailure) => void): () => void {
    if (this.failure) listener(this.failure);
    else this.#mourners.add(listener);
    return () => this.#mourners.delete(listener);
  }

  protected die(failure: BrokerFailure): void {
    if (this.failure) return;
    this.failure = failure;
    for (const listener of this.#mourners) listener(failure);
    this.#mourners.clear();
  }

  /** Waits for one of the library's calls. If it fails or takes `ms`, `abort` must end this. */
  protected outlive<T>(call: Promise<T>, ms: number, abort: (cause: unknown) => void): Promise<T> {
    return new Promise((resolve, reject) => {
      const deadline = systemClock.after(ms, () => abort(new Error(`no answer in ${ms} ms`)));
      const forget = this.onEnd((failure) => {
        deadline.cancel();
        reject(failure);
      });
      call.then((value) => {
        deadline.cancel();
        forget();
        resolve(value);
      }, abort);
    });
  }
}

/** One AMQP connection, from its handshake to its end. */
export class Connection extends Mortal {
  readonly client: Client;
  readonly address: string;
  readonly #unblockListeners = new Set<() => void>();

  constructor(endpoint: Endpoint, name: string) {
    super();
    this.address = endpoint.address;
    this.client = new Client(endpoint, name, (cause) => {
      this.die(new BrokerFailure(this.address, cause));
    });
    this.client.onunblocked = () => this.#unblockListeners.forEach((listener) => listener());
  }

  /** Calls `listener` each time a resource alarm ends. Returns a function that takes it off. */
  onUnblocked(listener: () => void): () => void {
    this.#unblockListeners.add(listener);
    return () => this.#unblockListeners.delete(listener);
  }

  open(): Promise<void> {
    return this.outlive(this.client.open(), CONNECT_TIMEOUT_MS, this.destroy);
  }

  async openChannel(): Promise<Channel> {
    const opening = this.client.channel();
    return new Channel(this, await this.outlive(opening, CALL_TIMEOUT_MS, this.destroy));
  }

  async close(): Promise<void> {
    // A blocked connection's goodbye would never be read.
    if (!this.failure && !this.client.blocked) {
      await this.outlive(this.client.close(), CLOSE_TIMEOUT_MS, this.destroy).catch(ignore);
    }
    this.destroy(new Error("the connection was closed"));
  }

  readonly destroy = (cause: unknown): void => this.client.end(cause);
}

/** One AMQP channel. It ends with its connection, or when the broker refuses something on it. */
export class Channel extends Mortal {
  readonly connection: Connection;
  readonly id: number;
  readonly #raw: AMQPChannel;
  readonly #inbound = new Inbound();

  constructor(connection: Connection, raw: AMQPChannel) {
    super();
    this.connection = connection;
    this.id = raw.id;
    this.#raw = raw;
    connection.client.inbound[raw.id] = this.#inbound;
    raw.onerror = (reason) => this.#end(reason);
    this.onEnd(connection.onEnd((failure) => this.die(failure)));
  }

  listen(listener: ChannelListener): void {
    this.#inbound.listener = listener;
  }

  /** Makes one request. Rejects with a {@link BrokerFailure}, after which the channel is gone. */
  call<T>(request: (channel: AMQPChannel) => Promise<T>): Promise<T> {
    if (this.failure) return Promise.reject(this.failure);
    return this.outlive(request(this.#raw), CALL_TIMEOUT_MS, (cause) => {
      if (!this.failure) this.connection.destroy(cause);
    });
  }

  /** Sends something that the broker does not answer. */
  tell(request: (channel: AMQPChannel) => Promise<void>): void {
    if (!this.failure) request(this.#raw).catch(ignore);
  }

  async close(): Promise<void> {
    if (this.failure) return;
    const closing = this.#raw.close().catch(ignore);
    this.#end("the channel was closed");
    await within(systemClock, CLOSE_TIMEOUT_MS, closing, ignore);
  }

  #end(reason: string): void {
    this.#inbound.listener = {};
    this.die(new BrokerFailure(this.connection.address, reason));
  }
}
