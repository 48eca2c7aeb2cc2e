import { ignore, PermanentError } from "../errors.ts";
import { areInConflict } from "../events/fingerprint.ts";
import type { ClaimState, LeaseStore } from "../guard/lease.ts";
import type { OutgoingMessage } from "../ports/broker.ts";
import type { Clock } from "../ports/clock.ts";
import type { Claim, IdempotencyStore, Rollback, Ticket } from "../ports/store.ts";
import type { Job } from "../worker/read.ts";

/** Each step asks for a renewal, so one serves all that follow it this closely. */
export const RENEWAL_SERVES_MS = 50;

/**
 * Makes the events of a batch look like one to a lease. A store with `claimAll` holds them under one
 * ticket. Any other gets a ticket for each.
 */
export class BatchClaim implements LeaseStore {
  /** More can be added until the first claim. Each claim leaves only those that it got. */
  jobs: Job[];
  isSealed = false;
  /** Those that the handler has failed, which get no marker. */
  failures: ReadonlyMap<Job, unknown> | undefined;
  /** Those whose markers the store refused at the last try. */
  unmarked: Map<Job, unknown> | undefined;
  readonly #store: IdempotencyStore<unknown>;
  readonly #clock: Clock;
  readonly #onRefused: (job: Job, state: Exclude<ClaimState, "claimed">) => void;
  #renewal:
    { readonly token: string; readonly at: number; readonly answer: Promise<boolean> } | undefined;

  constructor(
    jobs: Job[],
    { store, clock }: { store: IdempotencyStore<unknown>; clock: Clock },
    onRefused: (job: Job, state: Exclude<ClaimState, "claimed">) => void,
  ) {
    this.jobs = jobs;
    this.#store = store;
    this.#clock = clock;
    this.#onRefused = onRefused;
  }

  async claim(ticket: Ticket): Promise<Claim<unknown>> {
    this.isSealed = true;
    const store = this.#store;
    const events = this.jobs.map(({ storeKey: key, fingerprint }) => ({ key, fingerprint }));
    const claims = await (store.claimAll?.(ticket, events) ??
      this.#forEach(ticket, (each) => store.claim(each)));
    this.jobs = this.jobs.filter((job, index) => {
      const claim = claims[index]!;
      if (claim.state === "claimed") return true;
      this.#onRefused(
        job,
        areInConflict(claim.fingerprint, job.fingerprint) ? "conflict" : claim.state,
      );
      return false;
    });
    const claim = claims.find(({ state }) => state === "claimed") ?? { state: "done" };
    if (store.claimAll || claim.state !== "claimed" || claim.tx === undefined) return claim;
    await this.release(ticket);
    throw new PermanentError(
      "a store whose claims are transactions needs claimAll for handleBatch",
    );
  }

  renew(ticket: Ticket): Promise<boolean> {
    if (this.#store.claimAll) return this.#store.renew(ticket);
    const [{ token }, at] = [ticket, this.#clock.now()];
    if (this.#renewal?.token !== token || at > this.#renewal.at + RENEWAL_SERVES_MS) {
      const answers = this.#forEach(ticket, (each) => this.#store.renew(each));
      this.#renewal = { token, at, answer: answers.then((all) => all.every(Boolean)) };
    }
    return this.#renewal.answer;
  }

  async complete(
    ticket: Ticket,
    doneTtlMs: number,
    followUps?: readonly OutgoingMessage[],
  ): Promise<"done" | Rollback> {
    const store = this.#store;
    if (store.claimAll) return store.complete(ticket, doneTtlMs, followUps);
    const refused = new Map<Job, unknown>();
    await this.#forEach<unknown>(ticket, (each, job) =>
      this.failures?.has(job)
        ? store.release(each).catch(ignore)
        : store.complete(each, doneTtlMs).catch((error: unknown) => refused.set(job, error)),
    );
    this.unmarked = refused;
    if (refused.size > 0) throw refused.values().next().value;
    return "done";
  }

  async release(ticket: Ticket): Promise<Rollback | void> {
    if (this.#store.claimAll) return this.#store.release(ticket);
    await this.#forEach(ticket, (each) => this.#store.release(each));
  }

  #forEach<T>(ticket: Ticket, call: (each: Ticket, job: Job) => Promise<T>): Promise<T[]> {
    const { token, doneTtlMs, consumer } = ticket;
    const leaseMs = ticket.leaseMs + RENEWAL_SERVES_MS;
    return Promise.all(
      this.jobs.map((job) => {
        const { storeKey: key, fingerprint } = job;
        return call({ key, token, leaseMs, doneTtlMs, consumer, fingerprint }, job);
      }),
    );
  }
}
