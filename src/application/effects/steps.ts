import { quote } from "../error-text.ts";
import { ignore, PermanentError } from "../errors.ts";
import { idFault } from "../events/id.ts";
import type { Finish } from "../guard/guard.ts";
import type { Lease } from "../guard/lease.ts";
import { MAX_NAME_BYTES } from "../options.ts";
import { refuseInsideStep, runInsideStep } from "./inside-step.ts";
import { stableId } from "./stable-id.ts";
import { decodeResult, encodeResult, type Stored } from "./step-result.ts";

/** The steps of one run. Each is recorded in the store, so that a later run skips it. */
export class Steps {
  readonly #lease: Lease;
  readonly #finish: Finish<unknown>;
  readonly #ttlMs: number;
  /** The names of the steps' notes. */
  readonly #started = new Set<string>();
  readonly #running = new Set<Promise<unknown>>();

  constructor(lease: Lease, finish: Finish<unknown>, ttlMs: number) {
    this.#lease = lease;
    this.#finish = finish;
    this.#ttlMs = ttlMs;
  }

  run<T>(name: string, work: (key: string) => T | Promise<T>): Promise<Stored<T>> {
    refuseInsideStep(this.#lease, "context.step");
    const note = `step:${name}`;
    const fault = idFault(name, MAX_NAME_BYTES);
    if (fault) throw new PermanentError(`a step's name ${fault}`);
    if (this.#started.has(note)) {
      throw new PermanentError(
        `the step ${quote(name)} is used twice in one run; in a loop, put the item's id in the name`,
      );
    }
    const result = this.#recallOrRun(name, note, work);
    this.#started.add(note);
    this.#running.add(result);
    return result.finally(() => this.#running.delete(result)).then(decodeResult<T>);
  }

  /** For a handler that has returned: a step that it did not wait for must succeed too. */
  async finished(): Promise<void> {
    // A set's iterator also visits what is added meanwhile.
    for (const step of this.#running) await step;
  }

  /** Waits for steps that the handler left running, or the retry would run beside them. */
  async settled(): Promise<void> {
    await Promise.allSettled(this.#running);
  }

  /** For when the event is done. Records that this misses expire by themselves. */
  forget(): Promise<void> {
    const { notes } = this.#finish.store;
    return notes.delete(this.#lease.key, [...this.#started]).catch(ignore);
  }

  async #recallOrRun(name: string, note: string, work: (key: string) => unknown): Promise<string> {
    const { store, outage, giveUp } = this.#finish;
    const lease = this.#lease;
    const look = (): Promise<[string | undefined, void]> =>
      Promise.all([store.notes.get(lease.key, note), lease.verify()]);

    lease.throwIfAborted();
    const [recorded] = await outage
      .retry(look, (error) => giveUp(error) || !lease.check())
      .finally(() => lease.throwIfAborted());
    if (recorded !== undefined) return recorded;

    const value = await runInsideStep(lease, name, () => work(stableId("step", lease.key, name)));
    const text = encodeResult(name, value);
    // Recorded even if the lease is gone by now: the effect has happened.
    await outage.retry(() => store.notes.set(lease.key, note, text, this.#ttlMs), giveUp);
    return text;
  }
}
