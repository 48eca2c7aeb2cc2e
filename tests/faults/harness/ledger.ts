// The checker. It believes the broker's confirms and parking queue, the handlers' record of their
// runs and Redis's journal. It believes nothing that a worker says about its own work.

import assert from "node:assert/strict";
import { isHealthy } from "./chore.ts";

/** Counts what happened, and lists the ids of the events that break a promise. */
export function audit({ traffic, runs, journal, parked, doomed = new Set(), isOrdered = false }) {
  const ledger = {
    events: traffic.confirmed.size,
    duplicates: traffic.duplicates,
    done: 0,
    parked: 0,
    repeats: {
      threw: 0,
      died: 0,
      leaseLost: 0,
      failover: 0,
      ...(journal.transactional && { rolledBack: 0 }),
    },
    destroyed: { events: 0, markers: journal.markers.filter(({ lost }) => lost).length, framed: 0 },
    broken: {
      lost: [],
      ranAfterDone: [],
      healthyParked: [],
      unexplained: [],
      ...(isOrdered && { outOfOrder: [] }),
    } as any,
  };
  const runsOf = byEvent(runs, "began");
  const leasesOf = byEvent(journal.leases, "at");
  const markersOf = byEvent(journal.markers, "at");

  for (const id of traffic.confirmed) {
    const markers = markersOf(id);
    const history = withLeases(runsOf(id), leasesOf(id));

    const done = markers.length > 0 && history.some(({ outcome }) => outcome === "returned");
    if (done) ledger.done++;
    else if (parked.has(id)) ledger.parked++;
    else if (doomed.has(id)) ledger.destroyed.events++;
    else ledger.broken.lost.push(id);
    if (parked.has(id) && isHealthy(traffic.chores[id])) {
      if (parked.get(id) === "crashed" && wasFramed(history)) ledger.destroyed.framed++;
      else ledger.broken.healthyParked.push(id);
    }

    if (journal.transactional && markers.length > 1) ledger.broken.ranAfterDone.push(id);
    history.forEach((run, i) => {
      const earlierMarkers = markers.filter(({ at }) => at < run.claimedAt);
      if (earlierMarkers.some(({ lost }) => !lost)) return ledger.broken.ranAfterDone.push(id);
      if (i === 0) return;
      const cause = earlierMarkers.length > 0 ? "failover" : causeOfRepeat(history[i - 1], run);
      if (cause) ledger.repeats[cause]++;
      else if (journal.transactional) ledger.repeats.rolledBack++;
      else ledger.broken.unexplained.push(id);
    });
  }
  if (isOrdered) ledger.broken.outOfOrder = outOfOrder(traffic, runsOf, markersOf);
  return ledger;
}

/** The events that started before the one ahead of them was marked done, or had run for the last time. */
function outOfOrder({ chores }, runsOf, markersOf) {
  const latest = new Map();
  return Object.keys(chores).filter((id) => {
    const ahead = latest.get(chores[id].key);
    latest.set(chores[id].key, id);
    const [first] = runsOf(id);
    if (!first || ahead === undefined) return false;
    return !(markersOf(ahead)[0]?.at <= first.began && runsOf(ahead).at(-1)?.began <= first.began);
  });
}

/** Why `later` was allowed to run after `earlier`, or undefined if it was not. */
function causeOfRepeat(earlier, later) {
  const { outcome, ended, lease, worker } = earlier;
  if (outcome === "threw" && ended <= later.began) return "threw";
  if (lease?.lost) return "failover";
  // Its signal told it to stop: at the shutdown deadline, or because its lease was in doubt.
  if (outcome === "aborted" && ended <= later.began) return "threw";
  const lapsed = lease && later.lease && !lease.released && lease.until <= later.lease.at;
  if (!lapsed) return undefined;
  return worker.diedAt <= later.began ? "died" : "leaseLost";
}

/**
 * Whether the scenario's own kills cut off four runs of this event, the last three while nothing else
 * ran in their process. No worker can tell that from a message that kills it.
 */
function wasFramed(history) {
  const cutOff = history.filter(({ worker, lease }) => worker.killed && lease && !lease.released);
  const ranAlone = ({ id, worker, began }) =>
    worker.runs.every((other) => other.id === id || other.ended <= began);
  return cutOff.length >= 4 && cutOff.slice(-3).every(ranAlone);
}

/** Gives each run the last lease granted before it began, unless the run before it had that one. */
function withLeases(runs, leases) {
  const latest = runs.map(({ began }) => leases.findLast(({ at }) => at <= began));
  return runs.map((run, i) => {
    const lease = latest[i] === latest[i - 1] ? undefined : latest[i];
    return { ...run, lease, claimedAt: lease?.at ?? run.began };
  });
}

function byEvent(entries, time) {
  const groups = new Map();
  for (const entry of entries.toSorted((a, b) => a[time] - b[time])) {
    if (!groups.has(entry.id)) groups.set(entry.id, []);
    groups.get(entry.id).push(entry);
  }
  return (id) => groups.get(id) ?? [];
}

export function describeLedger({ broken, repeats, destroyed, ...counts }) {
  const list = (numbers) =>
    Object.entries<any>(numbers)
      .map(([name, value]) => `${name} ${value.length ?? value}`)
      .join(", ");
  const parts = [list(counts), list(broken), `repeats: ${list(repeats)}`];
  return [...parts, `destroyed by the scenario: ${list(destroyed)}`].join("; ");
}

/** Fails with all that is known about one offending event. */
export function assertBalanced(ledger, { traffic, runs, journal, parked }) {
  for (const [breach, [id]] of Object.entries<string[]>(ledger.broken)) {
    if (id === undefined) continue;
    const about = (entries) => entries.filter((entry) => entry.id === id);
    const evidence = {
      chore: traffic.chores[id],
      runs: about(runs).map(({ worker, ...run }) => ({ ...run, diedAt: worker.diedAt })),
      leases: about(journal.leases),
      markers: about(journal.markers),
      parked: parked.get(id),
    };
    assert.fail(`${breach}: event ${id}, ${JSON.stringify(evidence, null, 1)}`);
  }
}
