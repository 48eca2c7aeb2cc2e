import { describeError } from "../../application/error-text.ts";
import { ignore } from "../../application/errors.ts";
import { keyPrefix, reservedKey } from "../../application/guard/store-key.ts";
import { OUTBOX } from "../../application/guard/virtual-host.ts";
import { Outage } from "../../application/outage.ts";
import type { Sink } from "../../application/ports/broker.ts";
import { within } from "../../application/ports/clock.ts";
import type { Observer } from "../../application/ports/observer.ts";
import type { Relay } from "../../application/ports/store.ts";
import { systemClock } from "../../application/system-clock.ts";
import type { Row } from "./connection.ts";
import type { Database } from "./database.ts";
import { messageOf } from "./outbox.ts";
import { bytesLiteral, DURABLE, fromNow, keyBytes, textLiteral } from "./sql.ts";

const BATCH_ROWS = 500;
const BATCH_BYTES = 16 * 2 ** 20;
/** How soon rows that other processes commit are seen. This process's own wake it at once. */
const POLL_MS = 200;
/** How long the others wait for a leader that has died. A living one renews its lead. */
const LEAD_MS = 3000;
/** How long later rows wait for a row's confirm. One that has failed before has lost its place already. */
const PATIENCE_MS = { first: 10_000, again: 500 };
/** How long a row that was passed by is left to its relay. After that it is sent twice, under one id. */
const PASSED_BY_MS = 35_000;
const MAX_BATCHES_PASSED_BY = 8;
const STOP_TIMEOUT_MS = 2000;

/** What the broker said to one row: null for a confirm. */
interface Answer {
  readonly position: unknown;
  readonly reason: string | null;
}

/**
 * Publishes due rows in order, and deletes those that were confirmed. A row stays due while it is being
 * sent, so every relay sends the oldest first, and the first copies are in order even if two send at
 * once. One relay leads each batch, only so that rows are not sent twice. The lead is a row and not a
 * lock, so a slow broker ties up no connection.
 */
export class OutboxRelay implements Relay {
  readonly #database: Database;
  readonly #broker: Sink;
  readonly #report: Observer;
  readonly #outage: Outage;
  readonly #finished: Promise<void>;
  /** As SQL: the key of the note that names the leader, and this relay's name. */
  readonly #leadKey: string;
  readonly #token = `'${crypto.randomUUID()}'`;
  /** The batches with rows that were passed by, and that the broker has yet to answer for. */
  readonly #late = new Set<Promise<void>>();
  #mayHaveRows = true;
  #wake: () => void = ignore;
  readonly #stopping = new AbortController();
  #stopped = false;

