DO $oncehop$ BEGIN
  PERFORM pg_advisory_xact_lock(hashtextextended('oncehop migration', 0));
  IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'format_2') THEN
    CREATE SCHEMA "format_2";
  END IF;
  CREATE TABLE IF NOT EXISTS "format_2".migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
  );

  IF NOT EXISTS (SELECT FROM "format_2".migrations WHERE version = 1) THEN
    CREATE TABLE "format_2".done (
      key        bytea PRIMARY KEY,
      expires_at timestamptz NOT NULL
    );
    CREATE INDEX done_expiry ON "format_2".done (expires_at);

    CREATE TABLE "format_2".notes (
      key        bytea NOT NULL,
      name       bytea NOT NULL,
      value      bytea NOT NULL,
      expires_at timestamptz NOT NULL,
      PRIMARY KEY (key, name)
    );
    CREATE INDEX notes_expiry ON "format_2".notes (expires_at);

    CREATE TABLE "format_2".outbox (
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
    CREATE INDEX outbox_due ON "format_2".outbox (due_at, position);

    -- Functions, because the server keeps their plans, also behind a transaction pooler.
    CREATE FUNCTION "format_2".claim(wanted bytea, lease_ms bigint) RETURNS text
    LANGUAGE plpgsql AS $claim$
    DECLARE
      idle_limit interval := current_setting('idle_in_transaction_session_timeout');
      locked boolean := pg_try_advisory_xact_lock(hashtextextended('"format_2"' || encode(wanted, 'hex'), 0));
      -- A statement of its own, so that it sees whatever the lock's last holder committed.
      is_done boolean := (SELECT expires_at > clock_timestamp() FROM "format_2".done WHERE key = wanted);
      unused text := set_config('oncehop.claimed', 'yes', true);
    BEGIN
      IF is_done THEN RETURN 'done'; ELSIF NOT locked THEN RETURN 'busy'; END IF;
      IF NOT is_done THEN DELETE FROM "format_2".done WHERE key = wanted; END IF;
      IF idle_limit = '0' OR idle_limit > lease_ms * interval '1 ms' THEN
        unused := set_config('idle_in_transaction_session_timeout', least(lease_ms, 2147483647)::text, true);
      END IF;
      RETURN concat_ws(',', current_setting('transaction_isolation'), current_setting('transaction_read_only'),
        pg_backend_pid(), date_part('epoch', pg_postmaster_start_time()), current_setting('role'));
    END $claim$;

    -- Fails on a null expiry if the claim's transaction is over, since the setting went with it.
    CREATE FUNCTION "format_2".complete(claimed bytea, ttl_ms bigint) RETURNS void
    LANGUAGE plpgsql AS $complete$ BEGIN
      INSERT INTO "format_2".done VALUES (claimed, CASE current_setting('oncehop.claimed', true)
        WHEN 'yes' THEN clock_timestamp() + ttl_ms * interval '1 ms' END);
    END $complete$;
    INSERT INTO "format_2".migrations (version) VALUES (1);
  END IF;

  IF NOT EXISTS (SELECT FROM "format_2".migrations WHERE version = 2) THEN
    -- Running handlers hold the tables, and other claims queue behind an upgrade that waits for them.
    IF current_setting('lock_timeout') = '0' THEN PERFORM set_config('lock_timeout', '8s', true); END IF;
    ALTER TABLE "format_2".done ADD COLUMN fingerprint bigint;
    ALTER TABLE "format_2".outbox ADD COLUMN namespace text NOT NULL DEFAULT '',
      ADD COLUMN priority smallint, ADD COLUMN expiration_ms bigint;
    DROP INDEX "format_2".outbox_due;
    CREATE INDEX outbox_due ON "format_2".outbox (namespace, due_at, position);

    CREATE TABLE "format_2".members (
      key   bytea NOT NULL,
      name  bytea NOT NULL,
      score bigint NOT NULL,
      value bytea NOT NULL,
      PRIMARY KEY (key, name)
    );
    CREATE INDEX members_order ON "format_2".members (key, score);

    -- The marker is written here, and exists for others only if the transaction commits.
    -- The insert waits only for a batch, which holds the event without the lock.
    CREATE FUNCTION "format_2".claim_2(wanted bytea, lease_ms text, ttl_ms bigint, digits bigint)
    RETURNS text LANGUAGE plpgsql SET lock_timeout = '500ms' AS $claim$
    DECLARE
      locked boolean := pg_try_advisory_xact_lock(hashtextextended('"format_2"' || encode(wanted, 'hex'), 0));
      answer text;
    BEGIN
      -- At repeatable read the snapshot is older than the lock, and may lack a marker. An insert sees
      -- past it, and fails with a serialization failure.
      IF locked THEN
        INSERT INTO "format_2".done VALUES (wanted, clock_timestamp() + ttl_ms * interval '1 ms', digits)
          ON CONFLICT DO NOTHING;
      END IF;
      IF NOT FOUND THEN
        SELECT concat_ws(',', 'done', fingerprint) INTO answer
          FROM "format_2".done WHERE key = wanted AND expires_at > clock_timestamp();
        IF FOUND THEN RETURN answer; ELSIF NOT locked THEN RETURN 'busy'; END IF;
        INSERT INTO "format_2".done VALUES (wanted, clock_timestamp() + ttl_ms * interval '1 ms', digits)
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
    CREATE FUNCTION "format_2".claim_all(wanted bytea[], digits bigint[], until timestamptz, give_up timestamptz)
    RETURNS TABLE (refused bytea, answer text) LANGUAGE plpgsql SET lock_timeout = '5ms' AS $claim$
    DECLARE
      half integer := cardinality(wanted) / 2;
      taken bytea[];
      rest bytea[];
    BEGIN
      WITH added AS (
        INSERT INTO "format_2".done SELECT k, until, d FROM unnest(wanted, digits) AS event (k, d)
        ON CONFLICT DO NOTHING RETURNING key
      ) SELECT array_agg(key) INTO taken FROM added;
      IF cardinality(taken) = cardinality(wanted) THEN RETURN; END IF;
      rest := ARRAY (SELECT unnest(wanted) EXCEPT SELECT unnest(taken));
      WITH expired AS (
        UPDATE "format_2".done SET expires_at = until, fingerprint = digits[array_position(wanted, key)]
        WHERE key = ANY (rest) AND expires_at <= clock_timestamp() RETURNING key
      ) SELECT array_agg(key) INTO taken FROM expired;
      RETURN QUERY SELECT k, coalesce((SELECT concat_ws(',', 'done', fingerprint) FROM "format_2".done WHERE key = k), 'busy')
        FROM (SELECT unnest(rest) EXCEPT SELECT unnest(taken)) AS event (k);
    EXCEPTION WHEN lock_not_available OR serialization_failure THEN
      IF half = 0 OR clock_timestamp() > give_up THEN
        RETURN QUERY SELECT unnest(wanted), 'busy';
      ELSE
        RETURN QUERY SELECT * FROM "format_2".claim_all(wanted[:half], digits[:half], until, give_up);
        RETURN QUERY SELECT * FROM "format_2".claim_all(wanted[half + 1:], digits[half + 1:], until, give_up);
      END IF;
    END $claim$;
    INSERT INTO "format_2".migrations (version) VALUES (2);
  END IF;
END $oncehop$;

INSERT INTO format_2.done VALUES
  ('/shop/format-2:done', 'infinity', 717041146777044502),
  ('/shop/format-2:reused', 'infinity', 610934872600964818);
INSERT INTO format_2.notes VALUES
  ('/shop/format-2:retrying', 'step:charge', '{"value":"ch_1","fingerprint":"610934872600964818"}', 'infinity'),
  ('/shop/format-2:crashing', 'crashes', '4', 'infinity'),
  ('/shop/format-2:�vhost', 'vhost', '/', 'infinity');
INSERT INTO format_2.outbox (namespace, event_id, exchange, routing_key, type, content_type, headers, body) VALUES (
  'shop', 'unsent', '', 'format-2', 'order.placed', 'application/json',
  '\x0000000d0674656e616e74530000000161',
  '{"event_id":"unsent","created_at":"2027-01-02T09:30:00.123Z","payload":{"cents":500}}'
);
