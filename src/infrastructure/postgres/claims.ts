import { Bag, type InBag } from "../../application/bag.ts";
import { ignore } from "../../application/errors.ts";
import type { OutgoingMessage } from "../../application/ports/broker.ts";
import type { Claim, EventKey, Rollback, Ticket } from "../../application/ports/store.ts";
import { systemClock } from "../../application/system-clock.ts";
import {
  batchClaim,
  type ClaimStatement,
  keysLiteral,
  marginOf,
  oneClaim,
  type Refusal,
} from "./claim-statements.ts";
import { ABOUT_SERVER, NoAnswer } from "./connection.ts";
import type { Database } from "./database.ts";
import { closedError, explain, statementErrorCode } from "./errors.ts";
import { insertIntoOutbox } from "./outbox.ts";
import { Session, type Transaction } from "./session.ts";
import { DURABLE, fromNow, keyBytes } from "./sql.ts";
import type { Begun, Transactions } from "./transactions.ts";

// The lease is an advisory lock that a transaction holds. It lapses as the guard expects, because
// the server ends a transaction that is idle for leaseMs, and a renewal is a statement. The claim
// also inserts the done marker, so the commit alone completes it. Its SQL is in migration.ts.

interface Held extends InBag {
  readonly token: string;
  readonly begun: Begun;
  readonly session: Session;
  readonly askedAt: number;
  /** The events that it holds, and the answers that were given for all that it asked for. */
  readonly claimed: readonly EventKey[];
  readonly claims: Claim<Transaction>[];
  /** Asked as soon as the connection breaks: by the handler's end the server may be back. */
  serverWasDown?: Promise<boolean>;
}

/** Why a transaction may not have committed, and the markers that would show that it did. */
interface Doubt {
  readonly rollback: Rollback;
  readonly claimed: readonly EventKey[];
}

const SERIALIZATION_FAILURE = "40001";
const IN_FAILED_TRANSACTION = "25P02";
const LOCK_TIMEOUT = "55P03";
const DISK_FULL = "53100";

const ENDED: Rollback = { cause: "it had ended already", outage: false };

/** The guard's steps as transactions. */
export class Claims {
  readonly #database: Database;
  readonly #transactions: Transactions;
  readonly #held = new Bag<Held>();
  readonly #inDoubt = new WeakMap<Ticket, Doubt>();
  /** The tickets that stand for a batch, whose own key says nothing of the other events. */
  readonly #batches = new WeakSet<Ticket>();
  /** A commit has gone unanswered, and none has been confirmed since. */
  #mayBeUnreplicated = false;
  #isClosed = false;

  constructor(database: Database, transactions: Transactions) {
    this.#database = database;
    this.#transactions = transactions;
  }

