import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { describe, test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import * as v from "valibot";
import { createPublisher, declareTopology, defineEvent, memoryBroker } from "../../../src/index.ts";
import { onBothPlatforms, withRig } from "../../support/rig.ts";
import { gate } from "../../support/until.ts";

const payload = v.object({ n: v.number() });

onBothPlatforms("a publisher", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  it("writes the envelope, and the id and name as properties", async (rig) => {
    await declareTopology(rig.broker, [rig.consumer({ handle() {} })]);
    const id = await rig.publish(7);
    const [{ body, messageId, type, contentType }] = await rig.take(rig.queue, 1);
    const { created_at, ...envelope } = JSON.parse(Buffer.from(body).toString());
    assert.deepEqual(envelope, { event_id: id, payload: { n: 7 } });
    assert.equal(new Date(created_at).toISOString(), created_at);
    assert.deepEqual([messageId, type, contentType], [id, rig.queue, "application/json"]);
  });

  it("sends headers and a correlation id that reach every attempt", async (rig) => {
    const headers = { tenant: "äö", big: 3_000_000_000, ratio: 0.1, tags: ["a", { b: true }] };
    const seen: any[] = [];
    await rig.start({
      handle(_, { attempt, correlationId, headers: { tenant, big, ratio, tags } }) {
        seen.push([attempt, correlationId, JSON.stringify({ tenant, big, ratio, tags })]);
        if (attempt === 1) throw new Error("it broke");
      },
    });
    await rig.publish(1, { headers: { ...headers, "x-oncehop-attempt": 9 }, correlationId: "c" });
    await rig.seen("handled");
    const expected = [1, 2].map((attempt) => [attempt, "c", JSON.stringify(headers)]);
    assert.deepEqual(seen, expected);
  });

  it("gives a result for each of many events, and one failure stops no other", async (rig) => {
    await declareTopology(rig.broker, [rig.consumer({ handle() {} })]);
    const events: any[] = Array.from({ length: 600 }, (_, n) => ({ payload: { n }, id: `e${n}` }));
    events[3].payload.n = "three";
    events[4].routingKey = `${rig.queue}.nowhere`;
    events[5] = { n: 5 };
    events[6] = null;
    const results: any[] = await createPublisher(rig.broker, rig.event).publishAll(events);

    const failures = results.splice(3, 4).map(({ error }) => [error.code, error.id]);
    assert.deepEqual(failures, [
      ["INVALID_PAYLOAD", "e3"],
      ["UNROUTABLE", "e4"],
      ["INVALID_OPTIONS", undefined],
      ["INVALID_OPTIONS", undefined],
    ]);
    const ids = events.toSpliced(3, 4).map(({ id }) => id);
    const sent = ids.map((id) => ({ ok: true, id }));
    assert.deepEqual(results, sent);
    const arrived = (await rig.take(rig.queue, 596)).map(({ messageId }) => messageId);
    assert.deepEqual(arrived, ids);
  });
});

describe("publishAll", () => {
  /** A publisher whose confirms the test gives, and a source that counts what is read of it. */
  function held(length, failure?) {
    const confirms: (() => void)[] = [];
    const publish = () => new Promise<void>((confirm) => confirms.push(confirm));
    const event = defineEvent({ routingKey: "q", payload });
    const source = { read: 0, closed: false };
    async function* events() {
      try {
        while (source.read < length) yield { payload: { n: 1 }, id: `e${source.read++}` };
        if (failure) throw failure;
      } finally {
        source.closed = true;
      }
    }
    const publisher = createPublisher({ ...memoryBroker(), publish }, event);
    return { confirms, source, publishAll: (options) => publisher.publishAll(events(), options) };
  }

  test("reads no faster than the broker confirms, and keeps the results in order", async () => {
    const { confirms, source, publishAll } = held(4);
    const order: number[] = [];
    const all = publishAll({ concurrency: 2, onResult: (_, index) => order.push(index) });
    for (const [index, read] of [
      [1, 2],
      [2, 3],
      [3, 4],
      [0, 4],
    ]) {
      await nextTurn();
      assert.equal(source.read, read);
      confirms[index]();
    }
    const ids = (await all).map(({ id }: any) => id);
    assert.deepEqual(ids, ["e0", "e1", "e2", "e3"]);
    assert.deepEqual(order, [1, 2, 3, 0]);
  });

  test("rejects with a failing source's error, once those in flight are reported", async () => {
    const { confirms, publishAll } = held(2, new Error("the cursor died"));
    const told: string[] = [];
    const all = publishAll({ onResult: ({ id }) => told.push(id) }).catch((e) =>
      told.push(e.message),
    );
    await nextTurn();
    for (const confirm of confirms) confirm();
    await all;
    assert.deepEqual(told, ["e0", "e1", "the cursor died"]);
  });

  test("waits for an async onResult, and closes the source when it rejects", async () => {
    const { confirms, source, publishAll } = held(Infinity);
    const saving = gate();
    const onResult = () => saving.opened.then(() => Promise.reject(new Error("cannot save")));
    const all = publishAll({ concurrency: 1, onResult });
    await nextTurn();
    confirms[0]();
    await nextTurn();
    saving.open();
    await assert.rejects(all, /cannot save/);
    assert.deepEqual(source, { read: 1, closed: true });
  });

  test("takes no events, and no bad option", async () => {
    assert.deepEqual(await held(0).publishAll(undefined), []);
    await assert.rejects(held(1).publishAll({ concurrency: 0 }), /concurrency must be a whole/);
    await assert.rejects(held(1).publishAll({ limit: 1 }), /limit is not an option/);
  });
});
