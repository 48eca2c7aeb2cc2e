// Redis's append-only file is its own account of every lease and done marker, in order and with
// absolute expiry times. It owes nothing to the code under test, and it outlives the server.

import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { ask } from "../../support/postgres.ts";

export const JOURNAL_CONFIG = [
  // A rewrite would keep the state and drop its history.
  "auto-aof-rewrite-percentage 0",
  // The default may hold a write back while the disk is busy.
  "appendfsync no",
  // An expiry is then written as UNLINK, which tells it from a release.
  "lazyfree-lazy-expire yes",
];

const KEY = /^idempotency:(processing|done):\{[^:]+:(.+)\}$/;

/** Every lease that `server` granted and every marker that it wrote, with times in milliseconds. */
export function readJournal(server, { leaseMs, doneTtlMs }) {
  const leases: any[] = [];
  const markers: any[] = [];
  const current = new Map();
  for (const [command, ...args] of commandsOf(server)) {
    for (const key of command === "DEL" ? args : args.slice(0, 1)) {
      const [, kind, id] = KEY.exec(key) ?? [];
      const until = Number(args.at(-1));
      if (kind === "done" && command === "SET") markers.push({ id, at: until - doneTtlMs });
      if (kind !== "processing") continue;
      if (command === "SET") {
        current.set(id, { id, token: args[1], at: until - leaseMs, until });
        leases.push(current.get(id));
      } else if (current.has(id)) {
        if (command === "PEXPIREAT") current.get(id).until = until;
        if (command === "DEL") current.get(id).released = true;
      }
    }
  }
  return { leases, markers };
}

/** On Postgres, the handlers' own rows stand for the markers that they commit with. */
export async function readEffects({ url }) {
  const markers = await ask("SELECT id, at::float8 FROM effects", [], url);
  return { leases: [], markers, transactional: true };
}

/** One journal for several servers. What only `failed` had is marked as lost. */
export function mergeJournals(journals, failed = { leases: [], markers: [] }) {
  const merge = (kind) => {
    const nameOf = ({ id, token, at }) => `${id} ${token} ${at}`;
    const kept = journals.flatMap((journal) => journal[kind]);
    const names = new Set(kept.map(nameOf));
    const lost = failed[kind].filter((entry) => !names.has(nameOf(entry)));
    return [...kept, ...lost.map((entry) => ({ ...entry, lost: true }))];
  };
  return { leases: merge("leases"), markers: merge("markers") };
}

/** No key or value here holds a line break, so RESP can be read by the line. */
function* commandsOf(server) {
  const folder = join(server.dir, "appendonlydir");
  const files = existsSync(folder) ? readdirSync(folder) : [];
  for (const file of files.filter((name) => name.endsWith(".incr.aof")).sort()) {
    for (const text of readFileSync(join(folder, file), "latin1").split("\r\n*")) {
      const [command = "", ...args] = text.split("\r\n").filter((_, i) => i > 0 && i % 2 === 0);
      yield [command.toUpperCase(), ...args];
    }
  }
}
