import { quote } from "../error-text.ts";
import { ignore, type OncehopError, PermanentError } from "../errors.ts";
import { areInConflict, conflictError } from "../events/fingerprint.ts";
import { idFault } from "../events/id.ts";
import type { Guarded } from "../guard/guard.ts";
import type { Lease } from "../guard/lease.ts";
import { MAX_NAME_BYTES } from "../options.ts";
import type { Notes } from "../ports/store.ts";
import { refuseInsideStep, runInsideStep } from "./inside-step.ts";
import { stableId } from "./stable-id.ts";
import { decodeResult, encodeResult, type Stored } from "./step-result.ts";
import { Unawaited } from "./unawaited.ts";

interface Identity {
  readonly storeKey: string;
  readonly fingerprint: string | undefined;
}

/** The steps of one event in one run. Each is recorded in the store, so that a later run skips it. */
export class Steps {
  /** Set once a record turns out to be another event's. It decides the run, even if it is caught. */
  conflict: OncehopError | undefined;
  readonly #lease: Lease;
  readonly #event: Identity;
  readonly #notes: Notes;
  readonly #run: Pick<Guarded<void>, "insist">;
  readonly #ttlMs: number;
  /** The names of the steps' notes. */
  readonly #started = new Set<string>();
  readonly #running = new Set<Promise<unknown>>();
  readonly #unawaited = new Unawaited();

  constructor(
    lease: Lease,
    event: Identity,
    notes: Notes,
    run: Pick<Guarded<void>, "insist">,
    ttlMs: number,
  ) {
    this.#lease = lease;
    this.#event = event;
    this.#notes = notes;
    this.#run = run;
    this.#ttlMs = ttlMs;
  }

  run<T>(name: string, work: (key: string) => T | Promise<T>): Promise<Stored<T>> {
    const result = this.#recallOrRun<T>(name, work);
    this.#running.add(result);
    return this.#unawaited.watch(result.finally(() => this.#running.delete(result)));
  }

  /** For a handler that has returned: a step whose end it did not see must have succeeded too. */
  async finished(): Promise<void> {
    do {
      // A set's iterator also visits what is added meanwhile.
      for (const step of this.#running) await step;
      for (const promise of this.#unawaited.promises) await promise;
    } while (this.#running.size > 0);
  }

  /** Waits for steps that the handler left running, or the retry would run beside them. */
  async settled(): Promise<void> {
    await Promise.allSettled(this.#running);
  }

  /** For when the event is done. Records that this misses expire by themselves. */
  forget(): Promise<void> {
    return this.#notes.delete(this.#event.storeKey, [...this.#started]).catch(ignore);
  }

  /** Gives the name of the step's note. */
  #begin(name: string): string {
    refuseInsideStep(this.#lease, "context.step");
    const note = `step:${name}`;
    const fault = idFault(name, MAX_NAME_BYTES);
    if (fault) throw new PermanentError(`a step's name ${fault}`);
    if (this.#started.has(note)) {
      throw new PermanentError(
        `the step ${quote(name)} is used twice in one run; in a loop, put the item's id in the name`,
      );
    }
    this.#started.add(note);
    return note;
  }

  async #recallOrRun<T>(name: string, work: (key: string) => unknown): Promise<Stored<T>> {
    const note = this.#begin(name);
    const lease = this.#lease;
    const { storeKey, fingerprint } = this.#event;
    const look = async (): Promise<[string?, void?]> =>
      lease.check() ? Promise.all([this.#notes.get(storeKey, note), lease.verify()]) : [];

    lease.throwIfAborted();
    const [recorded] = await this.#run.insist(look);
    lease.throwIfAborted();
    const record = recorded === undefined ? undefined : decodeResult<T>(recorded);
    if (areInConflict(record?.fingerprint, fingerprint)) {
      this.conflict ??= conflictError(`has recorded the step ${quote(name)}`);
    }
    if (this.conflict) throw this.conflict;
    if (record) return record.value;

    const value = await runInsideStep(lease, name, () => work(stableId("step", storeKey, name)));
    const text = encodeResult(name, value, fingerprint);
    // Recorded even if the lease is gone by now: the effect has happened.
    await this.#run.insist(() => this.#notes.set(storeKey, note, text, this.#ttlMs));
    return decodeResult<T>(text).value;
  }
}
