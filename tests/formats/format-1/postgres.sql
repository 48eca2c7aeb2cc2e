DO $oncehop$ BEGIN
  PERFORM pg_advisory_xact_lock(hashtextextended('oncehop migration', 0));
  IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'format_1') THEN
    CREATE SCHEMA "format_1";
  END IF;
  CREATE TABLE IF NOT EXISTS "format_1".migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
  );

  IF NOT EXISTS (SELECT FROM "format_1".migrations WHERE version = 1) THEN
    CREATE TABLE "format_1".done (
      key        bytea PRIMARY KEY,
      expires_at timestamptz NOT NULL
    );
    CREATE INDEX done_expiry ON "format_1".done (expires_at);

    CREATE TABLE "format_1".notes (
      key        bytea NOT NULL,
      name       bytea NOT NULL,
      value      bytea NOT NULL,
      expires_at timestamptz NOT NULL,
      PRIMARY KEY (key, name)
    );
    CREATE INDEX notes_expiry ON "format_1".notes (expires_at);

    CREATE TABLE "format_1".outbox (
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
    CREATE INDEX outbox_due ON "format_1".outbox (due_at, position);
    INSERT INTO "format_1".migrations (version) VALUES (1);
  END IF;
END $oncehop$;


INSERT INTO format_1.done VALUES ('format-1:done', 'infinity');
INSERT INTO format_1.notes VALUES
  ('format-1:retrying', 'step:charge', '{"value":"ch_1"}', 'infinity'),
  ('format-1:crashing', 'crashes', '4', 'infinity');
INSERT INTO format_1.outbox (event_id, exchange, routing_key, type, content_type, headers, body) VALUES (
  'unsent', '', 'format-1', 'order.placed', 'application/json',
  '\x0000000d0674656e616e74530000000161',
  '{"event_id":"unsent","created_at":"2027-01-02T09:30:00.123Z","payload":{"cents":500}}'
);
