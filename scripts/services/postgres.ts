import { chown, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { urlOf } from "./builds.ts";
import { freePort, LOOPBACK } from "./ports.ts";
import { findOrInstall, run } from "./programs.ts";
import { Sandbox } from "./sandbox.ts";
import { type NativeServer, startServer } from "./server.ts";

const NOBODY = { uid: 65534, gid: 65534 };

export interface PostgresOptions {
  /** More settings, each as `name=value`. They override the defaults. */
  config?: string[];
}

export async function startPostgres(options: PostgresOptions = {}): Promise<NativeServer> {
  const bin = await findOrInstall("initdb", "postgresql");
  const port = await freePort();
  // After SIGKILL, Postgres would leave its shared memory behind.
  const sandbox = new Sandbox("postgres", "QUIT");

  return startServer(sandbox, async () => {
    // Postgres refuses to run as root.
    const user = process.getuid?.() === 0 ? NOBODY : undefined;
    if (user) await chown(sandbox.dir, user.uid, user.gid);
    const env = { LC_ALL: "C", PGDATA: join(sandbox.dir, "data") };
    const spawnOptions = { ...user, env, cwd: sandbox.dir };

    const passwordFile = join(sandbox.dir, "password");
    await writeFile(passwordFile, new URL(urlOf.postgres(port)).password);
    const login = ["--username=postgres", "--auth=scram-sha-256", `--pwfile=${passwordFile}`];
    const flags = [...login, "--encoding=UTF8", "--no-sync"];
    await run(join(bin, "initdb"), flags, spawnOptions);

    const settings = [
      `listen_addresses=${LOOPBACK}`,
      `port=${port}`,
      "unix_socket_directories=",
      ...(options.config ?? []),
    ];
    return {
      url: urlOf.postgres(port),
      port,
      command: join(bin, "postgres"),
      args: settings.flatMap((setting) => ["-c", setting]),
      options: spawnOptions,
      ready: /ready to accept connections/,
      shutdownSignal: "SIGINT",
      forks: true,
    };
  });
}
