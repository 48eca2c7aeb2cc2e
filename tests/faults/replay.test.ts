import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { asAnotherClient, declare, park, range, startOncehop } from "../cli/harness.ts";
import { onServers, withRig } from "../support/rig.ts";
import { needsServers } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { sized } from "./harness/scenario.ts";

const COUNT = sized(50_000, 10_000);
const PADDING = "x".repeat(6000);
const PATIENCE_MS = 600_000;
const options = { skip: needsServers.skip || (process.platform !== "linux" && "reads /proc") };

/** The most memory that a process has had so far, or undefined once it has ended. */
function peakMiB(pid) {
  try {
    return Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))![1]) / 1024;
  } catch {
    return undefined;
  }
}

/** Empties a queue, and gives the number of each event in it. */
async function drain({ broker }, queue) {
  const { messages } = await broker.inspect(queue);
  const numbers: number[] = [];
  const subscription = await broker.consume(queue, 1000, (delivery) => {
    numbers.push(JSON.parse(new TextDecoder().decode(delivery.body)).payload.n);
    delivery.ack();
  });
  await until(`${queue} is empty`, () => numbers.length >= messages, PATIENCE_MS);
  await subscription.close();
  return numbers;
}

const CHOICES: [string[], (n) => boolean][] = [
  [["--all"], () => true],
  [["--reason", "exhausted"], (n) => n % 3 > 0],
];

for (const [flags, isChosen] of CHOICES) {
  test(
    `SIGKILL in a replay of ${COUNT} with ${flags[0]} loses none, in flat memory`,
    options,
    (t) =>
      withRig(onServers, async (rig) => {
        const parking = `${rig.queue}.parked`;
        const chosen = range(COUNT).filter(isChosen);
        const replayed = async () => (await rig.broker.inspect(rig.queue)).messages;
        const reached = (share) =>
          until(
            `${share} are replayed`,
            async () => (await replayed()) >= share * chosen.length,
            PATIENCE_MS,
          );
        const replay = () => startOncehop(["parked", "replay", rig.queue, ...flags]);
        await declare(rig);
        try {
          await park(rig, range(COUNT), (n) => {
            return { reason: isChosen(n) ? "exhausted" : "permanent", padding: PADDING };
          });

          const { child, ended } = replay();
          await reached(0.2);
          const early = peakMiB(child.pid)!;
          await reached(0.7);
          const late = peakMiB(child.pid)!;
          child.kill("SIGKILL");
          assert.equal((await ended).code, null, "it must die in the middle");
          const rest = await replay().ended;
          assert.equal(rest.code, 0, rest.stdout + rest.stderr);

          const moved = await drain(rig, rig.queue);
          const left = await drain(rig, parking);
          const ascending = (numbers) => [...numbers].sort((a, b) => a - b);
          assert.deepEqual(ascending(new Set(moved)), chosen);
          assert.deepEqual(
            ascending(left),
            range(COUNT).filter((n) => !isChosen(n)),
          );

          const passedMiB = (0.5 * COUNT * PADDING.length) / 2 ** 20;
          t.diagnostic(`${moved.length - chosen.length} were copied twice`);
          t.diagnostic(
            `peak memory went from ${early.toFixed()} to ${late.toFixed()} MiB ` +
              `while ${passedMiB.toFixed()} MiB of bodies passed`,
          );
          // A short run is over before the garbage collector has found its level.
          if (sized(true, false)) assert.ok(late - early < passedMiB / 2);
        } finally {
          await asAnotherClient(async (channel) => {
            for (const name of [rig.queue, parking]) await channel.queueDelete(name);
          });
        }
      })(),
  );
}
