// The statements that claim one event or a batch, and how their answers are read. The functions that
// they call are in migration.ts.

import type { Buffer } from "node:buffer";
import type { Claim, EventKey, Ticket } from "../../application/ports/store.ts";
import type { Row } from "./connection.ts";
import { bytesLiteral, DURABLE, fromNow, keyBytes } from "./sql.ts";

export type Refusal = Exclude<Claim, { state: "claimed" }>;

export interface ClaimStatement {
  readonly sql: string;
  /** Gives undefined for each event that was claimed. */
  read(rows: readonly Row[]): (Refusal | undefined)[];
}

/** How long a batch may search for the few events that others hold, before it calls the rest busy. */
const SEARCH_MS = 500;

/** A marker is written to live this much longer, so that only a slower run must write it again. */
export function marginOf(doneTtlMs = 0): number {
  return Math.min(Math.floor(doneTtlMs / 100), 1000);
}

export function oneClaim(schema: string, ticket: Ticket): ClaimStatement {
  const key = bytesLiteral(keyBytes(ticket.key));
  const sql = `SELECT ${schema}.claim_2(${key}, ${leaseOf(ticket)}, ${lifeOf(ticket)}, ${digitsOf(ticket)})`;
  return { sql, read: readOne };
}

export function batchClaim(
  schema: string,
  ticket: Ticket,
  events: readonly EventKey[],
): ClaimStatement {
  const digits = `'{${events.map(digitsOf).join()}}'`;
  // The same settings as claim_2 makes, for the same reasons.
  const sql = `
    SELECT set_config('idle_in_transaction_session_timeout', ${leaseOf(ticket)}, true), ${DURABLE},
      CASE WHEN current_setting('transaction_timeout', true) <> '0' THEN set_config('transaction_timeout', '0', true) END;
    SELECT * FROM ${schema}.claim_all(${keysLiteral(events)}, ${digits}, ${fromNow(lifeOf(ticket))}, ${fromNow(SEARCH_MS)})`;
  function read(rows: readonly Row[]): (Refusal | undefined)[] {
    const answers = new Map(
      rows.map((row) => [(row.refused as Buffer).toString("hex"), row.answer as string]),
    );
    return events.map((event) =>
      answers.size > 0 ? refusalIn(answers.get(hexOf(event))) : undefined,
    );
  }
  return { sql, read };
}

/** One text for all, which the server parses much faster than a literal for each. */
export function keysLiteral(events: readonly EventKey[]): string {
  return `ARRAY (SELECT decode(hex, 'hex') FROM unnest(string_to_array('${events.map(hexOf).join()}', ',')) AS hex)`;
}

const readOne: ClaimStatement["read"] = ([row]) => [refusalIn(row!.claim_2 as string)];
const hexOf = ({ key }: EventKey): string => keyBytes(key).toString("hex");
const digitsOf = ({ fingerprint }: EventKey): string =>
  fingerprint && /^\d+$/.test(fingerprint) ? fingerprint : "NULL";
const leaseOf = ({ leaseMs }: Ticket): string => `'${Math.min(leaseMs, 2 ** 31 - 1)}'`;
const lifeOf = ({ doneTtlMs = 0 }: Ticket): number => doneTtlMs + marginOf(doneTtlMs);

function refusalIn(answer = "claimed"): Refusal | undefined {
  const [state, fingerprint] = answer.split(",");
  return state === "done" || state === "busy" ? { state, fingerprint } : undefined;
}
