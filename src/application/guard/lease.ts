import { ignore, OncehopError } from "../errors.ts";
import { areInConflict } from "../events/fingerprint.ts";
import type { OutgoingMessage } from "../ports/broker.ts";
import type { Alarm, Clock } from "../ports/clock.ts";
import type { Claim, IdempotencyStore, Rollback, Ticket } from "../ports/store.ts";

/** What guarded work is given. */
export interface GuardContext<Tx = undefined> {
  /**
   * Aborts when the work should stop. Work that has read this and returns after an abort counts as
   * failed, since it may have stopped half-way.
   */
  readonly signal: AbortSignal;
  /** The claim's transaction, on a store that has them. */
  readonly tx: Tx;
}

/** An event loop that is this late was blocked, and not merely busy. */
export const BLOCKED_MS = 1000;

export type ClaimState = Claim["state"] | "conflict";

const processToken = crypto.randomUUID().replaceAll("-", "").slice(-16);
let leasesMade = 0;

export type LeaseStore<Tx = unknown> = Pick<
  IdempotencyStore<Tx>,
  "claim" | "renew" | "complete" | "release"
>;

/** What the leases of one consumer or guard have in common. */
export interface LeaseTerms<Tx = unknown> extends Pick<
  Ticket,
  "leaseMs" | "consumer" | "impatient"
> {
  readonly store: LeaseStore<Tx>;
  readonly clock: Clock;
  readonly doneTtlMs: number;
}

/** One run's hold on one event: takes it, keeps it alive, and notices when it is gone. */
export class Lease<Tx = unknown> implements Ticket, GuardContext<Tx> {
  readonly key: string;
  readonly token: string = processToken + (leasesMade++).toString(36);
  readonly leaseMs: number;
  readonly doneTtlMs: number;
  readonly consumer: Ticket["consumer"];
  readonly impatient: boolean | undefined;
  readonly fingerprint: string | undefined;
  claimedAt = 0;
  tx: Tx = undefined as Tx;
  /** Why the run was told to stop, if it was. */
  abortReason: OncehopError | undefined;
  /** Set if the lease was lost while the work ran: to an outage of the store, or otherwise. */
  loss: "outage" | "lapse" | undefined;
  /** Whether the event loop stood still for long while the lease was held. */
  wasBlocked = false;
  watcher: { onLeaseLost(): void } | undefined;

  readonly #store: LeaseStore<Tx>;
  readonly #clock: Clock;
  #controller: AbortController | undefined;
  #alarm: Alarm | undefined;
  #expiresAt = 0;
  #tickDueAt = Infinity;
  #renewing = false;
  /** Rises while renewals fail or go unanswered, and falls to 0 with an answer. */
  #storeTrouble = 0;
  #workIsOver = false;
  #released: Promise<Rollback | void> | undefined;

  constructor(terms: LeaseTerms<Tx>, key: string, fingerprint?: string) {
    this.#store = terms.store;
    this.#clock = terms.clock;
    this.key = key;
    this.leaseMs = terms.leaseMs;
    this.doneTtlMs = terms.doneTtlMs;
    this.consumer = terms.consumer;
    this.impatient = terms.impatient;
    this.fingerprint = fingerprint;
  }

