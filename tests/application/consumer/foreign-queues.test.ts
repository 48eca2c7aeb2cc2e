import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { pipeline } from "node:stream";
import { describe, test } from "node:test";
import { AMQPClient } from "@cloudamqp/amqp-client";
import * as v from "valibot";
import { ServicesUnavailable, startRabbitmq } from "../../../scripts/services/index.ts";
import * as oncehop from "../../../src/index.ts";
import { rabbitmq } from "../../../src/infrastructure/rabbitmq/index.ts";
import { createRig, onBothPlatforms, onServers, withRig } from "../../support/rig.ts";
import { needsRabbitmq, needsServers, rabbitmqUrl } from "../../support/servers.ts";
import { gate, until } from "../../support/until.ts";

const { declareTopology, defineConsumer, defineEvent, defineHandler, memoryStore } = oncehop;

const declareQueues = ({ broker }, ...queues) =>
  broker.declare({
    ...{ exchanges: [], bindings: [], foreignQueues: [] },
    queues: queues.map((queue) => ({ type: "classic", ...queue })),
  });
const fail = () => assert.fail("it broke");

onBothPlatforms("a queue that someone else owns", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  it("start-up names every missing queue, and creates none", async (rig) => {
    const { queue } = rig;
    const missing = (declare) =>
      rig.start({ declare, retryDelaysMs: [], handle() {} }).then(assert.fail, (error) => {
        assert.equal(error.code, "QUEUE_MISSING");
        return error.message.match(/q-[\w.]+/g);
      });
    assert.deepEqual(await missing("side-queues"), [queue]);
    assert.deepEqual(await missing("none"), [`${queue}.parked`, queue, `${queue}.retry.1000`]);
    await declareQueues(rig, { name: queue });
    assert.deepEqual(await missing("none"), [`${queue}.parked`, `${queue}.retry.1000`]);
  });

  it("with nothing declared, it retries and parks through the owner's queues", async (rig) => {
    const { queue } = rig;
    const delay = (ttlMs) => ({ name: `${queue}.retry.${ttlMs}`, ttlMs, deadLetterTo: queue });
    await declareQueues(rig, { name: queue }, { name: `${queue}.parked` }, delay(20), delay(1000));
    await rig.start({ declare: "none", handle: fail });
    await rig.publish(1);
    assert.equal((await rig.parked(1))[0].headers["x-oncehop-attempts"], 2);
  });

  it("nothing goes to the owner's DLX, not even a message too large to copy", async (rig) => {
    const theirs = `${rig.queue}.dead`;
    await declareQueues(rig, { name: theirs }, { name: rig.queue, deadLetterTo: theirs });
    const worker = await rig.start({ declare: "side-queues", handle: fail });
    await rig.publish(1, { id: "fails" });
    await rig.send("{", { messageId: "invalid" });
    await rig.publish(1, { id: "huge", headers: { big: "x".repeat(130_900), small: "kept" } });
    await rig.seen("parked", 3);
    await worker.stop();

    const { headers } = (await rig.parked(3)).find(({ messageId }) => messageId === "huge");
    const { big, small, "x-oncehop-dropped-headers": dropped } = headers;
    assert.deepEqual([big, small, dropped], [undefined, "kept", "big"]);
    await rig.take(theirs, 0);
    await rig.take(rig.queue, 0);
  });
});

test("a user who may not ask whether the queues exist still consumes", needsRabbitmq, async (t) => {
  const server = await startRabbitmq().catch((error) => {
    if (!(error instanceof ServicesUnavailable)) throw error;
    t.skip(error.message);
  });
  if (!server) return;
  const strict = await refusingQuestions(server.port);
  const rigAt = (url) => createRig({ broker: rabbitmq(url), store: memoryStore() });
  const [owner, user] = [rigAt(server.url), rigAt(`amqp://worker:secret@127.0.0.1:${strict.port}`)];
  try {
    await server.ctl("add_user", "worker", "secret");
    const rights = ["^$", "^amq\\.default$", `^${user.queue}$`]; // configure, write, read
    await server.ctl("set_permissions", "worker", ...rights);
    await declareTopology(owner.broker, [user.consumer({ handle() {} })]);

    await user.start({ declare: "none", handle: (_, { attempt }) => attempt < 2 && fail() });
    assert.match(strict.heard(), new RegExp(`ACCESS_REFUSED - [a-z ]+ queue '${user.queue}'`));
    await user.publish(1);
    assert.equal((await user.seen("handled"))[0].attempt, 2);
    await assert.rejects(user.start({ handle() {} }), { code: "ACCESS_REFUSED" });
  } finally {
    await Promise.all([owner.close(), user.close()]);
    strict.close();
    await server.stop();
  }
});

