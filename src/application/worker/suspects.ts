// A crash interrupts every message that the worker held, so the broker's delivery count cannot tell
// the culprit from its neighbours. Each comes back as a suspect, and the store counts its runs that
// never ended. After one such run it runs alone, where only its own doing can raise the count.
// The count is read and raised under a lease, so that a run which is merely going on is no crash.

import { Buffer } from "node:buffer";
import { createHash } from "node:crypto";
import { keepsOrder } from "../consumer/consumer.ts";
import { describeError } from "../error-text.ts";
import { hasCode, ignore, OncehopError, PermanentError } from "../errors.ts";
import type { Lease } from "../guard/lease.ts";
import { keyPrefix, reservedKey } from "../guard/store-key.ts";
import { sleep, within } from "../ports/clock.ts";
import { ABANDONED, BUSY, type Outcome, REFUSED } from "./fate.ts";
import type { Arrival, Job, Reader } from "./read.ts";
import type { ConsumerRuntime } from "./runtime.ts";
import type { Scheduler } from "./scheduler.ts";
import type { Executor, Task } from "./task.ts";

/**
 * The first counted run may have had company, and the other three were alone. With a lower limit, a
 * worker that is killed again and again from outside gets healthy messages parked.
 */
const MAX_CRASHES = 4;
const NOTE = { crashes: "crashes", failure: "failure" };
const NOTE_TTL_MS = 7 * 86_400_000;

/** Reading is quick, so the lease of a reader that has died need not be waited for long. */
const READING_LEASE_MS = 2000;
const NOTE_PATIENCE_MS = 1000;

/** One suspect runs alone at a time in the whole process, since all its workers die together. */
const isolation = { isTaken: false, runs: 0 };
const ISOLATION_POLL_MS = 5;
/** Behind a longer run than this, other suspects are postponed and so leave their windows free. */
const ISOLATION_PATIENCE_MS = 250;

/** How long a suspect may keep the others from running alone while it waits for a limit of its own. */
const FLOW_PATIENCE_MS = 2000;

/** An attempt that failed while the event loop was blocked, which may have cost the connection. */
interface Failure {
  readonly attempt: number;
  readonly message: string;
  readonly isPermanent: boolean;
}

const MUST_RUN_ALONE: Outcome = { kind: "not-started" };

/** Reads and runs one consumer's suspects in such a way that the one which does harm is found. */
export class Suspects {
  readonly #runtime: ConsumerRuntime;
  readonly #scheduler: Scheduler;
  readonly #read: Reader;
  readonly #runner: Executor<Job>;

  constructor(runtime: ConsumerRuntime, scheduler: Scheduler, read: Reader, runner: Executor<Job>) {
    this.#runtime = runtime;
    this.#scheduler = scheduler;
    this.#read = read;
    this.#runner = runner;
  }

  /** Reading can kill the process too. Its key is not known yet, so it is counted under the body's. */
  async read(arrival: Arrival): Promise<Job | Outcome> {
    const { store, consumer } = this.#runtime;
    const { body, messageId = "" } = arrival.delivery;
    // Equal bodies with different ids would otherwise take turns on one lease.
    const hasId = Buffer.from(body.buffer, body.byteOffset, body.length).includes(messageId);
    const digest = createHash("sha256")
      .update(body)
      .update(hasId ? "" : messageId)
      .digest("base64url");
    const storeKey = reservedKey(keyPrefix(store.namespace, consumer.queue), digest);
    let reading: Promise<Job> | undefined;
    const outcome = await this.#schedule(
      { ...arrival, storeKey, leaseMs: READING_LEASE_MS },
      async (_, lease) => {
        reading = new Promise((resolve) => resolve(this.#read(arrival)));
        await reading.catch(ignore);
        await this.#forget(storeKey, NOTE.crashes);
        await lease.release();
        return { kind: "succeeded" };
      },
    );
    return reading ?? outcome;
  }

  run(job: Job): Promise<Outcome> {
    return this.#schedule(job, async ({ alone }, lease, freeSlot) => {
      const recalled = alone && (await this.#recall(job));
      if (recalled) return lease.release().then(() => recalled);
      if (alone && job.signal.aborted) {
        await this.#keepAlone(job);
        return lease.release().then(() => ABANDONED);
      }
      const outcome = await this.#runner.execute(job, lease, freeSlot);
      if (outcome === REFUSED) return outcome;
      if (outcome.loopBlocked) return alone ? { ...outcome, loopBlocked: "by-it" } : outcome;
      await this.#forget(job.storeKey, NOTE.crashes);
      return outcome;
    });
  }

