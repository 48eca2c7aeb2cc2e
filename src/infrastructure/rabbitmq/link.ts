import { OncehopError } from "../../application/errors.ts";
import { closedError } from "../../application/ports/broker-errors.ts";
import { Connection } from "./connection.ts";
import type { Endpoint } from "./endpoint.ts";

/** Has a live connection to some node whenever one is asked for and can be had. */
export class Link {
  readonly #endpoints: readonly Endpoint[];
  readonly #name: string;
  #nextEndpoint = 0;
  #connection: Connection | undefined;
  #ready: Promise<Connection> | undefined;
  #dialing = false;
  #closed = false;

  constructor(endpoints: readonly Endpoint[], name: string) {
    this.#endpoints = endpoints;
    this.#name = name;
  }

  /** Tries each node once. Backing off and asking again is the caller's part. */
  connect(): Promise<Connection> {
    if (this.#closed) return Promise.reject(closedError());
    if (!this.#ready || (!this.#dialing && this.#connection?.failure)) this.#ready = this.#dial();
    return this.#ready;
  }

  async close(): Promise<void> {
    this.#closed = true;
    await this.#connection?.close();
  }

  async #dial(): Promise<Connection> {
    this.#dialing = true;
    const failures: OncehopError[] = [];
    try {
      while (failures.length < this.#endpoints.length) {
        const endpoint = this.#endpoints[this.#nextEndpoint++ % this.#endpoints.length]!;
        const connection = (this.#connection = new Connection(endpoint, this.#name));
        try {
          await connection.open();
          return connection;
        } catch (failure) {
          if (this.#closed) throw closedError();
          failures.push(failure as OncehopError);
        }
      }
    } finally {
      this.#dialing = false;
    }
    const refusal = failures.find(({ code }) => code !== "UNAVAILABLE");
    const reasons = failures.map(({ message }) => message).sort();
    throw refusal ?? new OncehopError("UNAVAILABLE", reasons.join("; "));
  }
}
