import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { ERLANG_NO_BUSY_WAIT } from "./builds.ts";
import { freePort, LOOPBACK } from "./ports.ts";
import { Sandbox } from "./sandbox.ts";
import { type NativeServer, startServer } from "./server.ts";

// Erlang nodes find each other through a name server, epmd, and trust each other by a cookie. All
// the brokers of this process share one of each, so they can cluster and never meet anyone else's.
// Left to itself, Erlang would start epmd as a daemon on every interface and never stop it.
let nameServer: Promise<NativeServer> | undefined;
let members = 0;

export interface ErlangNetwork {
  /** The whole environment for a node or a command-line tool of this network. */
  env: Record<string, string>;
  /** The last to leave stops the name server. Safe to call twice. */
  leave(): Promise<void>;
}

/** `path` is a PATH on which Erlang's programs are found. */
export async function joinErlangNetwork(path: string): Promise<ErlangNetwork> {
  members += 1;
  const starting = (nameServer ??= startNameServer(path));
  const epmd = await starting.catch((error: unknown) => {
    dropMember();
    throw error;
  });

  let leaving: Promise<void> | undefined;
  return {
    env: {
      PATH: path,
      HOME: epmd.dir,
      LANG: "C.UTF-8",
      ERL_EPMD_ADDRESS: LOOPBACK,
      ERL_EPMD_PORT: String(epmd.port),
      ERL_AFLAGS: `${ERLANG_NO_BUSY_WAIT} -kernel inet_dist_use_interface {127,0,0,1}`,
    },
    leave: () => (leaving ??= dropMember() === 0 ? epmd.stop() : Promise.resolve()),
  };
}

function dropMember(): number {
  members -= 1;
  if (members === 0) nameServer = undefined;
  return members;
}

async function startNameServer(path: string): Promise<NativeServer> {
  const port = await freePort();
  const sandbox = new Sandbox("epmd");
  return startServer(sandbox, async () => {
    await writeFile(join(sandbox.dir, ".erlang.cookie"), crypto.randomUUID(), { mode: 0o400 });
    return {
      url: `tcp://${LOOPBACK}:${port}`,
      port,
      command: "epmd",
      args: ["-d", "-d", "-address", LOOPBACK, "-port", String(port)],
      options: { env: { PATH: path } },
      ready: /entering the main select/,
    };
  });
}
