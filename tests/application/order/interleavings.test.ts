// Workers are stopped, killed, frozen and cut off at random moments of virtual time, while every call
// to a server takes a random while.

import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { holdSetOf, readHolds } from "../../../src/application/order/holds.ts";
import { sleep } from "../../../src/application/ports/clock.ts";
import { RetryLater } from "../../../src/index.ts";
import { firstDisorder, KEY, orderBy, publishEach } from "../../support/order.ts";
import { gate } from "../../support/until.ts";
import { virtualRig } from "../../support/virtual-time.ts";

/** One worker, behind a network and a clock that the test can break. */
function startProcess(rig, options, world) {
  const subscriptions = new Set<any>();
  let thawed = Promise.resolve();
  let isDead = false;
  const awake = async () => {
    for (let waited; waited !== thawed;) await (waited = thawed);
  };
  const overNetwork =
    (call, isDown = () => false) =>
    async (...args) => {
      await sleep(rig.clock, world.latencyMs());
      if (isDead || isDown()) throw new Error("no route");
      const answer = await call(...args);
      await sleep(rig.clock, world.latencyMs());
      await awake();
      if (isDead || isDown()) throw new Error("the answer was lost");
      return answer;
    };
  const remote = (port) =>
    Object.fromEntries(
      Object.entries<any>(port).map(([name, member]) => [
        name,
        typeof member === "function"
          ? overNetwork(member, () => world.isStoreDown)
          : typeof member === "object"
            ? remote(member)
            : member,
      ]),
    );
  async function consume(queue, prefetch, receive) {
    const link: any = { isLive: true, loss: gate(), id: world.subscriptions++ };
    link.real = await rig.broker.consume(queue, prefetch, (delivery) => {
      const seen = Object.create(delivery, { live: { get: () => link.isLive } });
      seen.headers = { ...delivery.headers, subscription: link.id };
      seen.copyTo = overNetwork(delivery.copyTo);
      // An ack that is under way when the connection ends is lost.
      seen.ack = () => rig.clock.after(world.latencyMs(), delivery.ack);
      void awake().then(() => receive(seen));
    });
    subscriptions.add(link);
    if (isDead) await link.real.close();
    const close = () => ((link.isLive = false), link.real.close());
    return { lost: link.loss.opened, close, cancel: () => link.real.cancel() };
  }
  /** The broker ends its subscriptions now, and it hears of that after `ms`. */
  function cut(ms) {
    for (const link of subscriptions) {
      void link.real.close();
      rig.clock.after(ms, () => ((link.isLive = false), link.loss.open(new Error("cut"))));
    }
    subscriptions.clear();
  }
  const clock = {
    now: () => rig.clock.now(),
    epochMs: () => rig.clock.epochMs(),
    after(ms, ring) {
      let isCancelled = false;
      const alarm = rig.clock.after(ms, () => void awake().then(() => isCancelled || ring()));
      return { cancel: () => ((isCancelled = true), alarm.cancel()) };
    },
  };
  const stopping = new AbortController();
  const handle = (event, context) =>
    isDead ? gate().opened : world.handle(event, context, clock, () => isDead);
  const servers = { store: remote(rig.store), broker: { ...rig.broker, consume } };
  rig
    .start(
      { ...options, handle },
      { ...servers, clock, signal: stopping.signal, shutdownTimeoutMs: 3000 },
    )
    .catch(() => {});
  return {
    cut,
    stop: () => stopping.abort(),
    kill: () => ((isDead = true), cut(0), stopping.abort()),
    freeze(ms) {
      thawed = sleep(rig.clock, ms).then(() => {});
      cut(ms + 500);
    },
  };
}