  constructor(database: Database, broker: Sink, report: Observer, ready: () => Promise<void>) {
    this.#database = database;
    this.#leadKey = bytesLiteral(
      keyBytes(reservedKey(keyPrefix(database.namespace, OUTBOX), "relay")),
    );
    this.#broker = broker;
    this.#report = report;
    this.#outage = new Outage(systemClock, {
      down: (error) => {
        const message = `the outbox relay is waiting: ${describeError(error).message}`;
        report({ type: "warning", message });
      },
      up: ignore,
    });
    this.#finished = this.#patiently(ready)
      .then(() => this.#loop())
      .catch(ignore);
  }

  /** Says that rows have just been committed. */
  nudge(): void {
    this.#mayHaveRows = true;
    this.#wake();
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    this.nudge();
    await within(systemClock, STOP_TIMEOUT_MS, this.#finished, ignore);
    this.#stopped = true;
  }

  async #loop(): Promise<void> {
    while (!this.#stopped && (this.#mayHaveRows || !this.#stopping.signal.aborted)) {
      if (!this.#mayHaveRows) {
        const nudged = new Promise<void>((resolve) => (this.#wake = resolve));
        await within(systemClock, POLL_MS, nudged, ignore);
      }
      this.#mayHaveRows = false;
      const rows = await this.#patiently(() => this.#take());
      if (rows.length === 0) continue;
      this.#mayHaveRows = true;
      await this.#send(rows);
    }
  }

  /** Its commit is durable, and with it the rows' own: no event goes out that a crash could undo. */
  async #take(): Promise<Row[]> {
    const { schema, namespace } = this.#database;
    const due = `FROM ${schema}.outbox WHERE namespace = ${textLiteral(namespace)} AND due_at <= now()`;
    // Two statements, so that the second sees what the last leader deleted.
    return this.#database.query(`
      BEGIN ISOLATION LEVEL READ COMMITTED;
      INSERT INTO ${schema}.notes SELECT ${this.#leadKey}, 'relay', ${this.#token}, ${fromNow(LEAD_MS)}
        WHERE EXISTS (SELECT ${due}) ON CONFLICT (key, name)
        DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at
        WHERE notes.expires_at <= now() OR notes.value = excluded.value;
      WITH due AS (
        SELECT position, due_at, octet_length(body) AS bytes ${due}
          AND EXISTS (SELECT FROM ${schema}.notes WHERE ${this.#isLeading})
        ORDER BY due_at, position LIMIT ${BATCH_ROWS}
      ), sized AS (
        SELECT position, sum(bytes) OVER (ORDER BY due_at, position) - bytes AS bytes_before FROM due
      )
      SELECT position, event_id, exchange, routing_key, type, content_type, correlation_id, headers,
        priority, expiration_ms, body, extract(epoch FROM created_at) * 1000 AS created_ms, failures,
        ${DURABLE}
      FROM ${schema}.outbox
      WHERE position = ANY (ARRAY (SELECT position FROM sized WHERE bytes_before < ${BATCH_BYTES}))
      ORDER BY position;
      COMMIT`);
  }

  async #send(rows: readonly Row[]): Promise<void> {
    const { schema } = this.#database;
    const unanswered = new Set(rows.map(({ position }) => position));
    const answers: Answer[] = [];
    const send = async (row: Row): Promise<void> => {
      let reason: string | null = null;
      try {
        await this.#broker.publish(messageOf(row));
      } catch (error) {
        reason = describeError(error).message;
        this.#report({ type: "relay-failed", eventId: row.event_id as string, error });
      }
      unanswered.delete(row.position);
      answers.push({ position: row.position, reason });
    };
    const sending = rows.map(send);
    const all = Promise.all(sending);
    const firsts = Promise.all(sending.filter((_, i) => rows[i]!.failures === 0)).then(() => true);

    const giveUpAt = systemClock.now() + PATIENCE_MS.first;
    const renewal = `UPDATE ${schema}.notes SET expires_at = ${fromNow(LEAD_MS)} WHERE ${this.#isLeading}`;
    while (!(await within(systemClock, LEAD_MS / 3, firsts, () => systemClock.now() >= giveUpAt))) {
      if (this.#stopped) return;
      this.#database.query(renewal).catch(ignore);
    }
    await within(systemClock, PATIENCE_MS.again, all, ignore);
    const passedBy = [...unanswered];
    await this.#settle(answers.splice(0), passedBy, this.#isLeading);
    if (passedBy.length === 0) return;

    const late = all.then(() => this.#settle(answers, [], "false")).catch(ignore);
    this.#late.add(late);
    void late.then(() => this.#late.delete(late));
    if (this.#late.size >= MAX_BATCHES_PASSED_BY) await Promise.race(this.#late);
  }

  /** A failed row waits 1 s, then twice as long each time, up to about four minutes. */
  async #settle(answers: readonly Answer[], passedBy: unknown[], endsLead: string): Promise<void> {
    const { schema } = this.#database;
    const sql = `
      WITH answer AS (SELECT * FROM unnest($1::bigint[], $2::text[]) AS answer (position, reason)),
      sent AS (DELETE FROM ${schema}.outbox WHERE position = ANY (ARRAY (SELECT position FROM answer WHERE reason IS NULL))),
      passed AS (UPDATE ${schema}.outbox SET due_at = ${fromNow(PASSED_BY_MS)} WHERE position = ANY ($3::bigint[])),
      led AS (DELETE FROM ${schema}.notes WHERE ${endsLead})
      UPDATE ${schema}.outbox SET failures = failures + 1, last_error = reason,
        due_at = now() + interval '1 second' * 2 ^ least(failures, 8)
      FROM answer WHERE outbox.position = answer.position AND reason IS NOT NULL`;
    const values = [
      answers.map(({ position }) => position),
      answers.map(({ reason }) => reason),
      passedBy,
    ];
    await this.#patiently(() => this.#database.query(sql, values));
  }

  get #isLeading(): string {
    return `key = ${this.#leadKey} AND name = 'relay' AND value = ${this.#token}`;
  }

  #patiently<T>(call: () => Promise<T>): Promise<T> {
    return this.#outage.retry(call, { signal: this.#stopping.signal });
  }
}
