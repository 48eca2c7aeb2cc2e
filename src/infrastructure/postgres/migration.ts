import * as v from "valibot";
import { OncehopError } from "../../application/errors.ts";
import * as option from "../../application/options.ts";
import type { Database } from "./database.ts";
import { lockId } from "./sql.ts";

/** Each entry is one version of the stored format. A released one is never edited. */
const VERSIONS: readonly ((schema: string) => string)[] = [
  (schema) => `
    CREATE TABLE ${schema}.done (
      key        bytea PRIMARY KEY,
      expires_at timestamptz NOT NULL
    );
    CREATE INDEX done_expiry ON ${schema}.done (expires_at);

    CREATE TABLE ${schema}.notes (
      key        bytea NOT NULL,
      name       bytea NOT NULL,
      value      bytea NOT NULL,
      expires_at timestamptz NOT NULL,
      PRIMARY KEY (key, name)
    );
    CREATE INDEX notes_expiry ON ${schema}.notes (expires_at);

    CREATE TABLE ${schema}.outbox (
      position       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
      event_id       text NOT NULL,
      exchange       text NOT NULL,
      routing_key    text NOT NULL,
      type           text,
      content_type   text,
      correlation_id text,
      headers        bytea NOT NULL,
      body           bytea NOT NULL,
      created_at     timestamptz NOT NULL DEFAULT now(),
      due_at         timestamptz NOT NULL DEFAULT now(),
      failures       integer NOT NULL DEFAULT 0,
      last_error     text
    );
    CREATE INDEX outbox_due ON ${schema}.outbox (due_at, position);

    -- Functions, because the server keeps their plans, also behind a transaction pooler.
    CREATE FUNCTION ${schema}.claim(wanted bytea, lease_ms bigint) RETURNS text
    LANGUAGE plpgsql AS $claim$
    DECLARE
      idle_limit interval := current_setting('idle_in_transaction_session_timeout');
      locked boolean := pg_try_advisory_xact_lock(${lockId(schema, "wanted")});
      -- A statement of its own, so that it sees whatever the lock's last holder committed.
      is_done boolean := (SELECT expires_at > clock_timestamp() FROM ${schema}.done WHERE key = wanted);
      unused text := set_config('oncehop.claimed', 'yes', true);
    BEGIN
      IF is_done THEN RETURN 'done'; ELSIF NOT locked THEN RETURN 'busy'; END IF;
      IF NOT is_done THEN DELETE FROM ${schema}.done WHERE key = wanted; END IF;
      IF idle_limit = '0' OR idle_limit > lease_ms * interval '1 ms' THEN
        unused := set_config('idle_in_transaction_session_timeout', least(lease_ms, 2147483647)::text, true);
      END IF;
      RETURN concat_ws(',', current_setting('transaction_isolation'), current_setting('transaction_read_only'),
        pg_backend_pid(), date_part('epoch', pg_postmaster_start_time()), current_setting('role'));
    END $claim$;

    -- Fails on a null expiry if the claim's transaction is over, since the setting went with it.
    CREATE FUNCTION ${schema}.complete(claimed bytea, ttl_ms bigint) RETURNS void
    LANGUAGE plpgsql AS $complete$ BEGIN
      INSERT INTO ${schema}.done VALUES (claimed, CASE current_setting('oncehop.claimed', true)
        WHEN 'yes' THEN clock_timestamp() + ttl_ms * interval '1 ms' END);
    END $complete$;`,

  // Version 1's functions stay, for the workers that still run during a rolling upgrade.
  (schema) => `
    -- Running handlers hold the tables, and other claims queue behind an upgrade that waits for them.
    IF current_setting('lock_timeout') = '0' THEN PERFORM set_config('lock_timeout', '8s', true); END IF;
    ALTER TABLE ${schema}.done ADD COLUMN fingerprint bigint;
    ALTER TABLE ${schema}.outbox ADD COLUMN namespace text NOT NULL DEFAULT '',
      ADD COLUMN priority smallint, ADD COLUMN expiration_ms bigint;
    DROP INDEX ${schema}.outbox_due;
    CREATE INDEX outbox_due ON ${schema}.outbox (namespace, due_at, position);

    CREATE TABLE ${schema}.members (
      key   bytea NOT NULL,
      name  bytea NOT NULL,
      score bigint NOT NULL,
      value bytea NOT NULL,
      PRIMARY KEY (key, name)
    );
    CREATE INDEX members_order ON ${schema}.members (key, score);

    -- The marker is written here, and exists for others only if the transaction commits.
    -- The insert waits only for a batch, which holds the event without the lock.
    CREATE FUNCTION ${schema}.claim_2(wanted bytea, lease_ms text, ttl_ms bigint, digits bigint)
    RETURNS text LANGUAGE plpgsql SET lock_timeout = '500ms' AS $claim$
    DECLARE
      locked boolean := pg_try_advisory_xact_lock(${lockId(schema, "wanted")});
      answer text;
    BEGIN
      -- At repeatable read the snapshot is older than the lock, and may lack a marker. An insert sees
      -- past it, and fails with a serialization failure.
      IF locked THEN
        INSERT INTO ${schema}.done VALUES (wanted, clock_timestamp() + ttl_ms * interval '1 ms', digits)
          ON CONFLICT DO NOTHING;
      END IF;
      IF NOT FOUND THEN
        SELECT concat_ws(',', 'done', fingerprint) INTO answer
          FROM ${schema}.done WHERE key = wanted AND expires_at > clock_timestamp();
        IF FOUND THEN RETURN answer; ELSIF NOT locked THEN RETURN 'busy'; END IF;
        INSERT INTO ${schema}.done VALUES (wanted, clock_timestamp() + ttl_ms * interval '1 ms', digits)
          ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at, fingerprint = digits;
      END IF;
      -- The lease and the handler's timeout bound this transaction, in place of the server's limits,
      -- and its commit waits for the disk.
      RETURN concat_ws(',', 'claimed',
        set_config('idle_in_transaction_session_timeout', lease_ms, true),
        CASE WHEN current_setting('transaction_timeout', true) <> '0'
          THEN set_config('transaction_timeout', '0', true) END,
        CASE current_setting('synchronous_commit') WHEN 'off'
          THEN set_config('synchronous_commit', 'on', true) END);
    END $claim$;

    -- A batch takes no advisory locks, of which the server has room for only a few thousand. Its markers
    -- are its lease: an insert that meets another transaction's must wait, and after a moment that is
    -- taken for "busy". It answers only for the events that it did not claim.
    CREATE FUNCTION ${schema}.claim_all(wanted bytea[], digits bigint[], until timestamptz, give_up timestamptz)
    RETURNS TABLE (refused bytea, answer text) LANGUAGE plpgsql SET lock_timeout = '5ms' AS $claim$
    DECLARE
      half integer := cardinality(wanted) / 2;
      taken bytea[];
      rest bytea[];
    BEGIN
      WITH added AS (
        INSERT INTO ${schema}.done SELECT k, until, d FROM unnest(wanted, digits) AS event (k, d)
        ON CONFLICT DO NOTHING RETURNING key
      ) SELECT array_agg(key) INTO taken FROM added;
      IF cardinality(taken) = cardinality(wanted) THEN RETURN; END IF;
      rest := ARRAY (SELECT unnest(wanted) EXCEPT SELECT unnest(taken));
      WITH expired AS (
        UPDATE ${schema}.done SET expires_at = until, fingerprint = digits[array_position(wanted, key)]
        WHERE key = ANY (rest) AND expires_at <= clock_timestamp() RETURNING key
      ) SELECT array_agg(key) INTO taken FROM expired;
      RETURN QUERY SELECT k, coalesce((SELECT concat_ws(',', 'done', fingerprint) FROM ${schema}.done WHERE key = k), 'busy')
        FROM (SELECT unnest(rest) EXCEPT SELECT unnest(taken)) AS event (k);
    EXCEPTION WHEN lock_not_available OR serialization_failure THEN
      IF half = 0 OR clock_timestamp() > give_up THEN
        RETURN QUERY SELECT unnest(wanted), 'busy';
      ELSE
        RETURN QUERY SELECT * FROM ${schema}.claim_all(wanted[:half], digits[:half], until, give_up);
        RETURN QUERY SELECT * FROM ${schema}.claim_all(wanted[half + 1:], digits[half + 1:], until, give_up);
      END IF;
    END $claim$;`,
];

