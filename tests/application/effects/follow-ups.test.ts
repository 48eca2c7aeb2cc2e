import assert from "node:assert/strict";
import { test } from "node:test";
import * as v from "valibot";
import { stableId } from "../../../src/application/effects/stable-id.ts";
import { defineEvent, OncehopError } from "../../../src/index.ts";
import { onEveryStore } from "../../support/postgres.ts";
import { inMemory, onBothPlatforms, withRig } from "../../support/rig.ts";
import { until } from "../../support/until.ts";

const nextEvent = (rig) =>
  defineEvent({
    name: "next",
    routingKey: `${rig.queue}-next`,
    payload: v.object({ n: v.number() }),
  });

/** Starts `handle` on the rig's queue, and a consumer of its follow-ups. Gives what that got. */
async function startChain(rig, handle, workerOptions = {}) {
  const Next = nextEvent(rig);
  const got: any[] = [];
  const downstream = rig.consumer({
    queue: Next.routingKey,
    event: Next,
    handle: ({ id, payload }, { correlationId, headers }) =>
      got.push({ id, ...payload, correlationId, headers }),
  });
  const upstream = rig.consumer({ handle: (event, context) => handle(context, Next, event) });
  await rig.startAll([upstream, downstream], workerOptions);
  return got;
}

onEveryStore("context.publish", (adapters) => {
  const it = (name, body) => void test(name, withRig(adapters, body));

  it("sends only the successful attempt's follow-ups, with their cause", async (rig) => {
    const got = await startChain(rig, ({ publish, carry, attempt }, Next) => {
      carry({ tenant: "t", big: 2n ** 60n });
      publish(Next, { n: attempt });
      publish(Next, { n: 10 * attempt }, { key: "line", headers: { tenant: "own" } });
      assert.equal(attempt, 2);
    });
    await rig.publish(1, { id: "cause", correlationId: "request-7" });
    await until("both arrive", () => got.length === 2);
    const expected = (key, n, tenant) => ({
      id: stableId("follow-up", `${rig.queue}:cause`, "next", key),
      n,
      correlationId: "request-7",
      headers: { tenant, big: 2n ** 60n, "x-oncehop-causation-id": "cause" },
    });
    assert.deepEqual(
      got.sort((a, b) => a.n - b.n),
      [expected(null, 2, "t"), expected("line", 20, "own")],
    );
  });

  it("starts a correlation with the causing event's id, if it has no usable one", async (rig) => {
    const got = await startChain(rig, ({ publish }, Next) => publish(Next, { n: 1 }));
    await rig.publish(1, { id: "first", correlationId: "not\0text" });
    await until("it arrives", () => got.length === 1);
    assert.equal(got[0].correlationId, "first");
  });

  it("parks the event for a repeated name and key, or a bad payload", async (rig) => {
    await startChain(rig, ({ publish }, Next, { payload }) => {
      publish(Next, { n: 1 }, { key: "a" });
      if (payload.n === 1) publish(Next, { n: 2 }, { key: "a" });
      else publish(Next, { n: "two" });
    });
    await rig.publish(1);
    await rig.publish(2);
    const messages = (await rig.seen("parked", 2)).map(({ error }) => error.message).sort();
    assert.match(messages[0], /a follow-up cannot be sent: .*payload\.n/);
    assert.match(messages[1], /"next" is published twice in one run with the same key/);
    assert.deepEqual([rig.of("retried"), rig.of("handled")], [[], []]);
  });
});

onBothPlatforms("a follow-up that is sent directly", (adapters) => {
  test(
    "and is unroutable parks the event, not done, after one run",
    withRig(adapters, async (rig) => {
      let runs = 0;
      await rig.start({ handle: (_, { publish }) => publish(nextEvent(rig), { n: ++runs }) });
      await rig.publish(1, { id: "e" });
      const [{ headers }] = await rig.parked(1);
      assert.equal(headers["x-oncehop-reason"], "permanent");
      assert.match(headers["x-oncehop-error-message"], /there is no queue/);
      const claim = await rig.store.claim({ key: `${rig.queue}:e`, token: "t", leaseMs: 100 });
      assert.deepEqual([runs, claim.state], [1, "claimed"]);
    }),
  );
});

test(
  "an unconfirmed follow-up is sent again under the lease, before the done marker",
  withRig(inMemory, async (rig) => {
    const states: string[] = [];
    let runs = 0;
    async function publish(message) {
      states.push(
        (await rig.store.claim({ key: `${rig.queue}:e`, token: "t", leaseMs: 100 })).state,
      );
      await rig.broker.publish(message);
      if (states.length < 3) throw new OncehopError("UNCONFIRMED", "no answer");
    }
    const handle = (context, Next) => context.publish(Next, { n: ++runs });
    const got = await startChain(rig, handle, { broker: { ...rig.broker, publish } });
    await rig.publish(1, { id: "e" });
    await rig.seen("duplicate", 2);
    await rig.seen("handled", 2);
    assert.deepEqual([states, runs, got.length], [["busy", "busy", "busy"], 1, 1]);
  }),
);

test(
  "publishing after the handler has ended is an error, not a silent loss",
  withRig(inMemory, async (rig) => {
    let kept;
    await rig.start({ handle: (_, context) => void (kept = context) });
    await rig.publish(1);
    await rig.seen("handled");
    assert.throws(() => kept.publish(rig.event, { n: 1 }), /after the handler ended/);
    await assert.rejects(kept.step("late", assert.fail), /after the handler ended/);
  }),
);

test(
  "a follow-up to a queue that stays full parks the event after timeoutMs",
  withRig(inMemory, async (rig) => {
    const handle = async ({ payload }, { publish }) => {
      if (payload.n > 1) return;
      await rig.publish(2);
      publish(rig.event, { n: 3 });
    };
    await rig.start({ prefetch: 1, maxLength: 1, timeoutMs: 200, handle });
    await rig.publish(1);
    assert.match((await rig.seen("parked"))[0].error.message, /length limit/);
    await rig.seen("handled");
  }),
);
