import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect } from "node:net";
import { describe, test } from "node:test";
import ts from "typescript";
import * as v from "valibot";
import { defineEvent, statusEndpoints } from "../../../src/index.ts";
import { serve } from "../../../src/infrastructure/http/server.ts";
import { inMemory, withRig } from "../../support/rig.ts";
import { until } from "../../support/until.ts";

const request = (status, path, method = "GET") =>
  status.fetch(new Request(`http://worker${path}`, { method }));

async function get(status, path) {
  const response = await request(status, path);
  return `${response.status} ${await response.text()}`;
}

describe("the status endpoints", () => {
  const it = (name, body) => void test(name, withRig(inMemory, body));

  it("say why a worker is not ready at each stage, and that it is alive at all", async (rig) => {
    const status = statusEndpoints();
    async function expect(answer) {
      await until(answer, async () => (await get(status, "/readyz")) === answer, 5000);
      assert.equal(await get(status, "/healthz"), "200 alive\n");
    }
    await expect("503 no worker has started with status.observe\n");

    let down = true;
    const check = async () => (down ? Promise.reject(new Error("<b>no\n\x1b[2J")) : []);
    const options = { store: { ...rig.store, check }, observers: [status.observe] };
    const starting = rig.start({ handle() {} }, options);
    try {
      await expect(`503 ${rig.queue}: not consuming\nstore: <b>no\\u000a\\u001b[2J\n`);
      const { headers } = await request(status, "/readyz");
      assert.match(headers.get("content-type"), /^text\/plain/);
    } finally {
      down = false;
    }
    const worker = await starting;
    await expect("200 ready\n");
    await worker.pause();
    await expect(`503 ${rig.queue}: paused\n`);
    await worker.stop();
    await expect("503 stopping\n");
  });

  it("speak for every worker that shares them, and forget one that was replaced", async (rig) => {
    const status = statusEndpoints();
    const event = defineEvent({ exchange: "shared", routingKey: "k", payload: v.null() });
    const start = (queue) =>
      rig.start({ queue, event, handle() {} }, { observers: [status.observe] });
    const first = await start(rig.queue);
    await first.pause();
    await start("other");
    assert.equal(await get(status, "/readyz"), `503 ${rig.queue}: paused\n`);
    await first.stop();
    await start(rig.queue);
    assert.equal(await get(status, "/readyz"), "200 ready\n");
  });

  test("answer GET and HEAD under any prefix, and nothing else", async () => {
    const status = statusEndpoints();
    assert.equal(await get(status, "/internal/healthz/?verbose"), "200 alive\n");
    for (const path of ["/", "/constructor", "/healthz/more"]) {
      assert.match(await get(status, path), /^404 not found/);
    }
    assert.match(await get(status, "/metrics"), /^404 .*pass a registry/);
    const head = await request(status, "/readyz", "HEAD");
    assert.deepEqual([head.status, await head.text()], [503, ""]);
    assert.equal((await request(status, "/healthz", "POST")).status, 405);
    assert.throws(() => statusEndpoints({ metrics: {} as any }), /metrics must be a registry/);
  });
});

test("the server outlives bad requests and a failing scrape, and closes past an idle client", async () => {
  const metrics = { contentType: "text/plain", metrics: () => Promise.reject(new Error("no")) };
  const server = await serve(statusEndpoints({ metrics }).fetch, { host: "127.0.0.1", port: 0 });
  const open = () => connect(Number(new URL(server.url).port), "127.0.0.1").on("error", () => {});
  const idle = open();
  try {
    const answers = {
      "GET //": 400,
      "TRACE /healthz": 400,
      "GET /metrics": 500,
      "GET /healthz": 200,
    };
    for (const [line, code] of Object.entries(answers)) {
      const socket = open();
      socket.write(`${line} HTTP/1.1\r\nHost: worker\r\n\r\n`);
      const [answer] = await once(socket, "data");
      socket.destroy();
      assert.equal(Number(String(answer).split(" ")[1]), code, line);
    }
  } finally {
    await server.close();
    idle.destroy();
  }
});

test("the main entry imports neither node:http nor a metrics or tracing library", () => {
  const reached = new Set([new URL("../../../src/index.ts", import.meta.url).href]);
  for (const file of reached) {
    if (!file.startsWith("file:")) continue;
    for (const { fileName } of ts.preProcessFile(readFileSync(new URL(file), "utf8"))
      .importedFiles) {
      reached.add(fileName.startsWith(".") ? new URL(fileName, file).href : fileName);
    }
  }
  assert.ok(reached.has("valibot"));
  assert.doesNotMatch([...reached].join(" "), /node:http|prom-client|@opentelemetry/);
});

test("the Kubernetes example probes what is served, and outwaits the drain", async () => {
  const read = (path) => readFileSync(new URL(`../../../${path}`, import.meta.url), "utf8");
  const manifest = read("deploy/kubernetes/worker.yaml");
  const valueOf = (pattern) => pattern.exec(manifest)[1];
  const status = statusEndpoints();
  assert.match(await get(status, valueOf(/livenessProbe:.*?path: (\S+)/s)), /^200/);
  assert.match(await get(status, valueOf(/readinessProbe:.*?path: (\S+)/s)), /^503/);
  assert.ok(read("Dockerfile").includes(`HTTP_PORT=${valueOf(/containerPort: (\d+)/)} `));
  const graceMs = valueOf(/terminationGracePeriodSeconds: (\d+)/) * 1000;
  assert.ok(graceMs > Number(valueOf(/SHUTDOWN_TIMEOUT_MS\s+value: "(\d+)"/)));
});
