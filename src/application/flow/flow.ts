import { hasCode, ignore } from "../errors.ts";
import type { Lease } from "../guard/lease.ts";
import type { Tenure } from "../order/tenure.ts";
import { type Alarm, within } from "../ports/clock.ts";
import type { FlowState } from "../ports/observer.ts";
import { MAX_DEFERRED_MS, type RetryLater } from "../retry-later.ts";
import { ABANDONED, type Outcome, REFUSED } from "../worker/fate.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";
import type { Call, Executor, FreeSlot, Task } from "../worker/task.ts";
import { Breaker } from "./breaker.ts";
import { QueueWatch } from "./queue-record.ts";
import { RateLimit } from "./rate-limit.ts";

/**
 * What can stop a consumer's starts though it has free slots: a pause, a `RetryLater` for the whole
 * queue, the breaker and the rate limit. `room` keeps the scheduler from claiming in vain, and `gate`
 * has the last word, just before the handler.
 */
export class Flow {
  state: FlowState = "flowing";
  readonly queue: QueueWatch;
  readonly #runtime: ConsumerRuntime;
  readonly #onChange: () => void;
  readonly #breaker: Breaker | undefined;
  readonly #limit: RateLimit | undefined;
  /** With `orderBy`, on the active worker. */
  #tenure: Tenure | undefined;
  #isShut = false;
  #alarm: Alarm | undefined;

  /** `onChange` is called whenever `room` or `state` may have changed. */
  constructor(runtime: ConsumerRuntime, claimedAhead: () => number, onChange: () => void) {
    const { breaker, rateLimit } = runtime.consumer;
    this.#runtime = runtime;
    this.#onChange = onChange;
    this.queue = new QueueWatch(runtime, this.#refresh);
    this.#breaker = breaker && new Breaker(breaker, runtime);
    this.#limit = rateLimit && new RateLimit(rateLimit, runtime, claimedAhead, this.#refresh);
    runtime.deadline.addEventListener("abort", () => this.#alarm?.cancel());
  }

  /** How many events could start now, as far as this worker knows. */
  get room(): number {
    if (this.#isShut) return 0;
    return Math.min(this.#breaker?.room ?? Infinity, this.#limit?.room ?? Infinity);
  }

  /** Whether more messages in hand would only wait. */
  get isThrottled(): boolean {
    return this.#limit?.isFull || (this.state !== "flowing" && this.state !== "rate-limited");
  }

  /** An executor that refuses what may not start now, and learns from what `runner` runs. */
  gate(runner: Executor<Call>): Executor<Call> {
    const refuse = (lease: Lease, freeSlot: FreeSlot, outcome = REFUSED): Promise<Outcome> => {
      const releasing = lease.release();
      freeSlot();
      return releasing.then(() => outcome);
    };
    const execute: Executor<Call>["execute"] = (job, lease, freeSlot) => {
      const isOpen = !this.#isShut && this.#breaker?.room !== 0 && (this.#tenure?.check() ?? true);
      const mayStart = isOpen && (this.#limit?.take(job) ?? true);
      if (mayStart === false) return refuse(lease, freeSlot);
      if (mayStart === true) {
        this.#breaker?.onStart(job);
        return runner.execute(job, lease, freeSlot).then((outcome) => this.#learn(job, outcome));
      }
      return mayStart.then(
        (wasAnswered) => {
          if (!wasAnswered || job.signal.aborted) return refuse(lease, freeSlot);
          const executing = execute(job, lease, freeSlot);
          // It no longer waits for a grant, which leaves room to claim the next.
          this.#onChange();
          return executing;
        },
        (error: unknown) => refuse(lease, freeSlot, { kind: "interrupted", error }),
      );
    };
    return { execute };
  }

  /** For an event that was refused. Gives undefined once it should be claimed again. */
  async wait(task: Task): Promise<Outcome | undefined> {
    if (this.#tenure?.check() === false) {
      const renewing = this.#tenure.write();
      if (!(await within(this.#runtime.clock, Infinity, renewing, ignore, task.signal)))
        return ABANDONED;
    }
    return this.#limit?.wait(task).catch((error: unknown) => ({ kind: "interrupted", error }));
  }

  /** From now on no handler starts unless the tenure is valid, and the breaker is the queue's. */
  follow(tenure: Tenure): void {
    this.#tenure = tenure;
    this.#breaker?.reset(tenure.isBreakerOpen);
    this.#refresh();
  }

  unfollow(tenure: Tenure): void {
    if (tenure !== this.#tenure) return;
    this.#tenure = undefined;
    this.#breaker?.reset(false);
    this.#refresh();
  }

  /** Stops the whole queue if the error asks for that. */
  heed(error: unknown): void {
    if (!hasCode(error, "RETRY_LATER")) return;
    const { scope, ms } = error as RetryLater;
    if (scope === "queue") this.queue.retryLater(Math.min(ms, MAX_DEFERRED_MS));
  }

  #learn(job: Call, outcome: Outcome): Outcome {
    if (outcome.kind === "failed") this.heed(outcome.error);
    if (outcome.failures) for (const error of outcome.failures.values()) this.heed(error);
    if (!this.#breaker) return outcome;
    const judged = this.#breaker.judge(job, outcome);
    if (this.#breaker.open || this.queue.own === "breaker-open") this.#refresh();
    return judged;
  }

  /** Everything that changes the state ends by calling this, and so does the alarm that it sets. */
  readonly #refresh = (): void => {
    const { clock, consumer, deadline, report } = this.#runtime;
    if (deadline.aborted) return;
    const now = clock.now();
    const { isPaused, isStale, notBefore } = this.queue;
    const open = this.#breaker?.open;
    const { reachedUntil = 0, freesAt = Infinity } = this.#limit ?? {};
    if (this.#tenure) this.#tenure.isBreakerOpen = open !== undefined;
    this.#isShut = isPaused || isStale || now < notBefore;
    this.queue.own = open ? "breaker-open" : now < reachedUntil ? "rate-limited" : undefined;
    const shared = isPaused ? "paused" : now < notBefore ? "retry-later" : undefined;
    const state = shared ?? this.queue.own ?? "flowing";
    if (state !== this.state) {
      this.state = state;
      const forMs = state === "retry-later" ? Math.ceil(notBefore - now) : undefined;
      const error = state === "breaker-open" ? open!.error : undefined;
      report({ type: "flow", queue: consumer.queue, state, forMs, error });
    }

    const times = [notBefore, open?.probeAt ?? 0, reachedUntil, freesAt];
    const next = Math.min(...times.filter((time) => time > now));
    this.#alarm?.cancel();
    if (next < Infinity) this.#alarm = clock.after(next - now, this.#refresh, "flow");
    this.#onChange();
  };
}
