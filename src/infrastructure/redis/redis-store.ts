import * as v from "valibot";
import { ignore } from "../../application/errors.ts";
import { namespaceOption } from "../../application/guard/guard-options.ts";
import * as option from "../../application/options.ts";
import type {
  Claim,
  IdempotencyStore,
  StoreOptions,
  Ticket,
} from "../../application/ports/store.ts";
import { doneKey, fingerprintIn, noteKey, processingKey } from "../cache/keys.ts";
import { tlsOption, type TlsOptions } from "../tls.ts";
import { Batcher } from "./batcher.ts";
import { createClients } from "./client.ts";
import { type RedisClient, RedisConnection } from "./connection.ts";
import { redisRecords } from "./records.ts";
import { ANSWER, OPERATION } from "./script.ts";
import { redisSets } from "./sorted-sets.ts";
import { checkDurability, warningsAbout } from "./warnings.ts";

/** What {@link redisStore} takes. */
export interface RedisStoreOptions extends StoreOptions {
  /** For a `rediss://` URL. Default: public authorities, and no client certificate. */
  tls?: TlsOptions;
  /** How long Redis may take to answer before it counts as unreachable. Default: 5000. */
  timeoutMs?: number;
  /** Work on a Redis that evicts keys when it is full, and so forgets done events. Default: false. */
  allowEviction?: boolean;
}

const CLAIMED: Claim = { state: "claimed", tx: undefined };

function readClaim(answer: string): Claim {
  if (answer === ANSWER.held) return CLAIMED;
  if (answer === ANSWER.no) return { state: "busy" };
  return { state: "done", fingerprint: fingerprintIn(answer.slice(1)) };
}

const readRenewal = (answer: string): boolean => answer === ANSWER.held;
const readCompletion = (): "done" => "done";

/** What PTTL answers for a key that does not exist. */
const NO_KEY = -2;

/** No event has this key, since every real one holds a colon. */
const PROBE: Ticket = { key: "check", token: "check", leaseMs: 1000 };

const serverOption = v.union(
  [v.string(), option.objectWith<RedisClient>("evalsha", "a client")],
  "expected a URL or an ioredis client",
);

const redisStoreOptions = option.optionsOf({
  namespace: namespaceOption,
  allowEviction: v.optional(v.boolean("must be true or false"), false),
  tls: tlsOption,
  timeoutMs: v.optional(option.wholeNumber(1), 5000),
});

/**
 * A store on Redis or Valkey. Given a URL, of one server or of any node of a cluster, it connects on
 * first use, and `close()` disconnects.
 * Given an ioredis client (plain, Sentinel or Cluster), it leaves the closing to you.
 */
export function redisStore(
  server: string | RedisClient,
  options: RedisStoreOptions = {},
): IdempotencyStore {
  option.parseOptions("redisStore", serverOption, server);
  const { namespace, allowEviction, tls, timeoutMs } = option.parseOptions(
    "redisStore",
    redisStoreOptions,
    options,
  );
  const owned = typeof server === "string";
  if (tls && !owned) throw option.invalidOptions("redisStore", "set tls on the client itself");
  const clients = owned ? createClients(server, timeoutMs, tls) : { client: server };
  const connection = new RedisConnection(clients, timeoutMs);
  const batcher = new Batcher(connection);
  const noticed = new Set<string>();

  const store: IdempotencyStore = {
    namespace,
    keepsFingerprints: true,
    claim: (ticket) => batcher.add(OPERATION.claim, ticket, ticket.leaseMs, readClaim),
    renew: (ticket) => batcher.add(OPERATION.renew, ticket, ticket.leaseMs, readRenewal),
    complete: (ticket, doneTtlMs) =>
      batcher.add(OPERATION.complete, ticket, doneTtlMs, readCompletion),
    release: (ticket) => batcher.add(OPERATION.release, ticket, 0, ignore),
    notes: {
      async get(key, name) {
        return (await connection.run((redis) => redis.get(noteKey(key, name)))) ?? undefined;
      },
      async set(key, name, text, ttlMs) {
        await connection.run((redis) => redis.set(noteKey(key, name), text, "PX", ttlMs));
      },
      async delete(key, names) {
        if (names.length === 0) return;
        await connection.run((redis) => redis.del(names.map((name) => noteKey(key, name))));
      },
    },
    records: redisRecords(connection, (warning) => noticed.add(warning)),
    sets: redisSets(connection),
    async inspect(key) {
      // In this order, a run that ends between the two is seen as both, never as neither.
      const [leases, ttl, marker] = await connection.run((redis) =>
        Promise.all([
          redis.exists(processingKey(key)),
          redis.pttl(doneKey(key)),
          redis.get(doneKey(key)),
        ]),
      );
      return {
        running: leases > 0,
        done: ttl !== NO_KEY,
        doneForMs: ttl < 0 ? undefined : ttl,
        fingerprint: fingerprintIn(marker),
      };
    },
    forget: async (key) => (await connection.run((redis) => redis.del(doneKey(key)))) > 0,
    async check() {
      // A real claim, since a full or read-only Redis still answers a ping.
      await store.claim(PROBE);
      await store.release(PROBE);
      const askAll = (): Promise<(string | Error)[]> =>
        Promise.all(
          connection.primaries().map((node) => node.info().catch((error: Error) => error)),
        );
      const warnings = (await connection.run(askAll)).flatMap((info) =>
        checkDurability(info, allowEviction),
      );
      return [...new Set(warnings), ...noticed, ...warningsAbout(clients.client)];
    },
    async close() {
      connection.close();
    },
  };
  return store;
}
