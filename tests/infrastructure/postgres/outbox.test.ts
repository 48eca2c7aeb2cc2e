import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import * as v from "valibot";
import { createPublisher, declareTopology, defineEvent, logObserver } from "../../../src/index.ts";
import { inTransaction, onPostgres } from "../../support/postgres.ts";
import { range, withRig } from "../../support/rig.ts";
import { needsPostgres } from "../../support/servers.ts";
import { gate, until } from "../../support/until.ts";

const rowsOf = async ({ store }) =>
  (await store.pool.query(`SELECT * FROM ${store.schema}.outbox`)).rows;

describe("the outbox", needsPostgres, () => {
  const it = (name, body) => void test(name, withRig(onPostgres, body));

  it("publishes what a request committed, whole, and nothing that it rolled back", async (rig) => {
    const got: any[] = [];
    await rig.start({
      handle: ({ id, payload }, c) =>
        got.push([
          id,
          payload,
          c.headers,
          c.correlationId,
          c.properties.priority,
          c.properties.expirationMs,
        ]),
    });
    const options = {
      id: "it's \\ $1 😀",
      correlationId: "');--",
      priority: 0,
      expirationMs: 2 ** 32,
      headers: { at: new Date(1000), raw: Uint8Array.of(0) },
    };
    await inTransaction(
      rig,
      (outbox) => createPublisher(outbox, rig.event).publish({ n: 1 }),
      "ROLLBACK",
    );
    await inTransaction(rig, (outbox) =>
      createPublisher(outbox, rig.event).publish({ n: 2 }, options),
    );
    await rig.seen("handled");
    await until("the row goes", async () => (await rowsOf(rig)).length === 0);
    assert.deepEqual(got, [
      [options.id, { n: 2 }, options.headers, options.correlationId, 0, 2 ** 32],
    ]);
  });

  it("refuses a pool, and a client that is outside a transaction", async (rig) => {
    const { store } = rig;
    await store.ready();
    const refusal = { code: "INVALID_OPTIONS", message: /pass the client that ran BEGIN/ };
    assert.throws(() => store.outbox(store.pool), refusal);
    const client = await store.pool.connect();
    const publish = (to) => createPublisher(store.outbox(to), rig.event).publish({ n: 1 });
    try {
      await assert.rejects(publish(client), refusal);
      await assert.rejects(publish({ query: (text) => store.pool.query(text) }), refusal);
      await client.query("BEGIN; COMMIT");
      await assert.rejects(publish(client), refusal);
    } finally {
      client.release();
    }
    assert.deepEqual(await rowsOf(rig), []);
  });

  it("is shared by several relays, which send each row once", async (rig) => {
    await declareTopology(rig.broker, [rig.consumer({ handle() {} })]);
    await inTransaction(rig, async (outbox) => {
      for (let n = 0; n < 1600; n++) await createPublisher(outbox, rig.event).publish({ n });
    });
    const relays = [1, 2, 3].map(() => rig.store.startRelay(rig.broker));
    await until("the outbox is empty", async () => (await rowsOf(rig)).length === 0);
    await Promise.all(relays.map((relay) => relay.stop()));
    const ids = rig.broker.peek(rig.queue).map(({ messageId }) => messageId);
    assert.deepEqual([ids.length, new Set(ids).size], [1600, 1600]);
  });

  it("keeps the order of commits among several relays, though one hangs for good", async (rig) => {
    await rig.store.ready();
    const arrived: number[] = [];
    const commit = (n) =>
      inTransaction(rig, (outbox) =>
        createPublisher(outbox, rig.event).publish({ n }, { id: `${n}` }),
      );
    const taken = gate();
    const hanging = rig.store.startRelay({ publish: () => (taken.open(), gate().opened) });
    await commit(0);
    await taken.opened;
    for (const ms of [0, 3, 20]) {
      // Each connection delivers in order, and takes a time of its own.
      rig.store.startRelay({
        publish: ({ messageId }) => sleep(ms).then(() => arrived.push(Number(messageId))),
      });
    }
    void hanging.stop();
    for (let n = 1; n < 1200; n++) await commit(n);
    await until("the outbox is empty", async () => (await rowsOf(rig)).length === 0);
    assert.deepEqual([...new Set(arrived)], range(1200));
  });

  it("passes by a row that is not confirmed, and deletes it when it is", async (rig) => {
    const [sent, confirmed] = [[] as string[], gate()];
    const commit = (id) =>
      inTransaction(rig, (outbox) => createPublisher(outbox, rig.event).publish({ n: 1 }, { id }));
    await commit("stuck");
    rig.store.startRelay({
      publish: async ({ messageId }) => sent.push(messageId) === 1 && confirmed.opened,
    });
    await until("it is sent", () => sent.length === 1);
    await commit("next");
    await until("the next is sent", () => sent.length === 2);
    confirmed.open();
    await until("the outbox is empty", async () => (await rowsOf(rig)).length === 0);
    assert.deepEqual(sent, ["stuck", "next"]);
  });

  it("keeps an unroutable row, says why, passes it by, and sends it once it can", async (rig) => {
    const Lost = defineEvent({ routingKey: `${rig.queue}-later`, payload: v.object({}) });
    await inTransaction(rig, async (outbox) => {
      await createPublisher(outbox, Lost).publish({}, { id: "lost" });
      await createPublisher(outbox, rig.event).publish({ n: 1 });
    });
    await rig.start({ handle() {} });
    await rig.seen("handled");
    const [{ eventId, error }] = await rig.seen("relay-failed");
    assert.deepEqual([eventId, error.code], ["lost", "UNROUTABLE"]);
    const row = await until("the failure is recorded", async () =>
      (await rowsOf(rig)).find((r) => r.failures),
    );
    assert.match(row.last_error, /there is no queue/);

    await rig.start({ queue: Lost.routingKey, event: Lost, handle() {} });
    assert.equal((await rig.seen("handled", 2))[1].eventId, "lost");
  });
});

test(
  "a thousand rows that keep failing are one line in the log",
  needsPostgres,
  withRig(onPostgres, async (rig) => {
    const lines: any[] = [];
    const log = logObserver({
      warn: (fields, message) => lines.push([message, fields.code]),
    } as any);
    let failures = 0;
    await inTransaction(rig, (outbox) =>
      createPublisher(outbox, rig.event).publishAll(
        range(1000).map((n) => ({ payload: { n } })),
        { concurrency: 1 },
      ),
    );
    rig.store.startRelay(rig.broker, (report) => (failures++, log(report)));
    await until("each has failed twice", () => failures >= 2000);
    assert.deepEqual(lines, [["relay-failed", "UNROUTABLE"]]);
  }),
);
