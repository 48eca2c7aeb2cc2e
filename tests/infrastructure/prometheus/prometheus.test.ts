import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { describe, test } from "node:test";
import { fileURLToPath } from "node:url";
import { Counter, Registry } from "prom-client";
import { pauseQueue } from "../../../src/application/flow/queue-record.ts";
import {
  createPublisher,
  defineEvent,
  logObserver,
  PermanentError,
  RetryLater,
} from "../../../src/index.ts";
import { prometheusMetrics } from "../../../src/infrastructure/prometheus/index.ts";
import { rabbitmq } from "../../../src/infrastructure/rabbitmq/index.ts";
import { onPostgres } from "../../support/postgres.ts";
import { startProxy } from "../../support/proxy.ts";
import { inMemory, withRig } from "../../support/rig.ts";
import { needsPostgres, needsRabbitmq, rabbitmqUrl } from "../../support/servers.ts";
import { gate, until } from "../../support/until.ts";

const pathOf = (name) => fileURLToPath(new URL(`../../../${name}`, import.meta.url));
const RULES = pathOf("deploy/prometheus/alerts.yml");

/** Starts the rig's worker with metrics. A series is named without its prefix and its queue. */
async function watch(rig, consumer, workerOptions = {}) {
  const { observe, registry } = prometheusMetrics();
  const observers = [observe, (report) => rig.reports.push(report)];
  const worker = await rig.start(consumer, { observers, ...workerOptions });
  async function series(): Promise<Record<string, number>> {
    const text = (await registry.metrics()).replaceAll(`queue="${rig.queue}"`, "");
    const lines = [...text.replace(/{}|(?<={),|,(?=})|"/g, "").matchAll(/^oncehop_(\S+) (\S+)$/gm)];
    return Object.fromEntries(lines.map(([, name, value]) => [name, Number(value)]));
  }
  const reaches = (name, value) =>
    until(`${name} is ${value}`, async () => (await series())[name] === value);
  return { worker, observe, registry, series, reaches };
}

describe("metrics", () => {
  const it = (name, body) => void test(name, withRig(inMemory, body));

  it("count each outcome, in series that all began at zero", async (rig) => {
    const { series } = await watch(rig, {
      handle({ payload: { n } }, { attempt }) {
        if (n === 2) throw new Error(`attempt ${attempt}`);
        if (n === 3) throw new PermanentError("never");
        if (n === 4) throw new RetryLater(60_000);
      },
    });
    const before = await series();
    const nonZero = Object.keys(before).filter((name) => before[name] !== 0);
    assert.deepEqual(nonZero, ["consuming", "queue_state{state=flowing}", "store_up"]);

    await rig.publish(1, { id: "same" });
    await rig.seen("handled");
    await rig.publish(1, { id: "same" });
    for (const n of [2, 3, 4]) await rig.publish(n);
    await rig.send("{");
    await Promise.all([rig.seen("parked", 3), rig.seen("duplicate"), rig.seen("postponed")]);

    const after = await series();
    assert.deepEqual(Object.keys(after), Object.keys(before));
    const counted = Object.entries(after).filter(([name, n]) => n && name.startsWith("deliveries"));
    assert.deepEqual(Object.fromEntries(counted), {
      "deliveries_total{outcome=handled}": 1,
      "deliveries_total{outcome=duplicate}": 1,
      "deliveries_total{outcome=retried}": 1,
      "deliveries_total{outcome=postponed,reason=retry-later}": rig.of("postponed").length,
      "deliveries_total{outcome=parked,reason=exhausted}": 1,
      "deliveries_total{outcome=parked,reason=permanent}": 1,
      "deliveries_total{outcome=parked,reason=invalid}": 1,
    });
    assert.deepEqual([after.handler_duration_seconds_count, after.handlers_running], [5, 0]);
    const totalMs = rig.reports.reduce((sum, { handlerMs = 0 }) => sum + handlerMs, 0);
    assert.equal(after.handler_duration_seconds_sum!.toFixed(9), (totalMs / 1000).toFixed(9));
  });

  it("show each state of a queue, as the log does", async (rig) => {
    const lines: string[] = [];
    const log = (level) => (_, message) => lines.push(`${level} ${message}`);
    const logger: any = { debug() {}, info: log("info"), warn: log("warn"), error: log("error") };
    const { observe, registry } = prometheusMetrics();
    const reaches = (state) =>
      until(state, async () => (await registry.metrics()).includes(`state="${state}"} 1`));
    const errors = [new Error("503"), new RetryLater(60_000, { scope: "queue" })];
    const handle = ({ payload }) => payload.n === 0 || Promise.reject(errors.shift()!);
    const flow = { rateLimit: { max: 1, perMs: 200 }, breaker: { failures: 1 } };
    await rig.start({ ...flow, handle }, { observers: [observe, logObserver(logger)] });
    await Promise.all([rig.publish(0), rig.publish(1)]);
    for (const state of ["rate-limited", "breaker-open", "retry-later"]) await reaches(state);
    await pauseQueue(rig.store, rig.queue);
    await reaches("paused");
    assert.deepEqual(lines, [
      "info consuming",
      "info rate-limited",
      "error breaker-open",
      "warn postponed",
      "warn retry-later",
      "info paused",
    ]);
  });

  it("put an event's age in its bucket, and take one from the future as new", async (rig) => {
    const { series } = await watch(rig, { handle() {} });
    for (const hours of [-5, 2, 48]) {
      const created_at = new Date(Date.now() - hours * 3_600_000);
      await rig.send({ event_id: `e${hours}`, created_at, payload: { n: 1 } });
    }
    await rig.seen("handled", 3);
    const all = await series();
    const upTo = (le) => all[`event_age_seconds_bucket{le=${le}}`];
    assert.deepEqual([0.01, 3600, 21_600, 86_400, "+Inf"].map(upTo), [1, 1, 2, 2, 3]);
    assert.equal(Math.round(all.event_age_seconds_sum! / 3600), 50);
  });

  it("count a timed-out handler out once, though it ends later", async (rig) => {
    const { open, opened } = gate();
    const consumer = { timeoutMs: 50, retryDelaysMs: [], handle: () => opened };
    const { series, worker } = await watch(rig, consumer);
    await rig.publish(1);
    await rig.seen("parked");
    open();
    await worker.stop();
    const { handlers_running, handler_duration_seconds_count } = await series();
    assert.deepEqual([handlers_running, handler_duration_seconds_count], [0, 1]);
  });

  it("show a running handler, its lost lease, a store's outage and a pause", async (rig) => {
    const { open, opened } = gate();
    let down = false;
    const store = {
      ...rig.store,
      renew: async () => false,
      claim: (ticket) => (down ? Promise.reject(new Error("down")) : rig.store.claim(ticket)),
    };
    const { reaches, worker } = await watch(rig, { leaseMs: 500, handle: () => opened }, { store });
    await rig.publish(1);
    await reaches("handlers_running", 1);
    await reaches("leases_lost_total", 1);
    open();
    await reaches("handlers_running", 0);

    down = true;
    await rig.publish(2);
    await reaches("store_up", 0);
    down = false;
    await reaches("store_up", 1);
    await worker.pause();
    await reaches("consuming", 0);
    await worker.resume();
    await reaches("consuming", 1);
  });

  it("count publishes, and make no series of their ids, routes or errors", async (rig) => {
    const { observe, series } = await watch(rig, { handle() {} });
    const before = Object.keys(await series());
    const publisher = (sink) => createPublisher(sink, rig.event, { observers: [observe] });
    const odd = { publish: ({ messageId }) => Promise.reject(new Error(messageId)) };
    for (let n = 0; n < 20; n++) {
      await publisher(rig.broker).publish({ n });
      await assert.rejects(publisher(rig.broker).publish({ n }, { routingKey: `nowhere-${n}` }));
      await assert.rejects(publisher(odd).publish({ n }));
    }
    const after = await series();
    const count = (outcome) => after[`publishes_total{outcome=${outcome}}`];
    assert.deepEqual(["confirmed", "unroutable", "other"].map(count), [20, 20, 20]);
    assert.deepEqual(Object.keys(after), before);
  });

  it("start again from zero at a reset, with every series and every gauge kept", async (rig) => {
    const { open, opened } = gate();
    const consumer = { handle: ({ payload }) => payload.n === 2 && opened };
    const { series, reaches, registry } = await watch(rig, consumer);
    const atStart = await series();
    await rig.publish(1);
    await rig.seen("handled");
    await rig.publish(2);
    await reaches("handlers_running", 1);

    registry.resetMetrics();
    assert.deepEqual(await series(), { ...atStart, handlers_running: 1 });
    open();
    await reaches("deliveries_total{outcome=handled}", 1);
    const { handlers_running, handler_duration_seconds_count } = await series();
    assert.deepEqual([handlers_running, handler_duration_seconds_count], [0, 1]);
  });

  test("join a registry of the user's, in OpenMetrics too", async () => {
    const registry = new Registry<any>();
    registry.setContentType(Registry.OPENMETRICS_CONTENT_TYPE);
    registry.setDefaultLabels({ app: "shop" });
    new Counter({ name: "own_total", help: "Own.", registers: [registry] }).inc();
    prometheusMetrics({ registry });
    const text = await registry.metrics();
    assert.match(text, /^own_total{app="shop"} 1$/m);
    assert.match(text, /^# TYPE oncehop_outbox_failures counter\noncehop_outbox_failures_total{/m);
    assert.equal(await registry.metrics(), text);
  });

  it("include each one that an alert selects, and are all in the manual", async (rig) => {
    const { series, registry } = await watch(rig, { handle() {} });
    const names = Object.keys(await series());
    const selectors = [...readFileSync(RULES, "utf8").matchAll(/oncehop_(\w+)(?:{(.*?)})?/g)];
    assert.ok(selectors.length > 0);
    for (const [selector, name, matchers = ""] of selectors) {
      const labels = matchers.replace(/[!"]/g, "").split(",");
      const fits = (each) => each.split("{")[0] === name && labels.every((l) => each.includes(l));
      assert.ok(names.some(fits), `nothing matches ${selector}`);
    }
    const manual = readFileSync(pathOf("docs/monitoring.md"), "utf8");
    for (const { name } of registry.getMetricsAsArray()) assert.ok(manual.includes(name), name);
  });
});

test(
  "metrics count a reconnect",
  needsRabbitmq,
  withRig(inMemory, async (rig) => {
    const proxy = await startProxy(rabbitmqUrl);
    const broker = rabbitmq(proxy.url);
    const { reaches, worker } = await watch(rig, { handle() {} }, { broker });
    try {
      proxy.reset();
      await reaches("reconnects_total", 1);
      await reaches("consuming", 1);
    } finally {
      await worker.stop();
      await broker.close();
      await proxy.close();
    }
  }),
);

test(
  "metrics count an outbox row that cannot be sent",
  needsPostgres,
  withRig(onPostgres, async (rig) => {
    const { series } = await watch(rig, {
      handle: (_, { publish }) => publish(rig.event, { n: 2 }, { routingKey: "nowhere" }),
    });
    await rig.publish(1);
    await rig.seen("relay-failed");
    assert.equal((await series()).outbox_failures_total, rig.of("relay-failed").length);
  }),
);

const hasPromtool = process.env.PATH!.split(delimiter).some((d) => existsSync(join(d, "promtool")));
const skip = !hasPromtool && process.env.CI !== "true" && "see deploy/prometheus/find-promtool";

describe("promtool", { skip }, () => {
  function accepts(args, input = "") {
    const { status, stdout, stderr, error } = spawnSync("promtool", args, { input });
    assert.equal(status, 0, `${error ?? ""}${stdout}${stderr}`);
  }

  test("accepts the alert rules", () => accepts(["check", "rules", RULES]));
  test("passes their tests", () => accepts(["test", "rules", RULES.replace(/yml$/, "test.yml")]));

  test(
    "accepts a worker's metrics, whatever its queue is called",
    withRig(inMemory, async (rig) => {
      const queue = 'a "b"\\\nü';
      const event = defineEvent({ routingKey: queue, payload: rig.event.payload });
      const { registry } = await watch(rig, { queue, event, handle() {} });
      await createPublisher(rig.broker, event).publish({ n: 1 });
      await rig.seen("handled");
      accepts(["check", "metrics"], await registry.metrics());
    }),
  );
});
