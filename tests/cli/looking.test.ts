import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { gzipSync } from "node:zlib";
import { list } from "../../src/cli/commands/list.ts";
import { PermanentError } from "../../src/index.ts";
import { onServers, withRig } from "../support/rig.ts";
import { needsServers } from "../support/servers.ts";
import {
  asAnotherClient,
  contextOf,
  declare,
  holds,
  idsOf,
  json,
  oncehop,
  park,
  range,
} from "./harness.ts";

const it = (name, body) => void test(name, withRig(onServers, body));

const listing = async (rig, ...args): Promise<any> =>
  (await list(contextOf(rig, ["parked", "list", rig.queue, ...args]))).data;

const declareForeign = (name, args) =>
  asAnotherClient((channel) => channel.queueDeclare(name, { durable: true }, args));

describe("looking at a queue", needsServers, () => {
  it("status counts what waits, retries and is parked, and the consumers", async (rig) => {
    const handle = ({ payload }) =>
      Promise.reject(payload.n ? new Error("down") : new PermanentError("no"));
    const worker = await rig.start({ retryDelaysMs: [600_000], handle });
    for (const n of [0, 1, 2]) await rig.publish(n);
    await Promise.all([rig.seen("retried", 2), rig.seen("parked")]);
    const settings = { RETRY_DELAYS_MS: "600000" };
    assert.equal((await json(["status", rig.queue], settings)).consumers, 1);

    await worker.stop();
    for (const n of range(4)) await rig.publish(n);
    const { stdout } = await oncehop(["status", rig.queue], settings);
    assert.deepEqual(stdout.replaceAll(rig.queue, "q").split("\n"), [
      "consumers  0",
      "waiting    4  q",
      "retrying   0  q.retry.1000",
      "retrying   2  q.retry.600000",
      "parked     1  q.parked",
      "",
    ]);
    assert.match((await oncehop(["status", rig.queue])).stderr, /no queue .*\.60000, .*--config/);
    assert.equal(await rig.broker.inspect(`${rig.queue}.retry.60000`), "missing");
  });

  it("a queue that does not exist is not found, and not made", async (rig) => {
    assert.equal((await oncehop(["status", rig.queue])).code, 3);
    await assert.rejects(listing(rig), { exitCode: 3 });
    for (const name of [rig.queue, `${rig.queue}.parked`]) {
      assert.equal(await rig.broker.inspect(name), "missing");
    }
  });

  it("list groups by reason and error, and says how far it looked", async (rig) => {
    await declare(rig);
    await park(rig, range(60), (n) => {
      if (n % 10 === 0) return { reason: "permanent", error: `no order o-${n}` };
      return { error: `answered ${n % 2 ? 503 : 500}` };
    });
    const { scanned, total, groups } = await json(["parked", "list", rig.queue]);
    assert.deepEqual([scanned, total], [60, 60]);
    assert.deepEqual(
      groups.map(({ count, reason, error, ids }) => [count, reason, error, ids[0]]),
      [
        [30, "exhausted", "string: answered 503", "e-1"],
        [24, "exhausted", "string: answered 500", "e-2"],
        [6, "permanent", "string: no order o-0", "e-0"],
      ],
    );
    const { stdout } = await oncehop(["parked", "list", rig.queue, "--limit", "20"]);
    assert.match(stdout, /^10 +exhausted +\d+s ago +\d+s ago +e-1 +string: answered 503$/m);
    assert.match(stdout, /^scanned 20 of 60; --limit/m);
  });

  it("100 listings, of any length, change neither the messages nor their order", async (rig) => {
    await declare(rig);
    await park(rig, range(120));
    for (const n of range(100)) {
      const limit = [40, 3, 17, 70, 200, 1][n % 6];
      const { scanned, total } = await listing(rig, "--limit", String(limit));
      assert.deepEqual([scanned, total], [Math.min(limit, 120), 120]);
    }
    const parked = await rig.parked(120);
    assert.deepEqual(
      idsOf(parked),
      range(120).map((n) => `e-${n}`),
    );
    assert.ok(
      parked.every(({ headers }) => headers["x-delivery-count"] > 20),
      "none is a copy",
    );
  });

  it("a message's text is shown, never obeyed", async (rig) => {
    const nasty = "\x1b[2J\x9b31m\r\x07\u202e";
    await rig.start({ handle: () => Promise.reject(new PermanentError(`a${nasty}\nb`)) });
    const body = `{"event_id":"x\\u001b[1m",\n"payload":{"n":1,"t":"\x9b\u202e"}}`;
    const headers = { [nasty]: nasty, big: 2n ** 62n, bytes: Uint8Array.of(255) };
    await rig.send(gzipSync(body), { messageId: "m", contentEncoding: "gzip", headers });
    await rig.seen("parked");

    const id = "x\x1b[1m";
    for (const args of [
      ["parked", "list", rig.queue],
      ["parked", "show", rig.queue, id],
      ["parked", "show", rig.queue, id, "--json"],
      ["explain", rig.queue, id],
    ]) {
      const { code, stdout } = await oncehop(args);
      assert.equal(code, 0);
      assert.match(stdout, /PermanentError: a\\u001b\[2J\\u009b31m/);
      assert.doesNotMatch(stdout.replaceAll("\n", ""), /[\p{Cc}\u202e]/u);
      if (!args.includes("--json")) continue;
      const shown = JSON.parse(stdout);
      assert.deepEqual([shown.id, shown.attempts, shown.body.text], [id, 1, body]);
      assert.deepEqual(
        [shown.headers.big, shown.headers.bytes],
        [`${2n ** 62n}`, { base64: "/w==" }],
      );
    }
  });

  it("a message with no id is given one by which it can be shown", async (rig) => {
    await rig.start({ handle() {} });
    await rig.send(Uint8Array.of(255, 0), { messageId: "" });
    await rig.seen("parked");
    const [id] = (await listing(rig)).groups[0].ids;
    const shown = await json(["parked", "show", rig.queue, id]);
    assert.deepEqual([shown.reason, shown.body], ["invalid", { base64: "/wA=" }]);
    assert.equal((await oncehop(["parked", "show", rig.queue, "other"])).code, 3);
  });

  it("a parking queue that may have a delivery limit is not read", async (rig) => {
    await declareForeign(`${rig.queue}.parked`, { "x-queue-type": "quorum" });
    await park(rig, range(3));
    await assert.rejects(listing(rig), /may have a delivery limit.*--ignore-delivery-limit/);
    assert.ok((await rig.parked(3)).every(({ redelivered }) => !redelivered));
  });

  it("someone else's parking queue that has no limit is read", async (rig) => {
    const unlimited = { "x-queue-type": "quorum", "x-delivery-limit": 2 ** 31 - 1 };
    for (const [kind, args] of Object.entries({ classic: {}, unlimited })) {
      const other = { ...rig, queue: `${rig.queue}-${kind}` };
      other.consumer = (options) => ({ ...rig.consumer(options), queue: other.queue });
      await declareForeign(`${other.queue}.parked`, args);
      await park(other, range(30));
      assert.equal((await listing(other)).scanned, 30);
      await holds(rig, `${other.queue}.parked`, 30);
    }
  });

  it("what a delivery limit deletes all the same is put back, with a warning", async (rig) => {
    await declareForeign(`${rig.queue}.parked`, {
      "x-queue-type": "quorum",
      "x-delivery-limit": 1,
    });
    await park(rig, range(5));
    await listing(rig, "--ignore-delivery-limit", "--limit", "3");
    const { code, stderr } = await oncehop([
      "parked",
      "list",
      rig.queue,
      "--ignore-delivery-limit",
    ]);
    assert.match(stderr, /^warning: 3 messages did not return .* 3 were put back/);
    assert.equal(code, 0);
    assert.deepEqual(idsOf(await rig.parked(5)), ["e-3", "e-4", "e-0", "e-1", "e-2"]);
  });

  it("a queue that someone else is reading is not reported as empty", async (rig) => {
    await declare(rig);
    await park(rig, range(3));
    await rig.broker.consume(`${rig.queue}.parked`, 10, () => {});
    await assert.rejects(listing(rig), /someone else is reading/);
  });
});