  async claim(ticket: Ticket): Promise<Claim<Transaction>> {
    return (await this.#claim(ticket, [ticket], oneClaim(this.#database.schema, ticket)))[0]!;
  }

  claimAll(ticket: Ticket, events: readonly EventKey[]): Promise<Claim<Transaction>[]> {
    this.#batches.add(ticket);
    return this.#claim(ticket, events, batchClaim(this.#database.schema, ticket, events));
  }

  async #claim(
    ticket: Ticket,
    events: readonly EventKey[],
    statement: ClaimStatement,
    isRepeat = false,
  ): Promise<Claim<Transaction>[]> {
    const earlier = this.#find(ticket.token);
    if (earlier && !earlier.serverWasDown) return earlier.claims;
    if (earlier) this.#held.delete(earlier);

    // A failed statement would free the lock at once, but for a savepoint that is set after it.
    const sql = `${statement.sql}; SAVEPOINT oncehop`;
    const askedAt = systemClock.now();
    let begun: Begun;
    try {
      begun = await this.#transactions.begin(this.#database, ticket, sql, isRepeat);
    } catch (error) {
      // Someone finished the event a moment ago. The next look has a newer snapshot.
      // Or a batch holds it.
      if ([SERIALIZATION_FAILURE, LOCK_TIMEOUT].includes(statementErrorCode(error)!))
        return events.map(() => ({ state: "busy" }));
      throw explain(error);
    }

    const refusals = statement.read(begun.answers.at(-2)!.rows);
    const claimed = events.filter((_, index) => !refusals[index]);
    if (claimed.length === 0) this.#transactions.end(begun, "ROLLBACK").catch(ignore);
    else if (!begun.chain.isChecked && !(await this.#transactions.keepIfSpareIsLeft(begun)))
      return this.#claim(ticket, events, statement, true);
    try {
      if (this.#mayBeUnreplicated) await this.#confirmDone(events, refusals);
      if (claimed.length === 0) return refusals as Refusal[];
      if (this.#isClosed) throw closedError();
    } catch (error) {
      if (claimed.length > 0) await this.#transactions.end(begun, "ROLLBACK").catch(ignore);
      throw error;
    }

    const { connection } = begun.chain;
    const session = new Session(connection, ticket, this.#database.pool);
    const granted = { state: "claimed", tx: session.tx } as const;
    const claims = refusals.map((refusal) => refusal ?? granted);
    const held: Held = { place: -1, token: ticket.token, begun, session, askedAt, claimed, claims };
    this.#held.add(held);
    connection.watch(() => {
      session.seal();
      held.serverWasDown = this.#transactions.abort(begun).then(() => this.#serverWasDown(held));
      ticket.doubt?.();
    });
    return claims;
  }

  async renew({ token }: Ticket): Promise<boolean> {
    const connection = this.#find(token)?.begun.chain.connection;
    if (!connection) return false;
    // One that is running a statement is not idle, and ours would only queue behind it.
    // After a failed statement ours fails too, but the transaction still holds the lock.
    if (!connection.isBusy) await connection.run("SELECT").catch(ignore);
    return !connection.loss;
  }

  async complete(
    ticket: Ticket,
    doneTtlMs: number,
    followUps: readonly OutgoingMessage[] = [],
  ): Promise<"done" | Rollback> {
    const held = this.#find(ticket.token);
    if (!held) {
      const doubt = this.#inDoubt.get(ticket);
      // A close rolled it back, so there is no marker to look for.
      if (!doubt && (this.#isClosed || this.#batches.has(ticket))) return ENDED;
      return this.#unlessDone(ticket, doubt ?? { rollback: ENDED, claimed: [ticket] });
    }
    const { session } = held;
    const fault = session.fault;
    if (fault || held.serverWasDown) {
      return (await this.release(ticket)) ?? { cause: fault, outage: false };
    }
    this.#held.delete(held);
    session.seal(true);
    const isHandlerSlow = held.begun.chain.connection.mayBeRunning;
    const writes = this.#lastWrites(held, ticket, doneTtlMs, followUps);
    try {
      const answers = await this.#transactions.end(held.begun, [...writes, "COMMIT"].join("; "));
      // A failed transaction answers COMMIT with a quiet ROLLBACK.
      if (answers[writes.length]!.command === "COMMIT") return "done";
      return { cause: wentOn(session), outage: false };
    } catch (cause) {
      const code = statementErrorCode(cause);
      if (code === IN_FAILED_TRANSACTION) return { cause: wentOn(session), outage: false };
      const outage = code
        ? code === DISK_FULL
        : (cause instanceof NoAnswer && !isHandlerSlow) || (await this.#serverWasDown(held));
      return this.#unlessDone(ticket, { rollback: { cause, outage }, claimed: held.claimed });
    }
  }

  async release({ token }: Pick<Ticket, "token">): Promise<Rollback | undefined> {
    const held = this.#find(token);
    if (!held) return undefined;
    this.#held.delete(held);
    held.session.seal();
    const broken = await this.#rollBack(held);
    return held.session.misuse ? { cause: held.session.misuse, outage: false } : broken;
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await Promise.all([...this.#held.members].map((held) => this.release(held)));
  }

  #find(token: string): Held | undefined {
    return this.#held.members.find((held) => held.token === token);
  }

  /** What is still to be written before the commit. Most runs need nothing. */
  #lastWrites(
    { askedAt, begun, session, claimed }: Held,
    ticket: Ticket,
    doneTtlMs: number,
    followUps: readonly OutgoingMessage[],
  ): string[] {
    const writes = followUps.length > 0 ? [insertIntoOutbox(this.#database, followUps)] : [];
    if (doneTtlMs !== ticket.doneTtlMs || systemClock.now() - askedAt > marginOf(doneTtlMs)) {
      const { schema } = this.#database;
      writes.push(
        `UPDATE ${schema}.done SET expires_at = ${fromNow(doneTtlMs)} WHERE key = ANY (${keysLiteral(claimed)})`,
      );
    }
    if (session.mayNotBeDurable) writes.push(`SELECT ${DURABLE}`);
    // The handler may have switched to a role that has no rights on these tables.
    const role = begun.chain.server.role.replaceAll('"', '""');
    return writes.length > 0 ? [`SET LOCAL ROLE "${role}"`, ...writes] : [];
  }

  async #rollBack(held: Held): Promise<Rollback | undefined> {
    const { begun, serverWasDown } = held;
    const { connection } = begun.chain;
    if (serverWasDown) return { cause: connection.loss, outage: await serverWasDown };
    if (connection.mayBeRunning) return void (await this.#transactions.abort(begun));
    try {
      await this.#transactions.end(begun, "ROLLBACK");
      return undefined;
    } catch (cause) {
      // A refusal or a wait is that of the next claim, which shared the round trip.
      if (statementErrorCode(cause) || cause instanceof NoAnswer) return undefined;
      return { cause, outage: await this.#serverWasDown(held) };
    }
  }

  /** If only this connection was ended, the event may be why, and must not loop for ever. */
  #serverWasDown({ begun }: Held): Promise<boolean> {
    return this.#database.query(ABOUT_SERVER).then(
      ([row]) => row?.started !== begun.chain.server.started,
      () => true,
    );
  }

  /** A commit whose answer was lost may have gone through. Another event's marker is no proof. */
  async #unlessDone(ticket: Ticket, doubt: Doubt): Promise<"done" | Rollback> {
    this.#inDoubt.set(ticket, doubt);
    this.#mayBeUnreplicated = true;
    return (await this.#confirmMarkers(doubt.claimed)) ? "done" : doubt.rollback;
  }

  async #confirmDone(
    events: readonly EventKey[],
    refusals: readonly (Refusal | undefined)[],
  ): Promise<void> {
    const index = refusals.findIndex((refusal) => refusal?.state === "done");
    if (index !== -1)
      await this.#confirmMarkers([
        { key: events[index]!.key, fingerprint: refusals[index]!.fingerprint },
      ]);
  }

  /**
   * Looks for markers by writing them again. A commit that was cancelled while it waited for a standby
   * is visible but not safe, and only a later one that succeeds makes it so.
   */
  async #confirmMarkers(events: readonly EventKey[]): Promise<boolean> {
    const rows = await this.#database.query(
      `UPDATE ${this.#database.schema}.done SET expires_at = expires_at
       FROM unnest($1::bytea[], $2::bigint[]) AS event (k, digits)
       WHERE key = k AND expires_at > now() AND fingerprint IS NOT DISTINCT FROM digits
       RETURNING ${DURABLE}`,
      [events.map(({ key }) => keyBytes(key)), events.map(({ fingerprint }) => fingerprint)],
    );
    if (rows.length > 0) this.#mayBeUnreplicated = false;
    return rows.length === events.length;
  }
}

function wentOn({ sqlError }: Session): Error {
  return new Error("the handler went on after a failed statement", { cause: sqlError });
}
