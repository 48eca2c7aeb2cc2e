import assert from "node:assert/strict";
import { test } from "node:test";
import { PermanentError, RetryLater } from "../../../src/index.ts";
import { statesOf } from "../../support/flow.ts";
import { onEveryStore } from "../../support/postgres.ts";
import { publishMany, withRig } from "../../support/rig.ts";
import { until } from "../../support/until.ts";
import { virtualRig } from "../../support/virtual-time.ts";

const MINUTE = 60_000;
const retryDelaysMs = [1000, 10_000, 60_000, 600_000];

/** A service that fails while `isDown` says so, and the calls that it has had. */
function service(isDown: (n) => unknown = () => true) {
  const api = { isDown, calls: [] as number[], handle };
  function handle({ payload: { n } }) {
    api.calls.push(n);
    if (api.isDown(n)) throw new Error("503");
  }
  return api;
}

test("an outage past the whole retry schedule parks nothing, and costs one call a second", async () => {
  const [rig, api] = [virtualRig(), service()];
  const worker = await rig.start({ breaker: true, retryDelaysMs, handle: api.handle });
  await publishMany(rig, 2000);
  await rig.pass(12 * MINUTE);
  assert.ok(api.calls.length >= 720 && api.calls.length <= 720 + 30, String(api.calls.length));
  assert.equal(new Set(api.calls).size, api.calls.length, "each probe is another event");
  assert.deepEqual(
    [worker.health().ready, worker.health().queues[0].state],
    [true, "breaker-open"],
  );
  assert.ok((await rig.broker.inspect(rig.queue)).messages >= 1980);
  assert.equal(rig.of("flow")[0].error.message, "503");

  api.isDown = () => false;
  await rig.pass(2000);
  assert.deepEqual([rig.of("handled").length, rig.of("parked")], [2000, []]);
  assert.deepEqual([rig.of("retried").length, statesOf(rig)], [9, ["breaker-open", "flowing"]]);
});

test("it opens after quick successes too, and again in a worker that is restarted during the outage", async () => {
  const [rig, api] = [virtualRig(), service((n) => n >= 3000)];
  const options = { breaker: true, retryDelaysMs, handle: api.handle };
  const first = await rig.start(options);
  await publishMany(rig, 3100);
  await rig.pass(5 * MINUTE);
  await first.stop();
  await rig.start(options);
  await rig.pass(15 * MINUTE);
  assert.deepEqual([rig.of("parked"), statesOf(rig)], [[], ["breaker-open", "breaker-open"]]);
});

test("events that always fail among healthy ones are parked on schedule", async () => {
  const [rig, api] = [virtualRig(), service((n) => n % 3 === 0)];
  await rig.start({ breaker: true, retryDelaysMs, handle: api.handle, concurrency: 1 });
  await publishMany(rig, 300);
  await rig.pass(670_999);
  assert.equal(rig.of("parked").length, 0);
  await rig.pass(1);
  assert.deepEqual(
    [rig.of("parked").length, api.calls.length, statesOf(rig)],
    [100, 200 + 500, []],
  );
});

test("an unbroken run of them opens it once, delays the next event by a second each, and is then parked", async () => {
  const [rig, api] = [virtualRig(), service((n) => n < 50)];
  await rig.start({ breaker: true, retryDelaysMs, handle: api.handle, concurrency: 1 });
  await publishMany(rig, 51);
  await rig.pass(30_000);
  assert.equal(rig.of("handled").length, 0);
  await rig.pass(10_000);
  assert.equal(rig.of("handled").length, 1);
  await rig.pass(12 * MINUTE);
  assert.deepEqual([rig.of("parked").length, statesOf(rig)], [50, ["breaker-open", "flowing"]]);
});

test("after 24 hours an event's probes spend its attempts", async () => {
  const [rig, api] = [virtualRig(), service()];
  const store = { ...rig.store, records: undefined };
  const breaker = { failures: 1, probeMs: 60 * MINUTE };
  await rig.start({ breaker, consumerTimeoutMs: 1e9, handle: api.handle }, { store });
  await rig.publish(1);
  await rig.pass(23 * 60 * MINUTE);
  assert.deepEqual(new Set(rig.fates()), new Set(["postponed 1"]));
  await rig.pass(3 * 60 * MINUTE);
  assert.deepEqual(rig.fates().slice(-2), ["retried 1", "parked 2"]);
});

test("permanent errors, RetryLater, bad messages, one event's retries and what `when` excludes do not count", async () => {
  const rig = virtualRig();
  const errors = [new PermanentError("no"), new RetryLater(MINUTE), new RangeError("ours")];
  const breaker = { failures: 2, when: (error) => !(error instanceof RangeError) };
  const handle = ({ payload }) =>
    Promise.reject(payload.n === 0 ? new Error("503") : errors[payload.n % 3]!);
  await rig.start({ breaker, handle });
  await publishMany(rig, 31);
  for (const body of ["{", "["]) await rig.send(body);
  await rig.pass(1000);
  assert.deepEqual([rig.of("parked").length, statesOf(rig)], [23, []]);
});

test("a `when` that throws is reported, and the failure counts", async () => {
  const rig = virtualRig();
  await rig.start({
    breaker: { failures: 1, when: (error) => error.response.status >= 500 },
    handle: service().handle,
  });
  await rig.publish(1);
  await rig.pass(0);
  assert.match(rig.of("warning")[0].message, /breaker\.when\(\) threw/);
  assert.deepEqual(statesOf(rig), ["breaker-open"]);
  assert.throws(() => rig.consumer({ handle() {}, breaker: "yes" }), /breaker expected an object/);
});

test("probes keep to a rate limit", async () => {
  const [rig, api] = [virtualRig(), service()];
  await rig.start({
    breaker: { failures: 2 },
    rateLimit: { max: 2, perMs: 10_000 },
    handle: api.handle,
  });
  await publishMany(rig, 20);
  await rig.pass(55_000);
  assert.equal(api.calls.length, 12);
  api.isDown = () => false;
  await rig.pass(110_000);
  assert.equal(rig.of("handled").length, 20);
});

onEveryStore("the breaker", (adapters) => {
  test(
    "spares every event of an outage, and closes at its end",
    withRig(adapters, async (rig) => {
      const api = service();
      await rig.start({ breaker: { probeMs: 2 }, retryDelaysMs: [200], handle: api.handle });
      await publishMany(rig, 200);
      await until("every event has been probed", () => rig.of("postponed").length > 200);
      api.isDown = () => false;
      await rig.seen("handled", 200);
      assert.deepEqual([rig.of("parked"), statesOf(rig)], [[], ["breaker-open", "flowing"]]);
    }),
  );
});
