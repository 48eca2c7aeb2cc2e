import { Buffer } from "node:buffer";
import type { SortedSets } from "../../application/ports/sorted-sets.ts";
import type { Database } from "./database.ts";
import { bytesLiteral, DURABLE, integerLiteral, keyBytes, lockId } from "./sql.ts";

const literal = (text: string): string => bytesLiteral(Buffer.from(text));

export function postgresSets(database: Database, ready: () => Promise<void>): SortedSets {
  const { schema } = database;
  const table = `${schema}.members`;
  return {
    async range(key, from, limit) {
      const rows = await database
        .query(
          `SELECT name, score, value FROM ${table} WHERE key = $1 AND score >= $2 ORDER BY score LIMIT $3`,
          [keyBytes(key), from, limit],
        )
        // The command reads sets too, and tables of format 1 have none.
        .catch((error: Error) =>
          error.message.includes('members" does not exist') ? [] : Promise.reject(error),
        );
      return rows.map((row) => ({
        name: String(row.name),
        score: Number(row.score),
        text: String(row.value),
      }));
    },
    async change(key, { expected, put, remove }) {
      await ready();
      const set = bytesLiteral(keyBytes(key));
      const text = expected.text === undefined ? "NULL" : literal(expected.text);
      const [names, scores, texts] = [
        put.map(({ name }) => literal(name)),
        put.map(({ score }) => integerLiteral(score)),
        put.map(({ text }) => literal(text)),
      ];
      // The lock has a statement of its own, so that the next sees what its last holder committed.
      const [row] = await database.query(`
        BEGIN ISOLATION LEVEL READ COMMITTED;
        SELECT pg_advisory_xact_lock(${lockId(schema, set)});
        WITH found AS (
          SELECT (SELECT value FROM ${table} WHERE key = ${set} AND name = ${literal(expected.name)})
            IS NOT DISTINCT FROM ${text} AS holds
        ), removed AS (
          DELETE FROM ${table} USING found
          WHERE holds AND key = ${set} AND name = ANY (ARRAY [${remove.map(literal).join()}]::bytea[])
        ), put AS (
          INSERT INTO ${table} SELECT ${set}, given.* FROM found, unnest(ARRAY [${names.join()}]::bytea[],
            ARRAY [${scores.join()}]::bigint[], ARRAY [${texts.join()}]::bytea[]) AS given WHERE holds
          ON CONFLICT (key, name) DO UPDATE SET score = excluded.score, value = excluded.value
        )
        SELECT holds, ${DURABLE} FROM found;
        COMMIT`);
      return row!.holds === true;
    },
  };
}
