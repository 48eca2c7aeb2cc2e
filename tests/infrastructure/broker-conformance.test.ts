import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { describe, test } from "node:test";
import { memoryBroker } from "../../src/index.ts";
import { rabbitmq } from "../../src/infrastructure/rabbitmq/index.ts";
import { needsRabbitmq, rabbitmqUrl } from "../support/servers.ts";
import { uniqueName, until } from "../support/until.ts";

const NOTHING = { exchanges: [], queues: [], bindings: [], foreignQueues: [] };
const range = (length) => Array.from({ length }, (_, n) => String(n));
const texts = (deliveries) => deliveries.map(({ body }) => Buffer.from(body).toString());
const codeOf = (promise) => promise.then(String, (error) => error.code);

/** A broker with a queue name of its own, and short ways to use both. */
function bench(broker) {
  const queue = uniqueName();
  const declare = (topology) => broker.declare({ ...NOTHING, ...topology });
  const send = (text, fields = {}) => {
    const message = { body: Buffer.from(text), exchange: "", routingKey: queue, headers: {} };
    return broker.publish({ ...message, messageId: "same-id", ...fields });
  };

  async function listen(prefetch = 1000, name = queue) {
    const got: any[] = [];
    const subscription = await broker.consume(name, prefetch, (delivery) => got.push(delivery));
    const first = (count) => until(`${count} deliveries`, () => got.length >= count && got);
    return { got, first, ...{ subscription, close: () => subscription.close() } };
  }

  /** All that a queue holds. What it returned earlier comes before the marker. */
  async function drain(name = queue) {
    const { got, close } = await listen(1000, name);
    const marker = () => send("end", { routingKey: name });
    await until("the queue has room", async () => (await codeOf(marker())) !== "QUEUE_FULL");
    await until("the marker arrives", () => texts(got).includes("end"));
    for (const delivery of got) delivery.ack();
    await close();
    return got.slice(0, -1);
  }

  const create = (spec = {}, ...others) =>
    declare({
      queues: [...others, { name: queue, ...spec }].map((q) => ({ type: "quorum", ...q })),
    });
  const fill = (count) => Promise.all(range(count).map((text) => send(text)));
  return { broker, queue, declare, create, send, fill, listen, drain };
}

