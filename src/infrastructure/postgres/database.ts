import type { Pool } from "pg";
import { ignore } from "../../application/errors.ts";
import { within } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";
import { Connection, type Row } from "./connection.ts";
import { closedError, explain } from "./errors.ts";

/** The user's pool, with a deadline on every wait: `pg` has none by default. */
export class Database {
  readonly pool: Pool;
  /** In quotes. */
  readonly schema: string;
  /** Whose outbox rows these are. Keys hold the namespace already. */
  readonly namespace: string;
  readonly timeoutMs: number;
  #isClosed = false;

  constructor(pool: Pool, schema: string, namespace: string, timeoutMs: number) {
    this.pool = pool;
    this.schema = schema;
    this.namespace = namespace;
    this.timeoutMs = timeoutMs;
    // With no listener, an idle connection that drops would end the process.
    pool.on("error", ignore);
  }

  /**
   * Runs statements outside any claim, and gives the rows of the last that has any. Rejects with an
   * {@link explain}ed error.
   */
  async query(text: string, values?: unknown[]): Promise<Row[]> {
    const connection = await this.connect();
    try {
      const answers = await connection.run(text, values);
      connection.giveBack();
      return answers.findLast(({ rows }) => rows.length > 0)?.rows ?? [];
    } catch (error) {
      void connection.close();
      throw explain(error);
    }
  }

  /**
   * As `query`, but calls `create` first if the tables are missing. The command uses this, since it
   * must not upgrade the tables under running workers.
   */
  queryOrCreate(create: () => Promise<void>, text: string, values?: unknown[]): Promise<Row[]> {
    return this.query(text, values).catch((error: Error) => {
      if (!error.message.includes("does not exist")) throw error;
      return create().then(() => this.query(text, values));
    });
  }

  async connect(): Promise<Connection> {
    // Whoever is trying a call again must learn that it is over, or the process would never end.
    if (this.#isClosed) throw closedError();
    const asked = this.pool.connect();
    const late = (): Promise<never> => {
      asked.then((client) => client.release(), ignore);
      return Promise.reject(new Error(`after ${this.timeoutMs} ms, the pool gave no connection`));
    };
    try {
      return new Connection(await within(systemClock, this.timeoutMs, asked, late), this.timeoutMs);
    } catch (error) {
      throw explain(error);
    }
  }

  close(): void {
    this.#isClosed = true;
    this.pool.off("error", ignore);
  }
}
