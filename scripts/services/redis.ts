import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { REDIS_CONFIG, redisFlavor, urlOf } from "./builds.ts";
import { freePort, LOOPBACK } from "./ports.ts";
import { findOrInstall } from "./programs.ts";
import { Sandbox } from "./sandbox.ts";
import { type NativeServer, startServer } from "./server.ts";

export interface RedisOptions {
  /** More lines for redis.conf. They come last, so they override the defaults. */
  config?: string[];
  /** Runs a Sentinel. Name what it watches with a `sentinel monitor` line in `config`. */
  sentinel?: boolean;
}

export async function startRedis(options: RedisOptions = {}): Promise<NativeServer> {
  const program = `${redisFlavor()}-server`;
  const bin = await findOrInstall(program, program);
  const port = await freePort();
  const sandbox = new Sandbox("redis");

  return startServer(sandbox, async () => {
    const configFile = join(sandbox.dir, "redis.conf");
    const lines = [
      `bind ${LOOPBACK}`,
      `port ${port}`,
      ...(options.sentinel ? [] : ['save ""', ...REDIS_CONFIG]),
      ...(options.config ?? []),
    ];
    await writeFile(configFile, lines.join("\n"));
    return {
      url: urlOf.redis(port),
      port,
      command: join(bin, program),
      args: options.sentinel ? [configFile, "--sentinel"] : [configFile],
      options: {},
      ready: /Ready to accept connections|Sentinel ID is/,
    };
  });
}
