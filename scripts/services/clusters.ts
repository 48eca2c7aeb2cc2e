// Several native servers that work as one. Each function gives its nodes; stop every one of them.

import { setTimeout as sleep } from "node:timers/promises";
import { Redis } from "ioredis";
import { freePort, LOOPBACK } from "./ports.ts";
import { type RabbitmqOptions, type RabbitmqServer, startRabbitmq } from "./rabbitmq.ts";
import { type RedisOptions, startRedis } from "./redis.ts";
import type { NativeServer } from "./server.ts";

const FORMING_TIMEOUT_MS = 60_000;
const SLOTS = 16_384;

/** Three brokers. */
export async function startRabbitmqCluster(options?: RabbitmqOptions): Promise<RabbitmqServer[]> {
  const nodes = await Promise.all([1, 2, 3].map(() => startRabbitmq(options)));
  for (const node of nodes.slice(1)) {
    await node.ctl("stop_app");
    await node.ctl("join_cluster", nodes[0]!.nodeName);
    await node.ctl("start_app");
  }
  return nodes;
}

/** A primary, its replica, and a Sentinel that knows them by the name "primary". */
export async function startSentinel({ config = [] }: RedisOptions = {}): Promise<NativeServer[]> {
  const primary = await startRedis({ config: [...config, "repl-diskless-sync-delay 0"] });
  const address = `${LOOPBACK} ${primary.port}`;
  const replica = await startRedis({ config: [...config, `replicaof ${address}`] });
  await untilInfo(replica, ["INFO"], /aof_rewrite_in_progress:0.*master_link_status:up/s);
  const sentinel = await startRedis({
    sentinel: true,
    config: [
      `sentinel monitor primary ${address} 1`,
      "sentinel down-after-milliseconds primary 3000",
      "sentinel failover-timeout primary 10000",
    ],
  });
  await untilInfo(sentinel, ["SENTINEL", "REPLICAS", "primary"], /master-link-status,ok/);
  return [primary, replica, sentinel];
}

/** Three primaries, each with a third of the slots, in order. */
export async function startRedisCluster({ config = [] }: RedisOptions = {}): Promise<
  NativeServer[]
> {
  const nodes: NativeServer[] = [];
  for (const third of [0, 1, 2]) {
    const bus = await freePort();
    const node = await startRedis({
      config: [...config, "cluster-enabled yes", `cluster-port ${bus}`],
    });
    const [first, next] = [third, third + 1].map((n) => Math.floor((n * SLOTS) / 3));
    await redisCommand(node, "CLUSTER", "ADDSLOTSRANGE", first!, next! - 1);
    await redisCommand(node, "CLUSTER", "SET-CONFIG-EPOCH", third + 1);
    for (const other of nodes) {
      await redisCommand(other, "CLUSTER", "MEET", LOOPBACK, node.port, bus);
    }
    nodes.push(node);
  }
  for (const node of nodes) await untilInfo(node, ["CLUSTER", "INFO"], /cluster_state:ok/);
  return nodes;
}

/** Sends one command to one node, on a connection of its own. */
export async function redisCommand(
  { port }: NativeServer,
  name: string,
  ...args: (string | number)[]
): Promise<unknown> {
  const client = new Redis({ host: LOOPBACK, port, protocol: 2, enableReadyCheck: false });
  client.on("error", () => {}); // It reconnects, and the call rejects if that does not help.
  return client.call(name, ...args).finally(() => client.disconnect());
}

async function untilInfo(
  node: NativeServer,
  command: [string, ...string[]],
  pattern: RegExp,
): Promise<void> {
  const deadline = Date.now() + FORMING_TIMEOUT_MS;
  while (!pattern.test(String(await redisCommand(node, ...command)))) {
    if (Date.now() > deadline) throw new Error(`${command.join(" ")} never matched ${pattern}`);
    await sleep(50);
  }
}
