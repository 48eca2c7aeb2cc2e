import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, createServer, type AddressInfo } from "node:net";
import { describe, test } from "node:test";
import { startProxy } from "./proxy.ts";

/** A proxy in front of an echo server, and a way to open connections through it. */
async function setUp(t) {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  const proxy = await startProxy(`redis://user:secret@127.0.0.1:${port}/3`);
  const sockets = [];
  t.after(async () => {
    await proxy.close();
    for (const socket of sockets) socket.destroy();
    server.close();
  });

  const dial = () =>
    connect({ host: "127.0.0.1", port: Number(new URL(proxy.url).port), allowHalfOpen: true });

  function record(socket) {
    const end = { socket, heard: "" };
    sockets.push(socket);
    socket.on("data", (data) => (end.heard += data)).on("end", () => (end.heard += "<FIN>"));
    socket.on("error", (error) => (end.heard += `<${error.code}>`));
    return end;
  }

  async function open() {
    const client = record(dial());
    const [[peer]] = await Promise.all([
      once(server, "connection"),
      once(client.socket, "connect"),
    ]);
    peer.on("data", (data) => peer.write(data));
    return { client, server: record(peer) };
  }

  /** A round trip that starts later: whatever an earlier connection passed on has arrived by its end. */
  async function roundTrip() {
    const { client } = await open();
    client.socket.write("ping");
    await once(client.socket, "data");
    assert.equal(client.heard, "ping");
  }

  return { proxy, dial, open, roundTrip };
}

const closed = (end) => new Promise((resolve) => end.socket.on("close", resolve));

describe("the fault proxy", () => {
  test("keeps the rest of the URL, passes bytes and closes, and counts connections", async (t) => {
    const { proxy, open } = await setUp(t);
    assert.match(proxy.url, /^redis:\/\/user:secret@127\.0\.0\.1:\d+\/3$/);
    const { client } = await open();
    assert.equal(proxy.connections, 1);
    client.socket.end("hello");
    await closed(client);
    assert.equal(client.heard, "hello<FIN>");
    assert.equal(proxy.connections, 0);
  });

  test("reset() fails both ends", async (t) => {
    const { proxy, open, roundTrip } = await setUp(t);
    const { client, server } = await open();
    await roundTrip();
    proxy.reset();
    await Promise.all([closed(client), closed(server)]);
    assert.deepEqual([client.heard, server.heard], ["<ECONNRESET>", "<ECONNRESET>"]);
  });

  test("halfClose() ends the replies and lets requests pass", async (t) => {
    const { proxy, open } = await setUp(t);
    const { client, server } = await open();
    proxy.halfClose();
    await once(client.socket, "end");
    client.socket.write("late");
    await once(server.socket, "data");
    assert.deepEqual([client.heard, server.heard], ["<FIN>", "late"]);
  });

  test("blackHole() silences old and new connections for good", async (t) => {
    const { proxy, open, roundTrip } = await setUp(t);
    const before = await open();
    proxy.blackHole();
    const during = await open();
    await proxy.restore();
    before.client.socket.end("lost");
    during.server.socket.end("lost");
    await roundTrip();
    assert.deepEqual([before.server.heard, during.client.heard], ["", ""]);
  });

  test("dropReplies() lets only requests pass", async (t) => {
    const { proxy, open, roundTrip } = await setUp(t);
    const { client, server } = await open();
    proxy.dropReplies();
    client.socket.write("request");
    await once(server.socket, "data");
    await proxy.restore();
    await roundTrip();
    assert.deepEqual([client.heard, server.heard], ["", "request"]);
  });

  test("refuse() turns new connections away until restore()", async (t) => {
    const { proxy, dial, roundTrip } = await setUp(t);
    await roundTrip();
    proxy.refuse();
    await assert.rejects(once(dial(), "connect"), { code: "ECONNREFUSED" });
    await proxy.restore();
    await roundTrip();
  });
});