const RULES: Record<string, (b: ReturnType<typeof bench>) => Promise<void>> = {
  async "delivers confirmed messages in order, with their properties"(b) {
    const nested = { list: [1, "é", null, [true]], bytes: Uint8Array.of(0, 255) };
    const fields = {
      ...{ messageId: "é-1", type: "t", contentType: "text/plain", contentEncoding: "identity" },
      ...{ correlationId: "c", timestamp: new Date(1_800_000_000_000) },
      headers: { int: 3_000_000_000, big: 2n ** 62n, real: 0.1, at: new Date(1000), nested },
    };
    await b.create();
    await Promise.all([b.send("", fields), b.fill(200)]);
    const [first, ...rest] = await b.drain();
    assert.deepEqual(texts([first, ...rest]), ["", ...range(200)]);
    const expected = { ...fields, exchange: "", routingKey: b.queue, redelivered: false };
    for (const [name, value] of Object.entries(expected)) {
      // A quorum queue adds headers of its own.
      const actual = name === "headers" ? { ...first.headers } : first[name];
      if (name === "headers") delete actual["x-delivery-count"];
      assert.deepEqual(actual, value, name);
    }
  },

  async "counts waiting messages and consumers, and never creates a queue by asking"(b) {
    assert.equal(await b.broker.keepsReturned(b.queue), false);
    assert.equal(await b.broker.inspect(b.queue), "missing");
    await b.create();
    await b.fill(5);
    assert.deepEqual(await b.broker.inspect(b.queue), { messages: 5, consumers: 0 });
    await (await b.listen(2)).first(2);
    assert.deepEqual(await b.broker.inspect(b.queue), { messages: 3, consumers: 1 });
    assert.equal(await b.broker.keepsReturned(b.queue), true);
  },

  async "requeues the oldest unsettled delivery alone"(b) {
    await b.create();
    await b.fill(3);
    const { first, subscription } = await b.listen();
    const [acked, , held] = await first(3);
    await subscription.cancel();
    acked.ack();
    subscription.requeueOldest();
    await until("it is back", async () => (await b.broker.inspect(b.queue)).messages === 1);
    assert.deepEqual([texts(await b.drain()), held.live], [["1"], true]);
  },

  async "rejects only the unroutable among many publishes, though all share one id"(b) {
    await b.create();
    const sends = range(100).map((text) => b.send(text));
    const strays = [b.send("7", { routingKey: uniqueName() }), b.send("8", { exchange: "absent" })];
    sends.push(b.send("7"));
    const codes = await Promise.all([...strays, ...sends].map(codeOf));
    assert.deepEqual(codes, ["UNROUTABLE", "UNROUTABLE", ...sends.map(() => "undefined")]);
    assert.deepEqual(texts(await b.drain()), [...range(100), "7"]);
  },

  async "routes by topic, key and fanout, to each queue once"(b) {
    const [topic, direct, fanout] = [uniqueName(), uniqueName(), uniqueName()];
    const to = { queue: b.queue };
    await assert.rejects(b.send("early", { exchange: topic }), { code: "UNROUTABLE" });
    await b.declare({
      exchanges: Object.entries({ topic, direct, fanout }).map(([type, name]) => ({ name, type })),
      queues: [{ name: b.queue, type: "classic" }],
      bindings: [
        ...["a.*", "a.b.#"].map((key) => ({ exchange: topic, key, to })),
        { exchange: direct, key: "a.*", to: { exchange: fanout } },
        { exchange: fanout, key: "", to },
      ],
    });
    const routed = async (exchange, keys) => {
      const codes = keys.map((routingKey) => codeOf(b.send("x", { exchange, routingKey })));
      return (await Promise.all(codes)).map((code) => code !== "UNROUTABLE");
    };
    const keys = ["a.b", "a", "a.b.c.d", "a.c.d", "a.*"];
    assert.deepEqual(await routed(topic, keys), [true, false, true, false, true]);
    assert.deepEqual(await routed(direct, keys), [false, false, false, false, true]);
    assert.equal((await b.drain()).length, 4);
  },

  async "holds back what is over the prefetch until an ack makes room"(b) {
    await b.create();
    await b.fill(5);
    const slow = await b.listen(2);
    (await slow.first(2))[1].ack();
    await slow.first(3);
    assert.deepEqual(texts(await b.drain()), ["3", "4"]);
    assert.deepEqual(texts(slow.got), ["0", "1", "2"]);
  },

  async "redelivers exactly the unsettled, whatever the order of the acks"(b) {
    await b.create();
    await b.fill(8);
    const { first, close } = await b.listen();
    const got = await first(8);
    for (const index of [6, 1, 0, 3, 7, 1]) got[index].ack();
    assert.equal(got[2].live, true);
    await close();
    assert.equal(got[2].live, false);
    got[2].ack();
    got[4].reject();
    const again = await b.drain();
    assert.deepEqual(texts(again), ["2", "4", "5"]);
    assert(again.every(({ redelivered }) => redelivered));
  },

  async "keeps a message however often it is redelivered"(b) {
    await b.create();
    await b.send("kept");
    for (let round = 0; round < 25; round++) {
      const { first, close } = await b.listen();
      await first(1).then(close);
    }
    assert.deepEqual(texts(await b.drain()), ["kept"]);
  },

  async "after a cancel delivers no more, and still takes acks"(b) {
    await b.create();
    await b.send("before");
    const { got, first, subscription, close } = await b.listen();
    await first(1);
    await subscription.cancel();
    await b.send("after");
    got[0].ack();
    await close();
    assert.deepEqual([texts(got), texts(await b.drain())], [["before"], ["after"]]);
  },

  async "dead-letters a rejected message, and settles each delivery once"(b) {
    const dead = uniqueName();
    await b.create({ deadLetterTo: dead }, { name: dead });
    await b.fill(2);
    const [acked, rejected] = await (await b.listen()).first(2);
    for (const settle of ["ack", "reject"]) acked[settle]();
    for (const settle of ["reject", "ack", "reject"]) rejected[settle]();
    const [letter] = await (await b.listen(10, dead)).first(1);
    const { queue, reason } = letter.headers["x-death"][0];
    assert.deepEqual([texts([letter]), queue, reason], [["1"], b.queue, "rejected"]);
    assert.equal(rejected.live, true);
  },

  async "dead-letters an expired message, whose copy has no trace of that"(b) {
    const [delay, side] = [uniqueName(), uniqueName()];
    await b.create({}, { name: side }, { name: delay, ttlMs: 50, deadLetterTo: b.queue });
    const headers = { kept: 1, changed: 1, removed: 1 };
    await b.send("late", { routingKey: delay, type: "t", headers });
    const [late] = await (await b.listen()).first(1);
    assert.equal(late.headers["x-death"][0].reason, "expired");

    await late.copyTo(side, { changed: "2", removed: undefined, added: true });
    const [copy] = await b.drain(side);
    const { "x-delivery-count": count, ...rest } = copy.headers;
    assert.deepEqual(rest, { kept: 1, changed: "2", added: true });
    assert.deepEqual([texts([copy]), copy.messageId, copy.type], [["late"], "same-id", "t"]);
    await assert.rejects(late.copyTo(uniqueName(), {}), { code: "UNROUTABLE" });
    await assert.rejects(late.copyTo(side, { big: "x".repeat(140_000) }), { code: "TOO_LARGE" });
  },

  async "refuses headers that cannot be sent, and goes on"(b) {
    await b.create();
    const refused = [{ a: "é".repeat(70_000) }, { a: NaN }, { a: new Map() }, { a: 2n ** 64n }];
    const codes = await Promise.all(refused.map((headers) => codeOf(b.send("x", { headers }))));
    assert.deepEqual(codes, ["TOO_LARGE", ...Array(3).fill("INVALID_OPTIONS")]);
    await b.send("fits", { headers: { a: "x".repeat(130_000) } });
    assert.deepEqual(texts(await b.drain()), ["fits"]);
  },

  async "declares twice, and refuses other settings without harm to the queue"(b) {
    await b.create({ maxLength: 2 ** 31 });
    await b.send("kept");
    await b.create({ maxLength: 2 ** 31 });
    const message = new RegExp(`${b.queue}.*2147483648|2147483648.*${b.queue}`);
    await assert.rejects(b.create({ maxLength: 7 }), { code: "TOPOLOGY_CONFLICT", message });
    const asType = (type) => b.declare({ exchanges: [{ name: b.queue, type }] });
    await asType("topic");
    await assert.rejects(asType("direct"), { code: "TOPOLOGY_CONFLICT", message: /topic/ });
    assert.deepEqual(texts(await b.drain()), ["kept"]);
  },

  async "names every missing foreign queue, and creates none"(b) {
    const [one, two] = [uniqueName(), uniqueName()];
    await b.create();
    await b.declare({ foreignQueues: [b.queue] });
    await assert.rejects(b.declare({ foreignQueues: [one, b.queue, two] }), {
      code: "QUEUE_MISSING",
      message: new RegExp(`named "${one}", "${two}" exists`),
    });
    await assert.rejects(b.listen(1, one), { code: "UNAVAILABLE" });
  },

  async "delivers to a single active consumer, and to the next when that one leaves"(b) {
    await b.create({ singleActiveConsumer: true });
    const [active, standby] = [await b.listen(), await b.listen()];
    await b.fill(4);
    for (const delivery of (await active.first(4)).slice(0, 3)) delivery.ack();
    assert.equal(standby.got.length, 0);
    await active.close();
    assert.deepEqual(texts(await standby.first(1)), ["3"]);
  },

  async "on closing confirms what is under way, ends subscriptions and refuses the rest"(b) {
    await b.create();
    await b.send("held");
    const { first, subscription } = await b.listen();
    const [held] = await first(1);
    await Promise.all([b.fill(20), b.broker.close(), b.broker.close()]);
    assert.equal(held.live, false);
    await Promise.all([subscription.cancel(), subscription.close()]);
    const calls = [b.send("x"), b.create(), b.listen(), held.copyTo(b.queue, {})];
    assert.deepEqual(await Promise.all(calls.map(codeOf)), Array(4).fill("CLOSED"));
  },
};

for (const type of ["quorum", "classic"]) {
  for (const limit of [{ maxLength: 5 }, { maxBytes: 500 }]) {
    RULES[`a ${type} queue at its ${Object.keys(limit)[0]} refuses, and drops nothing`] = async (
      b,
    ) => {
      await b.create({ type, ...limit });
      const accepted: string[] = [];
      for (const text of range(20).map((n) => n.padEnd(100))) {
        const code = await codeOf(b.send(text));
        if (code === "undefined") accepted.push(text);
        else assert.equal(code, "QUEUE_FULL");
      }
      // A quorum queue tells publishers that it is full only after it has overshot.
      assert(accepted.length >= 5 && accepted.length < 20, `took ${accepted.length}`);
      assert.deepEqual(texts(await b.drain()), accepted);
    };
  }
}

function conforms(name, options, createBroker) {
  describe(name, options, () => {
    for (const [rule, run] of Object.entries(RULES)) {
      test(rule, async () => {
        const broker = createBroker();
        await run(bench(broker)).finally(() => broker.close());
      });
    }
  });
}

conforms("memoryBroker", {}, memoryBroker);
conforms("rabbitmq", needsRabbitmq, () => rabbitmq(rabbitmqUrl));
