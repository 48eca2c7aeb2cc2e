import { Buffer } from "node:buffer";
import { RECORD_NOTE } from "../cache/keys.ts";
import type { Records } from "../../application/ports/records.ts";
import type { Database } from "./database.ts";
import { bytesLiteral, DURABLE, fromNow, keyBytes } from "./sql.ts";

/**
 * Records are rows of the notes table. Every format has that table, so the command can pause a queue
 * without upgrading the tables under running workers.
 */
export function postgresRecords(database: Database, ready: () => Promise<void>): Records {
  const table = `${database.schema}.notes`;
  const name = bytesLiteral(Buffer.from(RECORD_NOTE));
  const query: Database["query"] = (text, values) => database.queryOrCreate(ready, text, values);
  return {
    async read(key) {
      const [row] = await query(
        `SELECT value, floor(extract(epoch FROM now()) * 1000) AS now_ms
         FROM (SELECT) AS one LEFT JOIN ${table} ON key = $1 AND name = ${name} AND expires_at > now()`,
        [keyBytes(key)],
      );
      return { text: (row!.value as Buffer | null)?.toString(), now: Number(row!.now_ms) };
    },
    async swap(key, expected, text, ttlMs) {
      const [where, value] = [keyBytes(key), Buffer.from(text)].map(bytesLiteral);
      const write =
        expected === undefined
          ? `INSERT INTO ${table} VALUES (${where}, ${name}, ${value}, ${fromNow(ttlMs)})
             ON CONFLICT (key, name) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at
             WHERE notes.expires_at <= now()`
          : `UPDATE ${table} SET value = ${value}, expires_at = ${fromNow(ttlMs)}
             WHERE key = ${where} AND name = ${name} AND expires_at > now()
               AND value = ${bytesLiteral(Buffer.from(expected))}`;
      // At a stricter level, the loser of a race would get an error in place of no rows.
      const rows = await query(
        `BEGIN ISOLATION LEVEL READ COMMITTED; ${write} RETURNING ${DURABLE}; COMMIT`,
      );
      return rows.length > 0;
    },
  };
}
