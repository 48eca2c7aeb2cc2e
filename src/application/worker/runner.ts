import type { Consumer } from "../consumer/consumer.ts";
import { OncehopError } from "../errors.ts";
import { Lease } from "../guard/lease.ts";
import type { Outage } from "../outage.ts";
import { sleep } from "../ports/clock.ts";
import type { Claim } from "../ports/store.ts";
import { Roster } from "../roster.ts";
import { CrashCounts, crashedError, lonelyRuns, MAX_CRASHES } from "./crashes.ts";
import { MAX_DEFERRED_MS } from "./deferral.ts";
import type { Outcome } from "./fate.ts";
import { HandlerRun, type RunSetting } from "./handler-run.ts";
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
  readonly #setting: RunSetting;
  // The broker's prefetch is not enough: handlers outlive a lost connection.
  readonly #turns: Turns;
  readonly #running = new Roster<HandlerRun>();

  constructor(consumer: Consumer, runtime: Runtime, brokerOutage: Outage) {
    this.crashes = new CrashCounts(runtime);
    this.#consumer = consumer;
    this.#runtime = runtime;
    this.#turns = new Turns(consumer.prefetch);
    const finish = {
      store: runtime.store,
      doneTtlMs: consumer.doneTtlMs,
      outage: runtime.storeOutage,
      giveUp: () => runtime.phase === "over",
    };
    this.#setting = { consumer, runtime, finish, brokerOutage };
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
    for (const run of [...this.#running.members]) run.cutOff(reason);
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
      const run = new HandlerRun(this.#setting, job, lease);
      this.#running.add(run);
      const outcome = await run.start();
      this.#running.delete(run);
      if (suspect) await this.crashes.clear(job);
      return outcome;
    } finally {
      if (alone) lonelyRuns.give(1);
      this.#turns.give(slots);
    }
  }
}
