import { randomInt } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:net";

export const LOOPBACK = "127.0.0.1";

const handedOut = new Set<number>();

/**
 * A free loopback port below the range that the system gives to clients, so that no connection
 * takes it while its server is halted. Redis Cluster's bus, 10000 higher, is below it too.
 */
export async function freePort(): Promise<number> {
  for (;;) {
    const port = randomInt(12_000, 22_000);
    if (handedOut.has(port)) continue;
    handedOut.add(port);
    const probe = createServer().listen(port, LOOPBACK);
    try {
      await once(probe, "listening");
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === "EADDRINUSE") continue;
      throw error;
    }
    await once(probe.close(), "close");
    return port;
  }
}
