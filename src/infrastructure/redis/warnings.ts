import type { Cluster, Redis } from "ioredis";
import type { RedisClient } from "./connection.ts";

/** What the answer to `INFO` says could lose a done marker. `INFO`, since hosts often deny `CONFIG`. */
export function warningsFrom(info: string): string[] {
  const field = (name: string): string | undefined =>
    new RegExp(`^${name}:(\\S+)`, "m").exec(info)?.[1];
  const policy = field("maxmemory_policy") ?? "noeviction";
  if (policy === "noeviction") return [];
  const when = field("maxmemory") === "0" ? "once it is given a maxmemory" : "when it is full";
  return [
    `Redis may evict done markers ${when}, and duplicates would then run again: its ` +
      `maxmemory-policy is ${policy}; set it to noeviction`,
  ];
}

/** What would keep a client that was handed in from recovering. It is not ours to change. */
export function warningsAbout(client: RedisClient): string[] {
  const [options, name] = client.isCluster
    ? [(client as Cluster).options.redisOptions, "redisOptions.socketTimeout"]
    : [(client as Redis).options, "socketTimeout"];
  if (options?.socketTimeout !== undefined) return [];
  return [
    "the ioredis client never gives up on a connection that goes silent, and the worker would " +
      `wait with it; set its ${name}, for example to 5000`,
  ];
}
