import type { ClientBase, PoolClient } from "pg";
import { refuseInsideStep } from "../../application/effects/inside-step.ts";
import { ignore, OncehopError, PermanentError } from "../../application/errors.ts";
import type { Ticket } from "../../application/ports/store.ts";
import { type Database, discard, type Row, statementErrorCode } from "./database.ts";

/** The handler's side of a claim's transaction. oncehop commits it, with the done marker. */
export type Transaction = Pick<ClientBase, "query">;

const ENDS_TRANSACTION =
  /^(?:\s|--.*\n|\/\*(?:[^*]|\*(?!\/))*\*\/)*(?:BEGIN|START\s+TRANSACTION|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!\s+(?:\w+\s+)?TO\b))\b/i;

/** One pooled connection, from a claim to its end, shared by the store and the handler. */
export class Session {
  readonly tx: Transaction = { query: this.#handlerQuery.bind(this) as Transaction["query"] };
  /** Why the connection broke, if it did. */
  loss: unknown;
  /** The handler's latest failed statement, which is what a rollback is then due to. */
  sqlError: unknown;
  /** Kept here, since an ORM wraps what `tx` throws and a handler may swallow it. */
  misuse: PermanentError | undefined;

  readonly #database: Database;
  readonly #client: PoolClient;
  readonly #ticket: Ticket;
  readonly #onLoss: () => void;
  #onFreed: (() => void) | undefined;
  #pending = 0;
  #sealed = false;

  constructor(
    database: Database,
    client: PoolClient,
    ticket: Ticket,
    listeners: { lost(): void; freed(): void },
  ) {
    this.#database = database;
    this.#client = client;
    this.#ticket = ticket;
    this.#onLoss = () => listeners.lost();
    this.#onFreed = () => listeners.freed();
    client.on("error", this.#lose);
  }

  /** Whether a statement is on its way or running. */
  get busy(): boolean {
    return this.#pending > 0;
  }

  /** Runs statements of the store's own. Any failure but the server's refusal breaks the session. */
  async run(text: string): Promise<Row[]> {
    if (!this.#onFreed) throw this.loss;
    this.#pending++;
    try {
      return await this.#database.run(this.#client, text);
    } catch (error) {
      if (!statementErrorCode(error)) this.#lose(error);
      throw error;
    } finally {
      this.#pending--;
    }
  }

  /** From now on `tx` refuses, so that a late handler cannot reach the connection's next user. */
  seal(): void {
    this.#sealed = true;
  }

  /** Gives the connection back. It must be outside any transaction. */
  free(): void {
    if (!this.#onFreed) return;
    this.#client.off("error", this.#lose);
    this.#client.release();
    this.#freed();
  }

  destroy(): void {
    if (!this.#onFreed) return;
    this.loss ??= new Error("the connection was closed");
    discard(this.#client);
    this.#freed();
  }

  #freed(): void {
    const onFreed = this.#onFreed!;
    this.#onFreed = undefined;
    this.seal();
    onFreed();
  }

  readonly #lose = (error: unknown): void => {
    if (!this.#onFreed) return;
    this.loss = error;
    this.destroy();
    this.#onLoss();
  };

  /** `pg`'s own `query`, in its promise and callback forms. */
  #handlerQuery(query: Query, ...rest: unknown[]): Promise<unknown> | undefined {
    const callback = typeof rest.at(-1) === "function" ? (rest.pop() as Callback) : undefined;
    if (typeof query === "object" && query.submit) throw (this.misuse = cursorError());
    const result = this.#send(query, rest[0] as unknown[] | undefined);
    // Unawaited, it still fails the attempt, at the commit. It need not end the process too.
    result.catch(ignore);
    if (!callback) return result;
    void result.then((answer) => callback(null, answer), callback);
    return undefined;
  }

  async #send(query: Query, values: unknown[] | undefined): Promise<unknown> {
    this.#admit(typeof query === "string" ? query : (query.text ?? ""));
    this.#pending++;
    try {
      const answer = await this.#client.query(query as string, values);
      if ([answer].flat().some(({ command }) => command === "COMMIT"))
        throw (this.misuse = endedError());
      return answer;
    } catch (error) {
      const code = statementErrorCode(error);
      // 25P02 only says that an earlier statement failed.
      if (code && code !== "25P02") this.sqlError = error;
      if (!code && (error as { severity?: string }).severity) this.#lose(error);
      throw error;
    } finally {
      this.#pending--;
    }
  }

  #admit(text: string): void {
    if (this.#sealed) {
      const message = "this run's transaction is over: it ended, timed out or lost its connection";
      throw new OncehopError("ROLLED_BACK", message);
    }
    try {
      refuseInsideStep(this.#ticket, "context.tx");
      if (ENDS_TRANSACTION.test(text)) throw new PermanentError(ONE_TRANSACTION);
    } catch (error) {
      throw (this.misuse = error as PermanentError);
    }
  }
}

type Query = string | { text?: string; submit?: unknown };
type Callback = (error: unknown, answer?: unknown) => void;

const ONE_TRANSACTION =
  "context.tx is already a transaction, which oncehop ends together with the done marker; " +
  "leave out BEGIN, COMMIT and ROLLBACK, or use a savepoint";

export function endedError(): PermanentError {
  return new PermanentError(
    `the handler ended it, and may have committed writes: ${ONE_TRANSACTION}`,
  );
}

function cursorError(): PermanentError {
  return new PermanentError(
    "context.tx takes no cursor or stream object, which would hold up the lease's renewal; " +
      "use DECLARE and FETCH",
  );
}
