import type { Cluster, Redis } from "ioredis";
import { describeError, reachHint } from "../../application/error-text.ts";
import { ignore, OncehopError } from "../../application/errors.ts";
import { systemClock } from "../../application/system-clock.ts";
import { isTlsRefusal } from "../tls.ts";

export type RedisClient = Redis | Cluster;

/** Runs commands on a client with a deadline, and only while it is connected. */
export class RedisConnection {
  readonly isCluster: boolean;
  readonly #client: RedisClient;
  readonly #owned: boolean;
  readonly #timeoutMs: number;
  readonly #name: string;
  /** Calls that wait for the outcome of the current attempt to connect. */
  readonly #waiting = new Set<() => void>();
  #lastError: unknown;
  #wrongDatabase = false;
  #closed = false;

  constructor(client: RedisClient, owned: boolean, timeoutMs: number) {
    const { host, port, sentinels } = (client as Redis).options;
    this.isCluster = client.isCluster;
    this.#client = client;
    this.#owned = owned;
    this.#timeoutMs = timeoutMs;
    this.#name = client.isCluster || sentinels ? "Redis" : `Redis at ${host}:${port}`;
    this.#listen("on");
  }

  /** Rejects with `ACCESS_REFUSED` or `INVALID_OPTIONS` if a person must act, else `UNAVAILABLE`. */
  run<T>(command: (client: RedisClient) => Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const fail = (cause: unknown): void => {
        deadline.cancel();
        this.#waiting.delete(send);
        reject(this.#explain(cause));
      };
      const send = (): void => {
        if (this.#closed || this.#wrongDatabase || this.#client.status !== "ready") {
          return fail(this.#lastError ?? "not connected");
        }
        command(this.#client).then((reply) => {
          deadline.cancel();
          resolve(reply);
        }, fail);
      };
      const deadline = systemClock.after(this.#timeoutMs, () => {
        fail(this.#lastError ?? `no answer in ${this.#timeoutMs} ms`);
      });

      const { status } = this.#client;
      if (this.#closed || status === "ready" || status === "end") return send();
      this.#waiting.add(send);
      if (status === "wait") this.#client.connect().catch(ignore);
    });
  }

  /** Every node that takes writes. */
  primaries(): Redis[] {
    return this.isCluster ? (this.#client as Cluster).nodes("master") : [this.#client as Redis];
  }

  close(): void {
    this.#closed = true;
    this.#wake();
    // Not quit(), which hangs while offline. Every write that matters has had its answer.
    if (this.#owned) this.#client.disconnect();
    else this.#listen("off");
  }

  #listen(switched: "on" | "off"): void {
    const client = this.#client as Redis;
    client[switched]("error", this.#onError);
    client[switched]("connecting", this.#onConnecting);
    client[switched]("ready", this.#onReady);
    client[switched]("close", this.#wake);
  }

  readonly #onConnecting = (): void => {
    this.#lastError = undefined;
    this.#wrongDatabase = false;
  };

  readonly #onError = (error: Error & { command?: { name: string } }): void => {
    // The first error of an attempt is its cause, and those after it are consequences.
    this.#lastError ??= error;
    // ioredis carries on in database 0 when it cannot select the one asked for.
    if (error.command?.name === "select") this.#wrongDatabase = true;
  };

  readonly #onReady = (): void => {
    if (!this.#wrongDatabase) this.#lastError = undefined;
    this.#wake();
  };

  readonly #wake = (): void => {
    const waiting = [...this.#waiting];
    this.#waiting.clear();
    for (const send of waiting) send();
  };

  /** From text alone, with no `cause`: an ioredis error can hold its command, password and all. */
  #explain(cause: unknown): OncehopError {
    if (this.#closed) return new OncehopError("CLOSED", "the store has been closed");
    const lost = cause instanceof Error && cause.name === "MaxRetriesPerRequestError";
    const reason = lost ? (this.#lastError ?? "the connection was lost") : cause;
    const text = describeError(reason).message.replace(/ script: \w+, on @user_script.*/s, "");
    const message = `${this.#name}: ${text.trim()}`;

    if (/WRONGPASS|NOAUTH|NOPERM|invalid password|ACL failure|user executing/.test(text)) {
      const fix = "check the user name, its password and its rights";
      return new OncehopError("ACCESS_REFUSED", `${message} (${fix})`);
    }
    if (isTlsRefusal(reason)) {
      const fix = "check the port and the certificates on both sides";
      return new OncehopError("ACCESS_REFUSED", `${message}; ${fix}`);
    }
    if (this.#wrongDatabase) {
      return new OncehopError("INVALID_OPTIONS", `${message}; choose another database number`);
    }
    if (!this.isCluster && /^(?:MOVED|CROSSSLOT)/.test(text)) {
      const fix = "this is a Redis Cluster, so pass redisStore an ioredis Cluster client";
      return new OncehopError("INVALID_OPTIONS", `${message}; ${fix}`);
    }
    return new OncehopError("UNAVAILABLE", message + reachHint(message));
  }
}