const events = fc.array(
  fc.record({
    key: fc.nat(2),
    afterMs: fc.constantFrom(0, 0, 0, 5, 400),
    takesMs: fc.constantFrom(0, 0, 3, 700),
    fails: fc.constantFrom(0, 0, 0, 1, 2, "later"),
    isSentTwice: fc.boolean(),
  }),
  { minLength: 8, maxLength: 30 },
);
const faults = fc.array(
  fc.record({
    kind: fc.constantFrom("stop", "kill", "cut", "freeze", "outage"),
    atMs: fc.oneof(fc.nat(60), fc.nat(8000)),
    ms: fc.constantFrom(0, 300, 6000),
  }),
  { maxLength: 3 },
);
const latencies = fc.array(fc.constantFrom(0, 1, 1, 8), { minLength: 1, maxLength: 7 });

/** A worker that does not know that it was cut off is still busy when its successor gets another key. */
const busy = { key: 0, afterMs: 0, takesMs: 700, fails: 0, isSentTwice: false };
const halfOpen: any = [
  [...Array(9).fill(busy), { ...busy, key: 1, afterMs: 400 }],
  [{ kind: "cut", atMs: 50, ms: 6000 }],
  [1],
  undefined,
];

test("every key keeps its order, and every event is done, whatever the interleaving", async () => {
  const prefetches = fc.constantFrom(undefined, 1, 4);
  const property = fc.asyncProperty(
    events,
    faults,
    latencies,
    prefetches,
    async (plan, strikes, delays, prefetch) => {
      const rig = virtualRig();
      const runs: any[] = [];
      const counts = [0, 0, 0];
      const numbers = plan.map(({ key }) => key * KEY + counts[key]!++);
      let calls = 0;
      const world = {
        isStoreDown: false,
        subscriptions: 0,
        latencyMs: () => delays[calls++ % delays.length],
        async handle({ payload: { n } }, { headers }, clock, isDead) {
          const { key, takesMs, fails } = plan[numbers.indexOf(n)]!;
          const tries = runs.filter((run) => run.n === n).length;
          const run = { n, key, place: n % KEY, hasReturned: false, by: headers.subscription };
          runs.push(run);
          await sleep(clock, takesMs);
          if (fails === "later" && tries === 0) throw new RetryLater(12_000);
          if (isDead() || tries < Number(fails)) throw new Error("it failed");
          run.hasReturned = true;
        },
      };
      const options = {
        orderBy,
        prefetch,
        leaseMs: 2000,
        retryDelaysMs: [20, 3000, 3000, 3000, 3000, 3000],
      };
      const workers = [0, 1].map(() => startProcess(rig, options, world));
      await rig.pass(100);
      for (const { kind, atMs, ms } of strikes) {
        rig.clock.after(atMs, () => {
          if (kind === "outage") {
            world.isStoreDown = true;
            return rig.clock.after(ms, () => (world.isStoreDown = false));
          }
          const worker = workers.shift()!;
          worker[kind](ms);
          workers.push(
            kind === "stop" || kind === "kill" ? startProcess(rig, options, world) : worker,
          );
        });
      }
      for (const [index, { afterMs, isSentTwice }] of plan.entries()) {
        if (afterMs) await rig.pass(afterMs);
        await publishEach(
          rig,
          isSentTwice ? [numbers[index], numbers[index >> 1]] : [numbers[index]],
        );
      }
      const isOver = async () =>
        numbers.every((n) => runs.some((run) => run.n === n && run.hasReturned)) &&
        (await readHolds(holdSetOf(rig.store, rig.queue))).size === 0;
      for (let s = 0; s < 300 && !(await isOver()); s++) await rig.pass(1000);
      assert.deepEqual(
        [firstDisorder(runs), rig.of("parked"), await isOver()],
        [undefined, [], true],
      );
      const actives = runs.map(({ by }) => by).filter((by, i, all) => by !== all[i - 1]);
      assert.deepEqual(
        actives,
        [...new Set(actives)],
        "a worker that was replaced started a handler",
      );
      for (const worker of workers) worker.stop();
      await rig.pass(5000);
    },
  );
  await fc.assert(property, {
    seed: Number(process.env.SEED ?? 16),
    numRuns: Number(process.env.RUNS ?? 150),
    endOnFailure: true,
    examples: [halfOpen],
  });
});
