import { OncehopError } from "../errors.ts";
import type { Alarm, Clock } from "../ports/clock.ts";
import type { Claim, IdempotencyStore, Ticket } from "../ports/store.ts";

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

const processToken = crypto.randomUUID().replaceAll("-", "").slice(-16);
let leasesMade = 0;

/** One run's hold on one event: takes it, keeps it alive, and notices when it is gone. */
export class Lease<Tx = unknown> implements Ticket, GuardContext<Tx> {
  readonly key: string;
  readonly token: string = processToken + (leasesMade++).toString(36);
  readonly leaseMs: number;
  tx: Tx = undefined as Tx;
  /** Why the run was told to stop, if it was. */
  abortReason: OncehopError | undefined;
  /** Whether the store was at fault for the loss, which is then no fault of the event's. */
  lostToOutage = false;
  onLost: (() => void) | undefined;

  readonly #store: IdempotencyStore<Tx>;
  readonly #clock: Clock;
  #controller: AbortController | undefined;
  #alarm: Alarm | undefined;
  #expiresAt = 0;
  #renewal: "idle" | "pending" | "failed" = "idle";
  #workIsOver = false;

  constructor(store: IdempotencyStore<Tx>, clock: Clock, key: string, leaseMs: number) {
    this.#store = store;
    this.#clock = clock;
    this.key = key;
    this.leaseMs = leaseMs;
  }

  // Made on first use: most handlers never look, and whether one did decides its outcome.
  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    if (this.abortReason) this.#controller.abort(this.abortReason);
    return this.#controller.signal;
  }

  /** Whether work that returns now may have seen an abort, and so may be unfinished. */
  get mayHaveStoppedEarly(): boolean {
    return this.abortReason !== undefined && this.#controller !== undefined;
  }

  /** Steps 1 to 3. Once claimed, the lease renews itself until `end`. */
  async claim(): Promise<Claim["state"]> {
    // The store starts counting somewhere between question and answer. Assume the earliest.
    this.#expiresAt = this.#clock.now() + this.leaseMs;
    const claim = await this.#store.claim(this);
    if (claim.state !== "claimed") return claim.state;
    this.tx = claim.tx;
    if (this.#needsRenewal() && !(await this.#renew())) return "busy";
    this.#tickLater();
    return "claimed";
  }

  /** Whether the run may go on. Asks the clock: a blocked event loop has rung no alarm yet. */
  check(): boolean {
    if (this.#clock.now() >= this.#expiresAt) this.#lose();
    return this.abortReason === undefined;
  }

  /** Tells the run to stop, and stops renewing. The lease stays until it lapses or is released. */
  abort(reason: OncehopError): void {
    if (this.abortReason) return;
    this.abortReason = reason;
    this.end();
    this.#controller?.abort(reason);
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

  #needsRenewal(): boolean {
    return this.#expiresAt - this.#clock.now() <= this.leaseMs * 0.7;
  }

  #tickLater(): void {
    this.#alarm = this.#clock.after(this.leaseMs / 10, () => {
      if (!this.check()) return;
      this.#tickLater();
      if (this.#renewal === "pending" || !this.#needsRenewal()) return;
      const wasFailing = this.#renewal === "failed";
      this.#renew().then(
        (held) => held || this.#lose(wasFailing),
        () => (this.#renewal = "failed"),
      );
    });
  }

  async #renew(): Promise<boolean> {
    const askedAt = this.#clock.now();
    this.#renewal = "pending";
    const held = await this.#store.renew(this);
    this.#renewal = "idle";
    if (held) this.#expiresAt = askedAt + this.leaseMs;
    return held;
  }

  #lose(toOutage = this.#renewal !== "idle"): void {
    if (this.#workIsOver) return;
    this.lostToOutage = toOutage;
    const cause = toOutage
      ? "the store could not be reached to renew it"
      : "it was not renewed in time; is the event loop blocked for longer than leaseMs?";
    this.abort(new OncehopError("LEASE_LOST", `the ${this.leaseMs} ms lease was lost: ${cause}`));
    this.onLost?.();
  }
}
