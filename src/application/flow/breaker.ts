import { describeError } from "../error-text.ts";
import { hasCode } from "../errors.ts";
import { MAX_DEFERRED_MS } from "../retry-later.ts";
import type { Outcome } from "../worker/fate.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import type { Call } from "../worker/task.ts";
import type { BreakerOptions } from "./flow-options.ts";

/** The first probe comes this many times sooner than `probeMs`, and each failure doubles the wait. */
const FIRST_PROBE_SPEEDUP = 16;

/** Tells an outage, in which every event fails, from events that fail by themselves. */
export class Breaker {
  /** Set while it is open. */
  open: { readonly error: unknown; waitMs: number; probeAt: number } | undefined;
  readonly #options: Required<BreakerOptions>;
  readonly #runtime: ConsumerRuntime;
  /** The events that have failed since the last success. */
  readonly #failed = new Set<string>();
  #succeededAt = -Infinity;
  #probe: Call | undefined;

  constructor(options: Required<BreakerOptions>, runtime: ConsumerRuntime) {
    this.#options = options;
    this.#runtime = runtime;
  }

  /** How many events may start now. */
  get room(): number {
    if (!this.open) return Infinity;
    return this.#probe || this.#runtime.clock.now() < this.open.probeAt ? 0 : 1;
  }

  onStart(job: Call): void {
    if (this.open) this.#probe = job;
  }

  /** Learns from a run. While it is open, a failure becomes an outcome that spends no attempt. */
  judge(job: Call, outcome: Outcome): Outcome {
    const { clock } = this.#runtime;
    if (job === this.#probe) this.#endProbe();
    if (outcome.kind === "succeeded") {
      this.#succeededAt = clock.epochMs();
      if (this.#failed.size > 0) this.#failed.clear();
      this.open = this.#probe = undefined;
    }
    if (outcome.kind !== "failed") return outcome;
    const errors = new Set([outcome.error, ...(outcome.failures?.values() ?? [])]);
    if (![...errors].some((error) => this.#counts(error))) return outcome;

    const jobs = job.batch?.jobs ?? [job];
    // An event that was failing already when another succeeded says nothing about an outage.
    const wasFailing = jobs.every(
      ({ history }) => (history.failingSince ?? Infinity) <= this.#succeededAt,
    );
    let since = 0;
    for (const { history } of jobs)
      since = Math.max(since, (history.failingSince ??= clock.epochMs()));
    // A batch and its first half are different calls.
    const name = `${jobs.length} ${job.storeKey}`;
    if (!this.open && !wasFailing && this.#failed.add(name).size >= this.#options.failures)
      this.#open(outcome.error);
    const isSpared = this.open && clock.epochMs() - since < MAX_DEFERRED_MS;
    return isSpared ? { ...outcome, kind: "spared" } : outcome;
  }

  /** Takes on the state that another worker's breaker had. */
  reset(isOpen: boolean): void {
    this.#failed.clear();
    this.open = this.#probe = undefined;
    if (isOpen) this.#open(new Error("it was open on the worker that was active before"));
  }

  #open(error: unknown): void {
    const waitMs = this.#options.probeMs / FIRST_PROBE_SPEEDUP;
    this.open = { error, waitMs, probeAt: this.#runtime.clock.now() + waitMs };
  }

  #endProbe(): void {
    const open = this.open!;
    open.waitMs = Math.min(open.waitMs * 2, this.#options.probeMs);
    open.probeAt = this.#runtime.clock.now() + open.waitMs;
    this.#probe = undefined;
  }

  #counts(error: unknown): boolean {
    if (hasCode(error, "PERMANENT", "RETRY_LATER")) return false;
    try {
      return Boolean(this.#options.when(error));
    } catch (thrown) {
      const message = `breaker.when() threw, so the failure counts: ${describeError(thrown).message}`;
      this.#runtime.report({ type: "warning", message });
      return true;
    }
  }
}