/**
 * Only from 4.2.6 does RabbitMQ check the rights of a user who asks about a queue. This proxy clears
 * each question's passive flag, so that every version checks them, and answers 403 in earnest.
 */
async function refusingQuestions(port) {
  const queueDeclare = Buffer.from("0032000a0000", "hex");
  let heard = "";
  const proxy = createServer((client) => {
    const broker = connect(port, "127.0.0.1").on("data", (bytes) => (heard += bytes.toString()));
    client.on("data", (bytes) => {
      const name = bytes.indexOf(queueDeclare) + queueDeclare.length;
      if (bytes.includes(queueDeclare)) bytes[name + 1 + bytes[name]] &= ~1;
      broker.write(bytes);
    });
    pipeline(broker, client, () => {});
    client.on("close", () => broker.destroy());
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  return { port: (proxy.address() as any).port, heard: () => heard, close: () => proxy.close() };
}

/** The owner's own client, which knows nothing of oncehop. */
async function withChannel(url, body) {
  const client = await new AMQPClient(url).connect();
  try {
    const channel = await client.channel();
    await channel.confirmSelect();
    return await body(channel);
  } finally {
    await client.close();
  }
}

// The steps are those of docs/migrating.md.
describe("moving from a classic queue with one TTL retry queue", needsServers, () => {
  async function migrate(rig, channel) {
    const { queue } = rig;
    const [exchange, oldRetry] = [queue, `${queue}.retry`];
    const deadLettersTo = (name) => ({
      "x-queue-type": "classic",
      "x-dead-letter-exchange": "",
      "x-dead-letter-routing-key": name,
    });
    const waiting = async (name) =>
      (await channel.queueDeclare(name, { passive: true })).messageCount;
    const publish = (messageId) =>
      channel.basicPublish(exchange, "order.placed", '{"n":1}', { messageId, deliveryMode: 2 });

    await channel.exchangeDeclare(exchange, "topic");
    await channel.queueDeclare(queue, {}, deadLettersTo(oldRetry));
    await channel.queueDeclare(oldRetry, {}, { ...deadLettersTo(queue), "x-message-ttl": 1500 });
    await channel.queueBind(queue, exchange, "order.*");
    for (const id of ["retrying", "waiting", "waiting"]) await publish(id);
    await (await channel.basicGet(queue, { noAck: false })).reject(false);
    await until("the old consumer's retry is pending", () => waiting(oldRetry));
    assert.equal(await waiting(queue), 2);

    const payload = v.object({ n: v.number() });
    const runs: string[] = [];
    const stopping = gate();
    const handlers = [
      defineHandler({
        event: defineEvent({ exchange, routingKey: "order.placed", payload, bare: true }),
        async handle({ id }, { attempt, routingKey }) {
          runs.push(`${id} ${attempt} ${routingKey}`);
          if (id === "straddling" && attempt === 1) await stopping.opened.then(fail);
        },
      }),
    ];
    const start = (declare) =>
      rig.startAll([defineConsumer({ queue, declare, retryDelaysMs: [500], handlers })]);

    // As it is, the queue cannot be ours, and trying does it no harm.
    await assert.rejects(start("all"), { code: "TOPOLOGY_CONFLICT" });
    const worker = await start("side-queues");
    await rig.seen("handled", 2);
    await rig.seen("duplicate");
    await channel.queueDelete(oldRetry, { ifEmpty: true });

    await publish("straddling");
    await until("it runs", () => runs.length === 3);
    const stopped = worker.stop();
    stopping.open();
    await stopped;
    await channel.queueDelete(queue, { ifEmpty: true });
    await start("all");
    await publish("waiting");
    await rig.seen("duplicate", 2);
    await rig.seen("handled", 3);

    const expected = ["retrying 1", "straddling 1", "straddling 2", "waiting 1"];
    assert.deepEqual(
      runs.sort(),
      expected.map((run) => `${run} order.placed`),
    );
  }

  test(
    "the messages in both are handled once, and the queue can then become ours",
    withRig(onServers, (rig) => withChannel(rabbitmqUrl, (channel) => migrate(rig, channel))),
  );
});
