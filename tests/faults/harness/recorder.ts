// A worker process's side of the crew: its settings, its record and its census.

import { subscribe } from "node:diagnostics_channel";
import { openSync, writeSync } from "node:fs";

export const settings = JSON.parse(process.argv[2]!);

const file = openSync(settings.recordFile, "a");

/** The kernel has the line by the time this returns, so SIGKILL cannot take it back. */
export function record(entry) {
  writeSync(file, `${JSON.stringify({ ...entry, at: Date.now() })}\n`);
}

const sockets = new Set<any>();
subscribe("net.client.socket", ({ socket }: any) => {
  sockets.add(socket.once("close", () => sockets.delete(socket)));
});

/** On SIGUSR2, records what the process holds on to. */
export function answerCensus(broker, worker) {
  async function census() {
    // The connection for publishing is made on demand, and every census must count it alike.
    const nowhere = { exchange: "", routingKey: "nowhere", messageId: "census", headers: {} };
    await broker.publish({ ...nowhere, body: new Uint8Array() }).catch(() => {});
    // Twice: the buffers that one collection finds dead are still counted until the next.
    for (let pass = 0; pass < 2; pass++) {
      await new Promise((resolve) => setImmediate(resolve));
      globalThis.gc?.();
    }
    const listeners = [process, ...sockets].flatMap((emitter) =>
      emitter.eventNames().flatMap((name) => emitter.listeners(name)),
    );
    const timers = process.getActiveResourcesInfo().filter((kind) => kind === "Timeout");
    const { rss, heapUsed, external } = process.memoryUsage();
    record({
      type: "census",
      ready: worker.health().ready,
      holds: { sockets: sockets.size, timers: timers.length, listeners: listeners.length },
      memory: { rss, live: heapUsed + external },
    });
  }
  process.on("SIGUSR2", () => void census());
}
