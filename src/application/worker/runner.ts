import type { Consumer } from "../consumer/consumer.ts";
import { sendFollowUps } from "../effects/follow-ups.ts";
import { OncehopError } from "../errors.ts";
import { type Finish, runClaimed } from "../guard/guard.ts";
import { Lease } from "../guard/lease.ts";
import type { Outage } from "../outage.ts";
import type { OutgoingMessage } from "../ports/broker.ts";
import { sleep } from "../ports/clock.ts";
import type { Claim } from "../ports/store.ts";
import { Effects, RunContext } from "./context.ts";
import { CrashCounts, crashedError, lonelyRuns, MAX_CRASHES } from "./crashes.ts";
import { MAX_DEFERRED_MS } from "./deferral.ts";
import type { Outcome } from "./fate.ts";
import type { Job } from "./job.ts";
import { isStopping, type Runtime } from "./runtime.ts";
import { Turns } from "./turns.ts";

/** A duplicate often arrives while the original is running, and that is usually soon over. */
const LOOK_AGAIN_MS = [5, 20, 75, 200, 300, 400];

/** Takes one consumer's jobs through the guard: claim, wait for a turn, run the handler. */
export class Runner {
  readonly crashes: CrashCounts;
  readonly #consumer: Consumer;
  readonly #runtime: Runtime;
  readonly #brokerOutage: Outage;
  readonly #finish: Finish<unknown>;
  // The broker's prefetch is not enough: handlers outlive a lost connection.
  readonly #turns: Turns;
  readonly #running = new Set<(reason: OncehopError) => void>();

  constructor(consumer: Consumer, runtime: Runtime, brokerOutage: Outage) {
    this.crashes = new CrashCounts(runtime);
    this.#consumer = consumer;
    this.#runtime = runtime;
    this.#brokerOutage = brokerOutage;
    this.#turns = new Turns(consumer.prefetch);
    this.#finish = {
      store: runtime.store,
      doneTtlMs: consumer.doneTtlMs,
      outage: runtime.storeOutage,
      giveUp: () => runtime.phase === "over",
    };
  }

  /** Never rejects. */
  async run(job: Job): Promise<Outcome> {
    const { store, clock } = this.#runtime;
    const waitMs = job.history.notBefore && job.history.notBefore - clock.epochMs();
    if (waitMs > 0 && waitMs <= MAX_DEFERRED_MS) return { kind: "early", waitMs };

    const lease = new Lease(store, clock, job.storeKey, this.#consumer.leaseMs);
    try {
      let state = await this.#claim(job, lease);
      for (let look = 0; state === "busy" && look < LOOK_AGAIN_MS.length; look++) {
        if (!job.delivery.live || isStopping(this.#runtime)) return { kind: "abandoned" };
        await sleep(clock, LOOK_AGAIN_MS[look]!);
        state = await this.#claim(job, lease);
      }
      if (state !== "claimed") return { kind: state === "done" ? "already-done" : "busy" };

      const crashes = job.history.suspect ? await this.crashes.read(job) : 0;
      if (crashes < MAX_CRASHES) return await this.#runInTurn(job, lease, crashes);
      await lease.release();
      return { kind: "crashed", error: crashedError(job) };
    } catch {
      // Only giving up on the store ends up here.
      lease.end();
      return { kind: "abandoned" };
    }
  }

  /** Aborts every running handler, and stops waiting for them. */
  abandonAll(): void {
    const reason = new OncehopError("SHUTDOWN", "the worker's shutdown deadline has passed");
    for (const cutOff of this.#running) cutOff(reason);
  }

  #claim({ delivery }: Job, lease: Lease): Promise<Claim["state"]> {
    return this.#runtime.storeOutage.retry(
      () => lease.claim(),
      () => !delivery.live || isStopping(this.#runtime),
    );
  }

  async #runInTurn(job: Job, lease: Lease, crashes: number): Promise<Outcome> {
    const { suspect } = job.history;
    const alone = crashes > 0;
    const slots = alone ? this.#consumer.prefetch : 1;
    const turn = this.#turns.take(slots);
    if (turn) await turn;
    if (alone) await lonelyRuns.take(1);
    try {
      const wanted = job.delivery.live && this.#runtime.phase !== "over";
      if (!wanted || !lease.check()) {
        await lease.release();
        return { kind: wanted ? "interrupted" : "abandoned" };
      }
      if (suspect) await this.crashes.write(job, crashes + 1);
      const outcome = await this.#runHandler(job, lease);
      if (suspect) await this.crashes.clear(job);
      return outcome;
    } finally {
      if (alone) lonelyRuns.give(1);
      this.#turns.give(slots);
    }
  }

  /** Resolves at the timeout too. The handler goes on, and may yet mark its event done. */
  #runHandler(job: Job, lease: Lease): Promise<Outcome> {
    const { queue, timeoutMs } = this.#consumer;
    const { clock, report } = this.#runtime;
    lease.onLost = () => report({ type: "lease-lost", queue, eventId: job.event.id });

    return new Promise((resolve) => {
      const startedAt = clock.now();
      let started = false;
      const stopTiming = (): void => {
        timeout.cancel();
        this.#running.delete(cutOff);
        if (started) job.handlerMs ??= clock.now() - startedAt;
      };
      const fail = (error: unknown): void => {
        stopTiming();
        if (this.#runtime.phase === "over") resolve({ kind: "abandoned" });
        else if (!started || lease.lostToOutage) resolve({ kind: "interrupted" });
        else resolve({ kind: "failed", error });
      };
      const cutOff = (reason: OncehopError): void => {
        lease.abort(reason);
        effects.onCutOff?.(reason);
        fail(reason);
      };
      const timeout = clock.after(timeoutMs, () => {
        cutOff(new OncehopError("TIMEOUT", `the handler ran past timeoutMs (${timeoutMs})`));
      });
      this.#running.add(cutOff);

      const effects = new Effects();
      const work = async (): Promise<void> => {
        started = true;
        report({ type: "started", queue, eventId: job.event.id });
        try {
          await this.#invoke(
            job,
            new RunContext(this.#consumer, job, lease, this.#finish, effects),
            0,
          );
        } finally {
          effects.handlerHasEnded = true;
          if (effects.steps) await effects.steps.settled();
          stopTiming();
        }
      };
      const succeed = async (): Promise<void> => {
        if (effects.steps) await effects.steps.forget();
        resolve({ kind: "succeeded" });
      };
      const beforeDone = (): Promise<OutgoingMessage[]> | undefined =>
        effects.followUps?.messages(effects.carried).then((messages) => this.#dispatch(messages));
      runClaimed(lease, work, this.#finish, beforeDone).then(succeed, fail);
    });
  }

  /** Sends follow-ups, unless the store has an outbox. Gives those that are left for it to commit. */
  async #dispatch(messages: OutgoingMessage[]): Promise<OutgoingMessage[]> {
    if (this.#runtime.store.startRelay) return messages;
    await sendFollowUps(messages, this.#runtime, this.#brokerOutage, this.#finish.giveUp);
    return [];
  }

  /** Calls the middleware from `depth` inward, and then the handler. */
  #invoke(job: Job, context: RunContext, depth: number): unknown {
    const middleware = this.#runtime.middleware[depth];
    if (!middleware) return job.handler.handle(job.event, context);
    return middleware(job.event, context, async () => {
      await this.#invoke(job, context, depth + 1);
    });
  }
}