  // Made on first use: most handlers never look, and whether one did decides its outcome.
  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    if (this.abortReason) this.#controller.abort(this.abortReason);
    return this.#controller.signal;
  }

  /** Whether work that returns now may be unfinished: it may have seen an abort, or lost its writes. */
  get mayHaveStoppedEarly(): boolean {
    if (this.abortReason === undefined) return false;
    return this.#controller !== undefined || this.tx !== undefined;
  }

  /** Steps 1 to 3. Once claimed, the lease renews itself until `end`. */
  async claim(): Promise<ClaimState> {
    // The store starts counting somewhere between question and answer. Assume the earliest.
    this.#expiresAt = this.#clock.now() + this.leaseMs;
    const claim = await this.#store.claim(this);
    if (claim.state !== "claimed") {
      return areInConflict(claim.fingerprint, this.fingerprint) ? "conflict" : claim.state;
    }
    this.tx = claim.tx;
    this.claimedAt = this.#clock.now();
    if (this.#needsRenewal(this.claimedAt) && !(await this.#renew())) return "busy";
    this.#tickLater(this.claimedAt);
    return "claimed";
  }

  /** Whether the run may go on. Asks the clock: a blocked event loop has rung no alarm yet. */
  check(): boolean {
    const now = this.#clock.now();
    this.wasBlocked ||= !this.#workIsOver && now - this.#tickDueAt >= BLOCKED_MS;
    if (now >= this.#expiresAt) this.#lose();
    return this.abortReason === undefined;
  }

  /** Counts as a look at the signal, since the work may catch the error and return. */
  throwIfAborted(): void {
    if (!this.check()) this.signal.throwIfAborted();
  }

  /** Asks the store now, for work that must not start on a lease that is gone. */
  async verify(): Promise<void> {
    const wasFailing = this.#storeIsDown();
    if (!(await this.#renew())) this.#lose(wasFailing);
  }

  doubt(): void {
    this.verify().catch(ignore);
  }

  /**
   * Tells the run to stop, and stops renewing. The lease stays until it lapses or the work ends.
   * A transaction goes at once: it must not commit now, and holds a connection and locks.
   */
  abort(reason: OncehopError): void {
    if (this.abortReason) return;
    this.abortReason = reason;
    this.end();
    if (this.tx !== undefined) void this.release();
    this.#controller?.abort(reason);
  }

  /** Steps 5 and 6. */
  complete(followUps?: readonly OutgoingMessage[]): Promise<"done" | Rollback> {
    return this.#store.complete(this, this.doneTtlMs, followUps);
  }

  /** Step 6. A release that fails only delays the next run until the lease lapses. */
  release(): Promise<Rollback | void> {
    this.end();
    return (this.#released ??= this.#store.release(this).catch(ignore));
  }

  /** From here on there is nothing left to abort, but renewal goes on until `end`. */
  workIsOver(): void {
    this.check();
    this.#workIsOver = true;
  }

  end(): void {
    this.#workIsOver = true;
    this.#alarm?.cancel();
  }

  #needsRenewal(now = this.#clock.now()): boolean {
    return this.#expiresAt - now <= this.leaseMs * 0.7;
  }

  #tickLater(now = this.#clock.now()): void {
    this.#tickDueAt = now + this.leaseMs / 10;
    this.#alarm = this.#clock.after(this.leaseMs / 10, () => {
      if (!this.check()) return;
      this.#tickLater();
      if (this.#renewing) this.#storeTrouble++;
      else if (this.#needsRenewal()) this.doubt();
    });
  }

  async #renew(): Promise<boolean> {
    const askedAt = this.#clock.now();
    this.#renewing = true;
    try {
      const held = await this.#store.renew(this);
      this.#storeTrouble = 0;
      if (held) this.#expiresAt = Math.max(this.#expiresAt, askedAt + this.leaseMs);
      return held;
    } catch (error) {
      this.#storeTrouble += 2;
      throw error;
    } finally {
      this.#renewing = false;
    }
  }

  /** One tick with no answer proves nothing: a blocked event loop has not read it yet. */
  #storeIsDown(): boolean {
    return this.#storeTrouble >= 2;
  }

  #lose(toOutage = this.#storeIsDown()): void {
    if (this.#workIsOver) return;
    this.loss = toOutage ? "outage" : "lapse";
    let cause = "it was not renewed in time; is the event loop blocked for longer than leaseMs?";
    if (toOutage) cause = "the store could not be reached to renew it";
    else if (this.#clock.now() < this.#expiresAt) cause = "the store no longer has it";
    this.abort(new OncehopError("LEASE_LOST", `the ${this.leaseMs} ms lease was lost: ${cause}`));
    this.watcher?.onLeaseLost();
  }
}
