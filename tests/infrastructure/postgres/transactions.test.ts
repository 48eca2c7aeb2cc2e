import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { inspect } from "node:util";
import pg from "pg";
import { IdempotencyGuard } from "../../../src/index.ts";
import { postgresStore } from "../../../src/infrastructure/postgres/index.ts";
import { storeConformance } from "../../../src/testing/index.ts";
import { onPostgres, ownPostgresStore } from "../../support/postgres.ts";
import { startProxy } from "../../support/proxy.ts";
import { createRig } from "../../support/rig.ts";
import { needsPostgres, postgresUrl } from "../../support/servers.ts";
import { gate, until } from "../../support/until.ts";

describe("postgresStore conforms", needsPostgres, () => {
  for (const each of storeConformance(() => ownPostgresStore())) test(each.name, () => each.run());
});

describe("a claim's transaction", needsPostgres, () => {
  const admin = new pg.Pool({ connectionString: postgresUrl, max: 2 });
  after(() => admin.end());

  /** A rig whose store goes through a proxy, and a ledger table with no unique constraint. */
  const it = (name, body, options = {}) =>
    void test(name, async () => {
      const proxy = await startProxy(postgresUrl);
      const rig = createRig(onPostgres({ url: proxy.url, ...options }));
      const ledger = `${rig.store.schema}.ledger`;
      await rig.store.ready();
      await admin.query(`CREATE TABLE ${ledger} (attempt integer)`);
      try {
        await body({
          ...rig,
          proxy,
          write: ({ tx, attempt }) => tx.query(`INSERT INTO ${ledger} VALUES ($1)`, [attempt]),
          rows: async () =>
            (await admin.query(`SELECT * FROM ${ledger}`)).rows.map((row) => row.attempt),
        });
      } finally {
        await rig.close();
        await proxy.close();
      }
    });

  it("commits the successful attempt's writes once, with the marker", async (rig) => {
    await rig.start({ handle: (_, c) => rig.write(c).then(() => assert.equal(c.attempt, 2)) });
    await rig.publish(1, { id: "e" });
    await rig.seen("handled");
    await Promise.all([rig.publish(1, { id: "e" }), rig.publish(1, { id: "e" })]);
    await rig.seen("duplicate", 2);
    assert.deepEqual(await rig.rows(), [2]);
  });

  it("commits none of the handler's writes when the marker cannot be written", async (rig) => {
    await admin.query(`ALTER TABLE ${rig.store.schema}.done ADD CHECK (false)`);
    await rig.start({ handle: (_, context) => rig.write(context) });
    await rig.publish(1);
    const [{ error }] = await rig.seen("parked");
    assert.deepEqual([error.code, await rig.rows()], ["ROLLED_BACK", []]);
  });

  it("treats a swallowed SQL error as a failed attempt, and names it", async (rig) => {
    await rig.start({
      async handle(_, context) {
        await rig.write(context);
        if (context.attempt === 1) await context.tx.query("SELECT 1 / 0").catch(() => {});
      },
    });
    await rig.publish(1);
    await rig.seen("handled");
    const [{ error }] = rig.of("retried");
    assert.equal(error.code, "ROLLED_BACK");
    assert.match(error.message, /went on after a failed statement: division by zero/);
    assert.deepEqual(await rig.rows(), [2]);
  });

  it("allows savepoints, and is never done once the handler has ended it", async (rig) => {
    const statements = ["SAVEPOINT a; ROLLBACK TO a", " commit", "SELECT 1; ROLLBACK"];
    await rig.start({
      retryDelaysMs: [],
      async handle({ payload }, context) {
        await rig.write(context);
        await context.tx.query(statements[payload.n]);
      },
    });
    for (const n of statements.keys()) await rig.publish(n, { id: `e${n}` });
    await rig.seen("handled");
    const parked = Object.fromEntries(
      (await rig.seen("parked", 2)).map((r) => [r.eventId, r.error]),
    );
    assert.match(parked.e1.message, /already a transaction/);
    assert.match(parked.e2.message, /the handler ended it/);
    assert.deepEqual(await rig.rows(), [1]);
  });

  it("parks at once for a COMMIT wherever it stands, even if the refusal is swallowed", async (rig) => {
    const statements = ["-- note\n/* more */ BEGIN", "SELECT 1; COMMIT", { submit() {} }];
    await rig.start({
      async handle({ payload }, context) {
        await rig.write(context);
        await Promise.resolve()
          .then(() => context.tx.query(statements[payload.n]))
          .catch(() => {});
      },
    });
    for (const n of statements.keys()) await rig.publish(n);
    const reasons = (await rig.seen("parked", 3)).map(({ reason }) => reason);
    assert.deepEqual([reasons, await rig.rows()], [Array(3).fill("permanent"), [1]]);
  });

  it("takes callbacks, and a handler that switches role", async (rig) => {
    await rig.start({
      async handle(_, context) {
        await rig.write(context);
        const error = await new Promise((done) =>
          context.tx.query("SET LOCAL ROLE pg_monitor", [], done),
        );
        assert.ifError(error);
      },
    });
    await rig.publish(1);
    await rig.seen("handled");
    assert.deepEqual(await rig.rows(), [1]);
  });

  it("refuses a lazy query that a step returns, as an ORM's is", async (rig) => {
    await rig.start({
      handle: (_, c) => c.step("a", () => ({ then: (...ends) => rig.write(c).then(...ends) })),
    });
    await rig.publish(1);
    assert.match(
      (await rig.seen("parked"))[0].error.message,
      /context.tx was used inside the step/,
    );
  });

  it(
    "tells a guard inside a handler that the pool is used up, and does not hang",
    async (rig) => {
      const guard = new IdempotencyGuard(rig.store, { scope: "inner" });
      await rig.start({ retryDelaysMs: [], handle: () => guard.run("a", () => {}) });
      await rig.publish(1);
      assert.match((await rig.seen("parked"))[0].error.message, /a pool of its own/);
    },
    { pool: { max: 2 }, timeoutMs: 2000 },
  );

  it(
    "is refused at start-up if it would be serializable",
    (rig) => assert.rejects(rig.start({ handle() {} }), /cannot be serializable by default/),
    { pool: { options: "-c default_transaction_isolation=serializable" } },
  );

  it("refuses tx inside a step, where a retry would skip the write", async (rig) => {
    await rig.start({ handle: (_, c) => c.step("a", () => rig.write(c).then(() => {})) });
    await rig.publish(1);
    assert.match(
      (await rig.seen("parked"))[0].error.message,
      /context.tx was used inside the step/,
    );
  });

  it("ends at the timeout: its locks go, and the handler can neither write nor commit", async (rig) => {
    const late = gate();
    await rig.start({
      timeoutMs: 500,
      async handle(_, context) {
        await rig.write(context);
        if (context.attempt > 1) return;
        await context.tx.query("SELECT pg_sleep(600)").catch(() => {});
        late.open(await rig.write(context).catch((error) => error.code));
      },
    });
    await rig.publish(1);
    assert.equal(await late.opened, "ROLLED_BACK");
    const [{ attempt }] = await rig.seen("handled");
    assert.equal(rig.of("retried")[0].error.code, "TIMEOUT");
    assert.deepEqual([attempt, await rig.rows()], [2, [2]]);
  });

  it(
    "spends attempts when the server ends only this connection, so nothing loops",
    async (rig) => {
      const isGone = async (pid) =>
        (await admin.query("SELECT FROM pg_stat_activity WHERE pid = $1", [pid])).rowCount === 0;
      await rig.start({
        async handle(_, context) {
          const { rows } = await context.tx.query("SELECT pg_backend_pid() AS pid");
          await until("the server ends the idle transaction", () => isGone(rows[0].pid));
        },
      });
      await rig.publish(1);
      const [{ reason, error }] = await rig.seen("parked");
      assert.deepEqual([reason, rig.of("retried").length], ["exhausted", 1]);
      assert.match(error.message, /idle-in-transaction timeout/);
    },
    { pool: { idle_in_transaction_session_timeout: 500 } },
  );

  it("spends no attempt when the database was down", async (rig) => {
    let runs = 0;
    await rig.start({
      retryDelaysMs: [],
      async handle(_, context) {
        await rig.write(context);
        if (runs++ > 0) return;
        await rig.proxy.refuse();
        rig.proxy.reset();
        await rig.write(context);
      },
    });
    await rig.publish(1);
    assert.equal((await rig.seen("postponed"))[0].reason, "interrupted");
    await rig.seen("waiting");
    await rig.proxy.restore();
    await rig.seen("handled");
    assert.deepEqual(await rig.rows(), [1]);
  });

  it("whose commit went through unanswered is done, not run again", async (rig) => {
    let runs = 0;
    await rig.start({
      handle: (_, c) => rig.write(c).then(() => ++runs && rig.proxy.dropReplies()),
    });
    await rig.publish(1);
    await until("the commit lands", async () => (await rig.rows()).length === 1);
    await rig.proxy.restore();
    rig.proxy.reset();
    await until("it is settled", () => rig.of("handled").length + rig.of("duplicate").length === 1);
    assert.deepEqual([runs, await rig.rows()], [1, [1]]);
  });

  it(
    "leaves one connection free, and waiting for one does not count towards timeoutMs",
    async (rig) => {
      let [running, most] = [0, 0];
      await rig.start({
        ...{ prefetch: 30, timeoutMs: 1500, leaseMs: 1500, retryDelaysMs: [] },
        async handle(_, { tx }) {
          most = Math.max(most, ++running);
          await Promise.all([rig.store.pool.query("SELECT"), tx.query("SELECT pg_sleep(0.15)")]);
          running--;
        },
      });
      await Promise.all(Array.from({ length: 30 }, (_, n) => rig.publish(n)));
      await rig.seen("handled", 30);
      assert.deepEqual([most, rig.of("postponed")], [2, []]);
    },
    { pool: { max: 3 } },
  );

  it(
    "serves the guard by itself, under repeatable read too",
    async (rig) => {
      const guard = new IdempotencyGuard(rig.store, { scope: "webhook" });
      const run = () =>
        guard
          .run("e", ({ tx }) => rig.write({ tx, attempt: 1 }))
          .catch((e) => assert.equal(e.code, "BUSY"));
      await Promise.all(Array.from({ length: 20 }, run));
      assert.deepEqual([(await run()).ran, await rig.rows()], [false, [1]]);
    },
    { pool: { options: "-c default_transaction_isolation=repeatable\\ read" } },
  );
});

test("a pool of one is refused", () => {
  assert.throws(() => postgresStore(new pg.Pool({ max: 1 })), /max of at least 2/);
});

test(
  "a wrong password ends the start with the cause and without the password",
  needsPostgres,
  async () => {
    const url = Object.assign(new URL(postgresUrl), { password: "s3cret-guess" }).href;
    const rig = createRig(onPostgres({ url }));
    const error = await rig.start({ handle() {} }).catch((thrown) => thrown);
    await rig.close();
    assert.equal(error.code, "ACCESS_REFUSED");
    assert.doesNotMatch(inspect([error, rig.reports], { depth: 9 }), /s3cret/);
  },
);
