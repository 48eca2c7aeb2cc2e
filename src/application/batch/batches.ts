// A batch is one task to the scheduler: one slot, one lease, one start against a rate limit. This file
// gathers it before that, and afterwards gives each of its events an outcome of its own.
//
// A batch that fails as a whole is halved until the culprit is alone. Where that cannot be done on the
// spot, its events go through a delay queue, and carry the size of the largest batch that they may join.

import { patienceOf } from "../consumer/consumer.ts";
import type { Handler } from "../consumer/handler.ts";
import { WAIT_MS } from "../consumer/topology.ts";
import { hasCode } from "../errors.ts";
import { areInConflict } from "../events/fingerprint.ts";
import { sleep } from "../ports/clock.ts";
import { MAX_DEFERRED_MS, type RetryLater } from "../retry-later.ts";
import { ABANDONED, BUSY, type Outcome, refusalOf } from "../worker/fate.ts";
import type { History } from "../worker/history.ts";
import type { Job } from "../worker/read.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import type { Scheduler } from "../worker/scheduler.ts";
import type { Call, Executor } from "../worker/task.ts";
import { BatchClaim } from "./batch-claim.ts";

/** A death costs far more than a failed call, so each makes the batches this many times smaller. */
const SHRINK_PER_DEATH = 4;

/** A batch that can still take events. */
interface Forming {
  readonly claim: BatchClaim;
  readonly signal: AbortSignal;
  readonly byKey: Map<string, { readonly job: Job; readonly outcome: Promise<Outcome> }>;
  readonly full: AbortController;
}

/** The events of a batch that failed as a whole. */
interface Failed {
  readonly jobs: Job[];
  readonly outcome: Outcome & { error: unknown };
}

export class Batches {
  readonly #runtime: ConsumerRuntime;
  readonly #scheduler: Scheduler;
  readonly #runner: Executor<Call>;
  /** By handler, and then by the size and the rate limit's key. */
  readonly #forming = new Map<Handler, Map<string | number, Forming>>();
  readonly #largest: number;

  constructor(runtime: ConsumerRuntime, scheduler: Scheduler, runner: Executor<Call>) {
    this.#runtime = runtime;
    this.#scheduler = scheduler;
    this.#runner = runner;
    this.#largest = runtime.consumer.batchSize;
    for (const handler of runtime.consumer.handlers) this.#forming.set(handler, new Map());
  }

