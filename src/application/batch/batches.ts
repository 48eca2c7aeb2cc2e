// A batch is one task to the scheduler: one slot, one lease, one start against a rate limit. This file
// gathers it before that, and afterwards gives each of its events an outcome of its own.
//
// A batch that fails as a whole is halved until the culprit is alone. Where that cannot be done on the
// spot, its events go through a delay queue, and carry the size of the largest batch that they may join.

import { patienceOf } from "../consumer/consumer.ts";
import type { Handler } from "../consumer/handler.ts";
import { WAIT_MS } from "../consumer/topology.ts";
import { hasCode } from "../errors.ts";
import { sleep } from "../ports/clock.ts";
import { type Outcome, refusalOf } from "../worker/fate.ts";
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
  readonly byKey: Map<string, Promise<Outcome>>;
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
    if (original) return original.then(() => this.run(job));

    const outcome = new Promise<Outcome>((resolve) => (job.onOutcome = resolve));
    byKey.set(storeKey, outcome);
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
      if (clock.now() > leaveAt) return this.#sendRound(failed);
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
      const isOwn = outcome.kind !== "spared" || hasCode(error, "PERMANENT", "RETRY_LATER");
      this.#end(job, {
        kind: hasCode(error, "CONFLICT") ? "conflict" : isOwn ? "failed" : "spared",
        error,
      });
      return false;
    });
    if (jobs.length === 0) return undefined;
    if (outcome.kind === "rolled-back" && this.#runtime.clock.now() <= leaveAt)
      return this.#call(this.#claimOf(jobs), leaveAt);

    const isShared =
      claim.jobs.length > 1 && "error" in outcome && !hasCode(outcome.error, "RETRY_LATER");
    if (!isShared) jobs.forEach((job) => this.#end(job, outcome));
    else if (outcome.kind !== "failed" || outcome.loopBlocked || hasCode(outcome.error, "TIMEOUT"))
      this.#sendRound({ jobs, outcome });
    else if (jobs.length > 1) return { jobs, outcome };
    else return this.#call(this.#claimOf(jobs), leaveAt);
    return undefined;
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
