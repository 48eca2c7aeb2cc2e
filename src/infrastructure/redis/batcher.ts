import type { Ticket } from "../../application/ports/store.ts";
import { doneKey, NO_FINGERPRINT, processingKey } from "../cache/keys.ts";
import type { RedisConnection } from "./connection.ts";
import { ANSWER, BATCH_SCRIPT, OPERATION, scriptOf } from "./script.ts";

const runBatch = scriptOf(BATCH_SCRIPT);

// A batch goes before the turn's end once it is as large as what Redis is working on, or Redis and
// we would take turns to be idle. Past the larger size it would save little more.
const MIN_BATCH = 128;
const MAX_BATCH = 256;

interface Call {
  readonly operation: string;
  readonly ticket: Ticket;
  readonly ttlMs: number;
  readonly read: (answer: string) => unknown;
  readonly resolve: (value: never) => void;
  readonly reject: (error: unknown) => void;
}

/** Sends all the operations of one event-loop turn together, as script calls. It never waits for more. */
export class Batcher {
  readonly #connection: RedisConnection;
  #calls: Call[] = [];
  #inFlight = 0;
  /** The server has refused a script over several slots, though the client is a plain one. */
  #hasSlots = false;

  constructor(connection: RedisConnection) {
    this.#connection = connection;
  }

  /** Resolves to what `read` makes of the script's answer. */
  add<T>(
    operation: string,
    ticket: Ticket,
    ttlMs: number,
    read: (answer: string) => T,
  ): Promise<T> {
    return new Promise((resolve, reject) => {
      const count = this.#calls.push({ operation, ticket, ttlMs, read, resolve, reject });
      if (count === 1) setImmediate(this.#flush);
      else if (count >= Math.min(Math.max(this.#inFlight, MIN_BATCH), MAX_BATCH)) this.#flush();
    });
  }

  readonly #flush = (): void => {
    const calls = this.#calls;
    this.#calls = [];
    // A script may touch one slot only, and two events all but never share one.
    if (this.#hasSlots || this.#connection.isCluster) for (const call of calls) this.#send([call]);
    else if (calls.length > 0) this.#send(calls);
  };

  #send(calls: readonly Call[]): void {
    const keys: string[] = [];
    const details: string[] = [];
    let operations = "";
    for (const { operation, ticket, ttlMs } of calls) {
      details.push(ticket.token, String(ttlMs));
      if (operation === OPERATION.complete) details.push(ticket.fingerprint ?? NO_FINGERPRINT);
      keys.push(processingKey(ticket.key), doneKey(ticket.key));
      operations += operation;
    }
    const args = [operations, JSON.stringify(details)];

    this.#inFlight += calls.length;
    this.#connection
      .run((client) => runBatch(client, keys, args))
      .finally(() => (this.#inFlight -= calls.length))
      .then(
        (reply) => {
          const answers = (reply as string).split(",");
          const refusal =
            answers.length > calls.length &&
            this.#connection.explain(answers.slice(calls.length).join());
          calls.forEach(({ read, resolve, reject }, i) =>
            answers[i] === ANSWER.full ? reject(refusal) : resolve(read(answers[i]!) as never),
          );
        },
        (error: Error) => {
          if (calls.length === 1 || !error.message.includes("CROSSSLOT")) {
            return calls.forEach(({ reject }) => reject(error));
          }
          this.#hasSlots = true;
          for (const call of calls) this.#send([call]);
        },
      );
  }
}
