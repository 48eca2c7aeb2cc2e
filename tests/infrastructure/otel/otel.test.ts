import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { describe, test } from "node:test";
import { inspect } from "node:util";
import { context, propagation, SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { W3CTraceContextPropagator } from "@opentelemetry/core";
import {
  BasicTracerProvider,
  InMemorySpanExporter,
  SimpleSpanProcessor,
} from "@opentelemetry/sdk-trace-base";
import * as v from "valibot";
import { createPublisher, defineEvent } from "../../../src/index.ts";
import { traced, tracingMiddleware } from "../../../src/infrastructure/otel/index.ts";
import { inTransaction, onEveryStore, onPostgres } from "../../support/postgres.ts";
import { inMemory, withRig } from "../../support/rig.ts";
import { needsPostgres } from "../../support/servers.ts";
import { gate, until } from "../../support/until.ts";

const exporter = new InMemorySpanExporter();
const spanProcessors = [new SimpleSpanProcessor(exporter)];
trace.setGlobalTracerProvider(new BasicTracerProvider({ spanProcessors }));
context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
propagation.setGlobalPropagator(new W3CTraceContextPropagator());
const tracer = trace.getTracer("test");

const inSpan = (name, work) =>
  tracer.startActiveSpan(name, (span) => Promise.resolve(work()).finally(() => span.end()));
const tracing = (rig) => ({ broker: traced(rig.broker), middleware: [tracingMiddleware()] });

/** Waits for `count` spans to end, and gives them by their line of descent, as "a > b". */
async function spansOf(rig, count) {
  await until(`${count} spans end`, () => exporter.getFinishedSpans().length >= count);
  const spans = exporter.getFinishedSpans();
  const byId = new Map(spans.map((span) => [span.spanContext().spanId, span]));
  function lineOf({ name, attributes, parentSpanContext }) {
    const attempt = attributes["oncehop.attempt"];
    const own = name.replaceAll(rig.queue, "Q") + (attempt ? ` #${attempt}` : "");
    const parent = byId.get(parentSpanContext?.spanId);
    return parent ? `${lineOf(parent as any)} > ${own}` : own;
  }
  assert.equal(spans.length, count);
  return Object.fromEntries(spans.map((span) => [lineOf(span as any), span]));
}

function testOn(adapters) {
  return (name, body) =>
    void test(
      name,
      withRig(adapters, (rig) => (exporter.reset(), body(rig))),
    );
}

onEveryStore("a trace", (adapters) => {
  const it = testOn(adapters);

  it("gives a batch one span, linked to the spans that sent its events", async (rig) => {
    const handleBatch = () => inSpan("insert", () => {});
    await rig.start({ batch: { size: 3, waitMs: 20_000 }, handleBatch }, tracing(rig));
    const publisher = createPublisher(traced(rig.broker), rig.event);
    for (const n of [1, 2, 3]) await publisher.publish({ n });
    const spans = await spansOf(rig, 5);
    const sends = exporter.getFinishedSpans().filter(({ kind }) => kind === SpanKind.PRODUCER);
    const { links, attributes } = spans["process Q"]!;
    assert.deepEqual(
      links.map((link) => link.context.spanId),
      sends.map((span) => span.spanContext().spanId),
    );
    assert.deepEqual(
      [attributes["messaging.batch.message_count"], "process Q > insert" in spans],
      [3, true],
    );
  });

  it("runs from a request through a retry and a follow-up, with no payload", async (rig) => {
    const { queue } = rig;
    const payload = v.object({ card: v.string() });
    const Placed = defineEvent({ exchange: `${queue}-x`, routingKey: "placed", payload });
    const Paid = defineEvent({ routingKey: `${queue}-paid`, payload });
    async function handle(event, { attempt, publish }) {
      if (attempt === 1) throw new RangeError(`declined: ${event.payload.card}`);
      await inSpan("charge", () => publish(Paid, event.payload));
    }
    const consumers = [
      rig.consumer({ event: Placed, handle }),
      rig.consumer({ queue: Paid.routingKey, event: Paid, handle() {} }),
    ];
    await rig.startAll(consumers, tracing(rig));
    const publisher = createPublisher(traced(rig.broker), Placed);
    await inSpan("request", () =>
      publisher.publish({ card: "private" }, { id: "e-1", correlationId: "r-1" }),
    );

    const spans = await spansOf(rig, 7);
    const send = "request > send Q-x:placed";
    const [first, second] = [1, 2].map((n) => `${send} > process Q-x:placed:Q #${n}`);
    const followUp = `${second} > send Q-paid`;
    assert.deepEqual(
      Object.keys(spans).sort(),
      ["request", send, first, second, `${second} > charge`, followUp]
        .concat(`${followUp} > process Q-paid #1`)
        .sort(),
    );

    const attributes = (operation, destination) => ({
      "messaging.system": "rabbitmq",
      "messaging.operation.name": operation,
      "messaging.operation.type": operation,
      "messaging.destination.name": destination,
      "messaging.rabbitmq.destination.routing_key": "placed",
      "messaging.message.id": "e-1",
      "messaging.message.conversation_id": "r-1",
    });
    const factsOf = (span) => [span.kind, span.status.code, span.attributes];
    const processing = attributes("process", `${queue}-x:placed:${queue}`);
    assert.deepEqual([spans[send], spans[first], spans[second]].map(factsOf), [
      [SpanKind.PRODUCER, SpanStatusCode.UNSET, attributes("send", `${queue}-x:placed`)],
      [
        SpanKind.CONSUMER,
        SpanStatusCode.ERROR,
        { ...processing, "oncehop.attempt": 1, "error.type": "RangeError" },
      ],
      [SpanKind.CONSUMER, SpanStatusCode.UNSET, { ...processing, "oncehop.attempt": 2 }],
    ]);
    assert.equal(spans[second].links[0].context.spanId, spans[send].spanContext().spanId);
    const said = Object.values(spans).map((s) => [s.name, s.attributes, s.events, s.status]);
    assert.doesNotMatch(inspect(said, { depth: null }), /private/);
  });
});

describe("a trace through the outbox", needsPostgres, () => {
  testOn(onPostgres)("goes on when a relay sends the row, after the request", async (rig) => {
    await inTransaction(rig, (outbox) =>
      inSpan("request", () => createPublisher(traced(outbox), rig.event).publish({ n: 1 })),
    );
    await inSpan("start-up", () => rig.start({ handle() {} }, tracing(rig)));
    assert.ok("request > send Q > send Q > process Q #1" in (await spansOf(rig, 5)));
  });
});

describe("tracing", () => {
  const it = testOn(inMemory);

  it("ends the span of a handler that times out, and lets it succeed late", async (rig) => {
    const { open, opened } = gate();
    const late = gate();
    let runs = 0;
    const complete = (...args) => rig.store.complete(...args).finally(late.open);
    await rig.start(
      { timeoutMs: 50, retryDelaysMs: [], handle: () => (runs++, opened) },
      { ...tracing(rig), store: { ...rig.store, complete } },
    );
    await rig.publish(1, { id: "slow" });
    assert.equal((await spansOf(rig, 1))["process Q #1"].attributes["error.type"], "TIMEOUT");

    open();
    await late.opened;
    await rig.publish(1, { id: "slow" });
    await rig.seen("duplicate");
    assert.deepEqual([runs, exporter.getFinishedSpans().length], [1, 1]);
  });

  it("ends the span of a handler that outlives the shutdown deadline", async (rig) => {
    const options = { ...tracing(rig), shutdownTimeoutMs: 0 };
    const worker = await rig.start({ handle: () => gate().opened }, options);
    await rig.publish(1);
    await rig.seen("started");
    await worker.stop();
    assert.equal((await spansOf(rig, 1))["process Q #1"].attributes["error.type"], "SHUTDOWN");
  });

  it("reads another service's context as text or bytes, and starts afresh on junk", async (rig) => {
    const traceId = "0af7651916cd43dd8448eb211c80319c";
    const valid = `00-${traceId}-b7ad6b7169203331-01`;
    const parents = [valid, Buffer.from(valid), "junk", 7, null, [{}]];
    await rig.start({ handle() {} }, tracing(rig));
    await inSpan("unrelated", async () => {
      for (const [n, traceparent] of parents.entries()) {
        await rig.publish(n, { headers: { traceparent, tracestate: 1 } });
        await rig.seen("handled", n + 1);
      }
    });
    await spansOf(rig, parents.length + 1);
    const spans = exporter.getFinishedSpans().slice(0, -1);
    assert.deepEqual(
      spans.map((span) => span.parentSpanContext?.traceId),
      [traceId, traceId, undefined, undefined, undefined, undefined],
    );
  });

  it("marks a publish that fails, and keeps the rest of the broker", async (rig) => {
    const broker = traced(rig.broker);
    const publisher = createPublisher(broker, rig.event);
    await assert.rejects(publisher.publish({ n: 1 }), { code: "UNROUTABLE" });
    const { status, attributes } = (await spansOf(rig, 1))["send Q"];
    assert.deepEqual([status.code, attributes["error.type"]], [SpanStatusCode.ERROR, "UNROUTABLE"]);

    await (await rig.start({ handle() {} }, { broker })).stop();
    await publisher.publish({ n: 2 }, { headers: { tenant: "t" } });
    assert.deepEqual(Object.keys(broker.peek(rig.queue)[0].headers), ["tenant", "traceparent"]);
    assert.throws(() => traced("amqp://host" as any), /traced: must be a broker/);
  });
});
