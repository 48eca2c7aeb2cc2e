import { Buffer } from "node:buffer";
import type { Notes } from "../../application/ports/store.ts";
import type { Database } from "./database.ts";
import { DURABLE, fromNow, keyBytes } from "./sql.ts";

/** Notes are written outside the claim's transaction, so that they outlive its rollback. */
export function postgresNotes(database: Database, ready: () => Promise<void>): Notes {
  const table = `${database.schema}.notes`;
  const query: Database["query"] = (text, values) =>
    ready().then(() => database.query(text, values));
  return {
    async get(key, name) {
      const text = `SELECT value FROM ${table} WHERE key = $1 AND name = $2 AND expires_at > now()`;
      const [row] = await database.queryOrCreate(ready, text, [keyBytes(key), Buffer.from(name)]);
      return (row?.value as Buffer | undefined)?.toString();
    },
    async set(key, name, text, ttlMs) {
      await query(
        `INSERT INTO ${table} VALUES ($1, $2, $3, ${fromNow(ttlMs)}) ON CONFLICT (key, name)
         DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at
         RETURNING ${DURABLE}`,
        [keyBytes(key), Buffer.from(name), Buffer.from(text)],
      );
    },
    async delete(key, names) {
      await query(`DELETE FROM ${table} WHERE key = $1 AND name = ANY ($2::bytea[])`, [
        keyBytes(key),
        names.map((name) => Buffer.from(name)),
      ]);
    },
  };
}
