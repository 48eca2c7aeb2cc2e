import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import * as v from "valibot";
import { install, run } from "../../scripts/services/programs.ts";
import { createPublisher, defineEvent, parseTimestamp } from "../../src/index.ts";
import { onServers, withRig } from "../support/rig.ts";
import { needsServers, rabbitmqUrl } from "../support/servers.ts";

const SERVICE = fileURLToPath(new URL("service.py", import.meta.url));

const skip =
  needsServers.skip ||
  (spawnSync("micromamba", ["--version"]).status !== 0 &&
    "micromamba is not on PATH to install aio-pika and pydantic");

async function installPython() {
  const bin = await install("python=3.13");
  const python = join(bin, "python");
  const flags = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"];
  await run(python, ["-c", "import aio_pika, pydantic"]).catch(() =>
    run("micromamba", ["install", ...flags, `--prefix=${dirname(bin)}`, "aio-pika", "pydantic>=2"]),
  );
  return python;
}

async function converse(rig, python) {
  const exchange = rig.queue;
  const OrderPlaced = defineEvent({
    ...{ exchange, routingKey: "order.placed" },
    payload: v.object({
      customer: v.string(),
      total: v.pipe(v.string(), v.transform(Number)),
      account: v.bigint(),
      due: v.pipe(v.unknown(), v.transform(parseTimestamp), v.date()),
    }),
  });
  const InvoiceSent = defineEvent({
    ...{ exchange, routingKey: "invoice.sent" },
    payload: v.object({ customer: v.string(), cents: v.number(), due: v.string() }),
  });
  const invoices = createPublisher(rig.broker, InvoiceSent);
  await rig.start({
    event: OrderPlaced,
    handle: ({ payload: { customer, total, due } }, { correlationId, headers }) =>
      invoices.publish(
        { customer, cents: total * 100, due: due.toISOString() },
        { correlationId, headers: { tenant: headers.tenant, shard: headers.shard } },
      ),
  });

  const { stdout } = await run(python, [SERVICE, rabbitmqUrl, exchange], { timeout: 60_000 });
  const { sent, ...reply } = JSON.parse(stdout);
  assert.deepEqual(reply, {
    invoice: { customer: "Zoë 🙂", cents: 1250, due: "2027-02-01T09:30:00.123000Z" },
    properties: ["invoice.sent", "application/json", "request-1"],
    headers: { tenant: "acme", shard: 3_000_000_000 },
  });
  await rig.seen("duplicate");
  const handled = (await rig.seen("handled")).map(({ event }) => event);
  assert.deepEqual(
    handled.map(({ id, createdAt, payload }) => [id, createdAt, payload.account]),
    [[sent.event_id, new Date(sent.created_at), 2n ** 63n - 1n]],
  );
}

test("a Python service's event is handled, and pydantic accepts ours", { skip }, async (t) => {
  const python = await installPython().catch((error) => {
    if (process.env.CI === "true") throw error;
    t.skip(error.message);
  });
  if (python) await withRig(onServers, (rig) => converse(rig, python))();
});