  /**
   * A blocked event loop fails every run that is going on, and the broker may drop the connection, so
   * that no copy can carry the attempt. So each of those runs is alone from now on, and only one that
   * is known to have blocked spends its attempt, which the store keeps until the message is moved.
   */
  async afterBlock(job: Job, outcome: Outcome & { error?: unknown }): Promise<Outcome> {
    const { storeKey, history } = job;
    const { error, handlerMs } = outcome;
    history.suspect = true;
    await this.#keepAlone(job);
    if (outcome.loopBlocked !== "by-it") return { kind: "interrupted", error, handlerMs };
    const { message } = describeError(error);
    const isPermanent = hasCode(error, "PERMANENT");
    const failure: Failure = { attempt: history.attempt, message, isPermanent };
    await this.#note(storeKey, NOTE.failure, JSON.stringify(failure)).catch(ignore);
    return { ...outcome, onSettled: () => this.#forget(storeKey, NOTE.failure) };
  }

  /** The outcome of this very attempt, if an earlier delivery has made it already. */
  async #recall(job: Job): Promise<Outcome | undefined> {
    const { storeKey, history } = job;
    const text = await this.#look(storeKey, NOTE.failure).catch(ignore);
    const failure = text ? (JSON.parse(text) as Failure) : undefined;
    if (failure?.attempt !== history.attempt) return undefined;
    await this.#keepAlone(job);
    const error = new (failure.isPermanent ? PermanentError : Error)(failure.message);
    return { kind: "failed", error, onSettled: () => this.#forget(storeKey, NOTE.failure) };
  }

  /** Executes a task while it is counted: in company if it has no count yet, and otherwise alone. */
  async #schedule<T extends Task>(task: T, execute: Executor<Task>["execute"]): Promise<Outcome> {
    const counted: Executor<Task> = {
      execute: async (admitted, lease, freeSlot) => {
        const crashes = await this.#count(admitted, lease);
        if (typeof crashes !== "number") return lease.release().then(() => crashes);
        const outcome = await execute(admitted, lease, freeSlot);
        if (outcome === REFUSED)
          await this.#note(lease.key, NOTE.crashes, String(crashes), admitted.signal).catch(ignore);
        return outcome;
      },
    };
    const outcome = await this.#scheduler.run<Task>(task, counted);
    if (outcome !== MUST_RUN_ALONE) return outcome;

    if (!(await this.#takeIsolation(task))) return task.signal.aborted ? ABANDONED : BUSY;
    const alone = { ...task, alone: true };
    const running = this.#scheduler.run<Task>(alone, counted);
    const withdraw = (): undefined => void this.#scheduler.withdraw(alone);
    let end: Outcome | undefined;
    while (!end)
      end = await within(
        this.#runtime.clock,
        FLOW_PATIENCE_MS,
        running,
        withdraw,
        undefined,
        "flow",
      );
    isolation.isTaken = false;
    isolation.runs++;
    return end === REFUSED ? this.#schedule(task, execute) : end;
  }

  /** Raises the count and gives the one before, or says why the task must not start. */
  async #count({ alone, signal }: Task, { key }: Lease): Promise<Outcome | number> {
    try {
      const crashes = Number((await this.#look(key, NOTE.crashes, signal)) ?? 0);
      if (crashes >= MAX_CRASHES) {
        const message = `the process ended during each of its last ${crashes} runs of this message`;
        // Cleared only once it is parked, or two such messages could keep resetting each other's count.
        const onSettled = (): Promise<void> => this.#forget(key, NOTE.crashes);
        return { kind: "crashed", error: new OncehopError("CRASHED", message), onSettled };
      }
      if (crashes > 0 && !alone) return MUST_RUN_ALONE;
      await this.#note(key, NOTE.crashes, String(crashes + 1), signal);
      if (!signal.aborted) return crashes;
      await this.#note(key, NOTE.crashes, String(crashes), signal);
      return ABANDONED;
    } catch (error) {
      return signal.aborted ? ABANDONED : { kind: "interrupted", error };
    }
  }

  async #takeIsolation({ signal }: Task): Promise<boolean> {
    const { clock, consumer } = this.#runtime;
    for (
      let runs = -1, since = 0;
      isolation.isTaken;
      await sleep(clock, ISOLATION_POLL_MS, signal)
    ) {
      if (runs !== isolation.runs) [runs, since] = [isolation.runs, clock.now()];
      const isTooLong = clock.now() - since > ISOLATION_PATIENCE_MS && !keepsOrder(consumer);
      if (isTooLong || signal.aborted) return false;
    }
    return (isolation.isTaken = true);
  }

  /** For a run that ended without a crash: the least count that makes the next one a lone one too. */
  #keepAlone({ storeKey }: Job): Promise<void> {
    return this.#note(storeKey, NOTE.crashes, "1").catch(ignore);
  }

  #look(key: string, name: string, signal?: AbortSignal): Promise<string | undefined> {
    return this.#ask(() => this.#runtime.store.notes.get(key, name), signal);
  }

  #note(key: string, name: string, text: string, signal?: AbortSignal): Promise<void> {
    return this.#ask(() => this.#runtime.store.notes.set(key, name, text, NOTE_TTL_MS), signal);
  }

  /** Never rejects: a count that is left behind only makes a later run a lone one. */
  #forget(key: string, name: string): Promise<void> {
    return this.#ask(() => this.#runtime.store.notes.delete(key, [name])).catch(ignore);
  }

  #ask<T>(call: () => Promise<T>, signal = this.#runtime.deadline): Promise<T> {
    return this.#runtime.storeWatch.insist(call, signal, NOTE_PATIENCE_MS);
  }
}
