import type { Pool } from "pg";
import * as v from "valibot";
import { OncehopError } from "../../application/errors.ts";
import { namespaceOption } from "../../application/guard/guard-options.ts";
import {
  OUTBOX,
  OUTBOX_RECORD_TTL_MS,
  recordVirtualHost,
} from "../../application/guard/virtual-host.ts";
import * as option from "../../application/options.ts";
import type { Sink } from "../../application/ports/broker.ts";
import type { Observer } from "../../application/ports/observer.ts";
import type { IdempotencyStore, Relay, StoreOptions } from "../../application/ports/store.ts";
import { defaultObserver } from "../logging/default-observer.ts";
import { Claims } from "./claims.ts";
import { Database } from "./database.ts";
import { closedError } from "./errors.ts";
import { postgresInspection } from "./inspection.ts";
import { assertFit, FITNESS } from "./fitness.ts";
import { ensureTables, schemaOption } from "./migration.ts";
import { postgresNotes } from "./notes.ts";
import { outboxOn, type OutboxTransaction } from "./outbox.ts";
import { Pruner } from "./pruner.ts";
import { postgresRecords } from "./records.ts";
import { OutboxRelay } from "./relay.ts";
import type { Transaction } from "./session.ts";
import { postgresSets } from "./sorted-sets.ts";
import { Transactions } from "./transactions.ts";

/** What {@link postgresStore} takes. */
export interface PostgresStoreOptions extends StoreOptions {
  /** The schema that holds oncehop's tables. Default: `"oncehop"`. */
  schema?: string;
  /** Create and upgrade the tables on first use. If false, only check them. Default: true. */
  migrate?: boolean;
  /** How long one of oncehop's own statements, or a connection, may take. Default: 10000. */
  timeoutMs?: number;
}

/** A store whose claims are transactions, with an outbox. */
export interface PostgresStore extends IdempotencyStore<Transaction> {
  /** Creates or checks the tables now. A process that only uses `outbox` calls this at start-up. */
  ready(): Promise<void>;
  /**
   * Stands in for the broker in `createPublisher`: events become rows in `transaction`, and a
   * relay publishes them if that commits. It is a `pg` client after BEGIN, or a transaction of
   * Drizzle, Kysely or Prisma. A pool is refused, and so is anything else outside a transaction.
   */
  outbox(transaction: OutboxTransaction): Sink;
  /**
   * Publishes the outbox until stopped. Every worker on this store runs one, and any number can run
   * at once. By default `observer` logs failures to standard error.
   */
  startRelay(broker: Sink, observer?: Observer): Relay;
}

const poolOption = option.objectWith<Pool>("totalCount", "a pg Pool");

const POOL_OF_ONE =
  "the pool needs a max of at least 2: one connection stays free of handlers' transactions";

const storeOptions = option.optionsOf({
  namespace: namespaceOption,
  schema: schemaOption,
  migrate: v.optional(v.boolean("must be true or false"), true),
  timeoutMs: v.optional(option.wholeNumber(1), 10_000),
});

/** Stores that share a pool must leave its spare connection free together. */
const transactionsOn = new WeakMap<Pool, Transactions>();

/**
 * A store on Postgres. A handler's writes through `context.tx`, its follow-ups and the done marker
 * commit together or not at all. `close()` leaves the pool open.
 */
export function postgresStore(pool: Pool, options: PostgresStoreOptions = {}): PostgresStore {
  option.parseOptions("postgresStore", poolOption, pool);
  const { namespace, schema, migrate, timeoutMs } = option.parseOptions(
    "postgresStore",
    storeOptions,
    options,
  );
  if (!transactionsOn.has(pool)) transactionsOn.set(pool, new Transactions(pool));
  const transactions = transactionsOn.get(pool)!;
  const database = new Database(pool, schema, namespace ?? "", timeoutMs);
  const claims = new Claims(database, transactions);
  const pruner = new Pruner(database);
  const relays = new Set<OutboxRelay>();
  let tables: Promise<void> | undefined;
  let closed = false;

  function ready(): Promise<void> {
    if (closed) return Promise.reject(closedError());
    return (tables ??= ensureTables(database, migrate).catch((error: unknown) => {
      tables = undefined;
      throw error;
    }));
  }

  /** A relay publishes to one virtual host, so the rows must all be meant for it. */
  async function readyToRelay({ virtualHost }: Sink): Promise<void> {
    await ready();
    if (virtualHost === undefined) return;
    if (await recordVirtualHost(store, OUTBOX, virtualHost, OUTBOX_RECORD_TTL_MS)) return;
    throw new OncehopError("UNAVAILABLE", "another relay is starting");
  }

  const store: PostgresStore = {
    namespace,
    keepsFingerprints: true,
    ready,
    async claim(ticket) {
      await ready();
      pruner.pruneIfDue();
      return claims.claim(ticket);
    },
    async claimAll(ticket, events) {
      await ready();
      pruner.pruneIfDue();
      return claims.claimAll(ticket, events);
    },
    renew: (ticket) => claims.renew(ticket),
    async complete(ticket, doneTtlMs, followUps) {
      const answer = await claims.complete(ticket, doneTtlMs, followUps);
      if (followUps) for (const relay of relays) relay.nudge();
      return answer;
    },
    release: (ticket) => claims.release(ticket),
    notes: postgresNotes(database, ready),
    records: postgresRecords(database, ready),
    sets: postgresSets(database, ready),
    ...postgresInspection(database),
    async check() {
      if (pool.options.max < 2) throw option.invalidOptions("postgresStore", POOL_OF_ONE);
      await ready();
      // These change nothing, but fail without the rights that a claim needs.
      const [row] = await database.query(
        `DELETE FROM ${schema}.done WHERE false;
         UPDATE ${schema}.done SET key = key WHERE false; SELECT ${FITNESS}`,
      );
      assertFit(row!);
      pruner.pruneIfDue();
      return transactions.warnings;
    },
    outbox: (transaction) => outboxOn(database, transaction),
    startRelay(broker, observer = defaultObserver()) {
      const relay = new OutboxRelay(database, broker, observer, () => readyToRelay(broker));
      relays.add(relay);
      return { stop: () => relay.stop().finally(() => relays.delete(relay)) };
    },
    async close() {
      closed = true;
      const stopping = [...relays].map((relay) => relay.stop());
      await Promise.all([...stopping, pruner.stop(), claims.close()]);
      database.close();
    },
  };
  return store;
}