  /**
   * For a message that may have ended the process. It is sent round with a smaller size, before it is
   * even read, until it is alone. From there on its deaths are counted as any suspect's are.
   */
  shrinkSuspect(history: History): Outcome | undefined {
    const size = Math.min(history.batchSize ?? Infinity, this.#largest);
    if (size === 1) return undefined;
    history.batchSize = Math.ceil(size / SHRINK_PER_DEATH);
    // Alone it stays a suspect, so that its first death there is counted already.
    history.suspect = history.batchSize === 1;
    return { kind: "split", error: undefined };
  }

  /** Puts the job in a batch, and resolves to its own outcome. */
  run(job: Job): Promise<Outcome> {
    const { handler, history, rateKey, storeKey, signal } = job;
    const size = Math.min(handler.batch!.size, history.batchSize ?? Infinity);
    const kinds = this.#forming.get(handler)!;
    const kind = rateKey === undefined ? size : `${size} ${rateKey}`;
    let forming = kinds.get(kind);
    const isOpen =
      forming?.signal === signal && !forming.claim.isSealed && !forming.full.signal.aborted;
    if (!isOpen) {
      const opened = (forming = this.#open(job));
      kinds.set(kind, opened);
      void this.#runWhenReady(opened, handler).finally(
        () => kinds.get(kind) === opened && kinds.delete(kind),
      );
    }
    const { claim, byKey, full } = forming!;
    const original = byKey.get(storeKey);
    if (original)
      return original.outcome.then((outcome) => outcomeOfCopy(job, original.job, outcome));

    const outcome = new Promise<Outcome>((resolve) => (job.onOutcome = resolve));
    byKey.set(storeKey, { job, outcome });
    if (claim.jobs.push(job) >= size) full.abort();
    return outcome;
  }

  #open({ signal }: Job): Forming {
    return { claim: this.#claimOf([]), signal, byKey: new Map(), full: new AbortController() };
  }

  /** While it then waits for a slot or a rate limit, the batch goes on filling. */
  async #runWhenReady({ claim, signal, full }: Forming, { batch }: Handler): Promise<void> {
    const { clock, consumer } = this.#runtime;
    const close = (): void => full.abort();
    signal.addEventListener("abort", close);
    const ms = signal.aborted ? 0 : batch!.waitMs;
    await sleep(clock, ms, full.signal, ms < WAIT_MS ? undefined : "flow");
    signal.removeEventListener("abort", close);

    const leaveAt = clock.now() + patienceOf(consumer);
    let failed = await this.#call(claim, leaveAt);
    while (failed) {
      const { jobs } = failed;
      const middle = Math.ceil(jobs.length / 2);
      const halves = [jobs.slice(0, middle), jobs.slice(middle)];
      const [one, other] = await Promise.all(
        halves.map((half) => this.#call(this.#claimOf(half), leaveAt)),
      );
      // That may be an outage, which must not be hammered.
      if (one && other) return [one, other].forEach((each) => this.#sendRound(each));
      failed = one ?? other;
    }
  }

  /** Runs a batch once, and ends every event of it, unless it failed as a whole and can be halved. */
  async #call(claim: BatchClaim, leaveAt: number): Promise<Failed | undefined> {
    const outcome = await this.#scheduler.run<Call>(
      { ...claim.jobs[0]!, batch: claim },
      this.#runner,
    );
    claim.isSealed = true;
    const jobs = claim.jobs.filter((job) => {
      job.handlerMs = outcome.handlerMs ?? job.handlerMs;
      if (!outcome.failures?.has(job)) return true;
      const error = outcome.failures.get(job);
      const mayRunAgain = outcome.kind !== "succeeded" && claim.jobs.length > 1;
      if (mayRunAgain && isEchoOfFailure(error)) return true;
      const isOwn = outcome.kind !== "spared" || hasCode(error, "PERMANENT", "RETRY_LATER");
      this.#end(job, {
        kind: hasCode(error, "CONFLICT") ? "conflict" : isOwn ? "failed" : "spared",
        error,
      });
      return false;
    });
    if (jobs.length === 0) return undefined;
    if (
      claim.jobs.length === 1 ||
      !("error" in outcome) ||
      (outcome.kind === "failed" && mayAllWait(jobs, outcome.error))
    ) {
      return void jobs.forEach((job) => this.#end(job, outcome));
    }
    const isRolledBack = outcome.kind === "rolled-back";
    const isQuick =
      outcome.kind === "failed" &&
      !outcome.loopBlocked &&
      !hasCode(outcome.error, "TIMEOUT", "RETRY_LATER");
    if (!(isRolledBack || isQuick) || this.#runtime.clock.now() > leaveAt)
      return void this.#sendRound({ jobs, outcome });
    const mayNowSucceed = jobs.length === 1 || (isRolledBack && jobs.length < claim.jobs.length);
    return mayNowSucceed ? this.#call(this.#claimOf(jobs), leaveAt) : { jobs, outcome };
  }

  #sendRound({ jobs, outcome: { kind, error } }: Failed): void {
    for (const job of jobs) {
      job.history.batchSize = Math.ceil(jobs.length / 2);
      this.#end(job, { kind: kind === "spared" ? kind : "split", error });
    }
  }

  #claimOf(jobs: Job[]): BatchClaim {
    return new BatchClaim(jobs, this.#runtime, (job, state) => this.#end(job, refusalOf(state)));
  }

  #end(job: Job, outcome: Outcome): void {
    const { handlerMs } = job;
    job.onOutcome!(handlerMs === outcome.handlerMs ? outcome : { ...outcome, handlerMs });
  }
}

/** For a message with the key of another in its batch, which has no place there. */
function outcomeOfCopy(copy: Job, original: Job, { kind }: Outcome): Outcome {
  const differs = areInConflict(copy.fingerprint, original.fingerprint);
  if (kind === "succeeded") return refusalOf(differs ? "conflict" : "done");
  if (kind === "already-done" && !differs) return refusalOf("done");
  return kind === "abandoned" ? ABANDONED : BUSY;
}

/** An event that has waited its longest would be parked, which must not happen to it in company. */
function mayAllWait(jobs: readonly Job[], error: unknown): boolean {
  if (!hasCode(error, "RETRY_LATER")) return false;
  return jobs.every(
    ({ history }) => history.deferredMs + (error as RetryLater).ms <= MAX_DEFERRED_MS,
  );
}

/** After one event's statement has failed, SQL refuses those of the others with this state. An ORM wraps it. */
function isEchoOfFailure(error: unknown, depth = 0): boolean {
  if (!(error instanceof Error) || depth > 4) return false;
  const isEcho = (error as { code?: unknown }).code === "25P02" || error.message.includes("25P02");
  return isEcho || isEchoOfFailure(error.cause, depth + 1);
}
