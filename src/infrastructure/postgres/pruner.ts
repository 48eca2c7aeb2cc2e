import { ignore } from "../../application/errors.ts";
import type { Database } from "./database.ts";

const EVERY_MS = 60_000;
const BATCH_ROWS = 1000;

/** Deletes expired rows now and then, in batches short enough to hold nobody up. */
export class Pruner {
  readonly #database: Database;
  #dueAt = 0;
  #running: Promise<void> | undefined;
  #stopped = false;

  constructor(database: Database) {
    this.#database = database;
  }

  /** Called as the store is used, so that it needs no timer. A failure leaves more for next time. */
  pruneIfDue(): void {
    if (this.#running || performance.now() < this.#dueAt) return;
    this.#dueAt = performance.now() + EVERY_MS;
    this.#running = this.#prune()
      .catch(ignore)
      .then(() => (this.#running = undefined));
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    await this.#running;
  }

  async #prune(): Promise<void> {
    for (const name of ["done", "notes"]) {
      const table = `${this.#database.schema}.${name}`;
      for (let deleted = BATCH_ROWS; deleted === BATCH_ROWS && !this.#stopped;) {
        const rows = await this.#database.query(`
          DELETE FROM ${table} WHERE ctid = ANY (ARRAY (
            SELECT ctid FROM ${table} WHERE expires_at < now()
            ORDER BY expires_at LIMIT ${BATCH_ROWS} FOR UPDATE SKIP LOCKED
          )) RETURNING 1`);
        deleted = rows.length;
      }
    }
  }
}
