import { OncehopError } from "../errors.ts";
import type { Outage } from "../outage.ts";
import type { Broker } from "../ports/broker.ts";
import type { Clock } from "../ports/clock.ts";
import type { Observer } from "../ports/observer.ts";
import type { IdempotencyStore } from "../ports/store.ts";
import type { Middleware } from "./middleware.ts";

/** What the consumers of one worker share. */
export interface Runtime {
  readonly broker: Broker;
  /** The broker's `publish`, with each result reported. */
  readonly publish: Broker["publish"];
  readonly store: IdempotencyStore<unknown>;
  readonly storeOutage: Outage;
  readonly clock: Clock;
  readonly middleware: readonly Middleware[];
  readonly report: Observer;
  /** `draining` finishes what has begun. `over`, after the deadline, waits for nothing. */
  phase: "starting" | "running" | "draining" | "over";
}

export function isStopping({ phase }: Runtime): boolean {
  return phase === "draining" || phase === "over";
}

/**
 * When to stop waiting for a server. At start-up a person is there to fix a wrong password, so such
 * an error ends the start. Later the worker keeps trying, and reports that it is not ready.
 */
export function givesUp(runtime: Runtime): (error: unknown) => boolean {
  return (error) =>
    runtime.phase === "starting"
      ? error instanceof OncehopError && error.code !== "UNAVAILABLE"
      : isStopping(runtime);
}
