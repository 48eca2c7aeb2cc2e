import { setImmediate as nextTurn } from "node:timers/promises";
import { memoryBroker, memoryStore } from "../../src/index.ts";
import { VirtualClock } from "../../src/testing/virtual-clock.ts";
import { createRig } from "./rig.ts";

/** Moves a VirtualClock on, letting whatever each alarm started run first. */
export async function pass(clock, ms) {
  const end = clock.now() + ms;
  do await nextTurn();
  while (clock.step(end));
}

/** A rig in virtual time, whose store fails the calls named in `down`. */
export function virtualRig() {
  const clock = new VirtualClock();
  const real = memoryStore({ clock });
  const down = new Set();
  const failing = (port, names) =>
    Object.fromEntries(
      names.map((name) => [
        name,
        (...args) => (down.has(name) ? Promise.reject(new Error("no route")) : port[name](...args)),
      ]),
    );
  const calls = failing(real, ["claim", "renew", "complete", "release", "check"]);
  const store = {
    ...real,
    ...calls,
    sets: failing(real.sets, ["range", "change"]),
    records: failing(real.records, ["read", "swap"]),
  };
  const rig = createRig({ broker: memoryBroker({ clock }), store });
  return {
    ...rig,
    clock,
    down,
    start: (options, more = {}) => rig.start({ leaseMs: 1000, ...options }, { clock, ...more }),
    pass: (ms) => pass(clock, ms),
    fates: () => rig.reports.filter((r) => "attempt" in r).map((r) => `${r.type} ${r.attempt}`),
  };
}

export const untilAborted = (signal) => new Promise((resolve) => (signal.onabort = resolve));