/** Gives the name in quotes, as statements use it. */
export const schemaOption: v.GenericSchema<string | undefined, string> = v.pipe(
  v.optional(v.string("must be text"), "oncehop"),
  v.regex(/^[a-z_][a-z0-9_]{0,62}$/, "must be lower-case letters, digits and underscores"),
  v.transform((name) => `"${name}"`),
);

/**
 * The SQL that creates or upgrades oncehop's tables, for a team with its own migration tool. It is
 * safe to run again, and from several places at once. `schema` defaults to `"oncehop"`.
 */
export function migrationSql(options: { schema?: string } = {}): string {
  const known = option.optionsOf({ schema: schemaOption });
  return sqlFor(option.parseOptions("migrationSql", known, options).schema);
}

function sqlFor(schema: string): string {
  const steps = VERSIONS.map(
    (statements, index) => `
  IF NOT EXISTS (SELECT FROM ${schema}.migrations WHERE version = ${index + 1}) THEN${statements(schema)}
    INSERT INTO ${schema}.migrations (version) VALUES (${index + 1});
  END IF;`,
  );
  return `DO $oncehop$ BEGIN
  PERFORM pg_advisory_xact_lock(hashtextextended('oncehop migration', 0));
  IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '${schema.slice(1, -1)}') THEN
    CREATE SCHEMA ${schema};
  END IF;
  CREATE TABLE IF NOT EXISTS ${schema}.migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
  );
${steps.join("\n")}
END $oncehop$;
`;
}

/** Changes nothing when the tables are current, so a role with no right to create them can start. */
export async function ensureTables(database: Database, mayMigrate: boolean): Promise<void> {
  const { schema } = database;
  const [table] = await database.query(`SELECT to_regclass($1) AS found`, [`${schema}.migrations`]);
  const [latest] = table?.found
    ? await database.query(`SELECT max(version) AS version FROM ${schema}.migrations`)
    : [];
  if (Number(latest?.version ?? 0) >= VERSIONS.length) return;
  if (!mayMigrate) {
    throw new OncehopError(
      "INVALID_OPTIONS",
      `postgresStore: the tables in ${schema} are missing or out of date; ` +
        "run the SQL from migrationSql(), or leave migrate at true",
    );
  }
  // Under a stricter default, whoever waited for the lock would not see what its holder made.
  // The server must give up its wait for the tables before we give up on the server.
  const lockTimeoutMs = Math.ceil(database.timeoutMs * 0.8);
  const upgrade = `BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = ${lockTimeoutMs}; ${sqlFor(schema)} COMMIT`;
  await database.query(upgrade).catch((error: OncehopError) => {
    if (!error.message.includes("lock timeout")) throw error;
    throw new OncehopError(
      "UNAVAILABLE",
      `Postgres: the tables in ${schema} cannot be upgraded while older workers' handlers hold ` +
        `them for over ${lockTimeoutMs} ms; if this lasts, stop those workers or pause them`,
    );
  });
}
