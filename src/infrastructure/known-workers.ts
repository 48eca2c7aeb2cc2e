import type { Report } from "../application/ports/observer.ts";

/** A worker's first report, through which it can be asked how it is. */
export type KnownWorker = Extract<Report, { type: "starting" }>;

/** Workers that share an observer all count. One that has stopped counts until the next starts. */
export function withWorker(known: readonly KnownWorker[], worker: KnownWorker): KnownWorker[] {
  return [...known.filter((each) => !each.health().stopping), worker];
}
