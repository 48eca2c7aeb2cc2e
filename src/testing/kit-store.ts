import { ignore } from "../application/errors.ts";
import type { Sink } from "../application/ports/broker.ts";
import type { IdempotencyStore } from "../application/ports/store.ts";
import { memoryStore } from "../infrastructure/memory/memory-store.ts";
import type { Pace } from "./pace.ts";

type Store = IdempotencyStore<unknown>;

/** The store of a test worker: the user's or one in memory, fitted to virtual time. */
export class KitStore {
  readonly #pace: Pace;
  readonly #store: Store;
  readonly #memory: Store;
  /** The store's records, kept in memory, where their time is virtual. */
  readonly shared: Pick<Store, "namespace" | "records">;

  constructor(pace: Pace, store: Store | undefined) {
    this.#pace = pace;
    this.#memory = memoryStore({ clock: pace });
    this.#store = store ?? this.#memory;
    const records = this.#memory.records!;
    const swap: typeof records.swap = (...args) => (pace.noteChange(), records.swap(...args));
    this.shared = { namespace: store?.namespace, records: { ...records, swap } };
  }

  /** Rejects if the store does not work, which the worker would wait out on time that never passes. */
  async forWorker(): Promise<Store> {
    const [store, pace] = [this.#store, this.#pace];
    const trial = { key: crypto.randomUUID(), token: crypto.randomUUID(), leaseMs: 1000 };
    await store.claim(trial);
    await store.release(trial);
    let checks = 0;
    return {
      ...this.shared,
      keepsFingerprints: store.keepsFingerprints,
      claim: (ticket) => pace.track("claim", store.claim(ticket)),
      claimAll: store.claimAll && ((...args) => pace.track("claim", store.claimAll!(...args))),
      renew: (ticket) => pace.track("other", store.renew(ticket)),
      complete: (...args) => pace.track("other", store.complete(...args)),
      release: (ticket) => pace.track("other", store.release(ticket)),
      // They would need a second connection, which PGlite does not have.
      notes: this.#memory.notes,
      sets: this.#memory.sets,
      // A running relay polls in real time. `relayTo` takes its place.
      startRelay: store.startRelay && (() => ({ stop: () => Promise.resolve() })),
      // Leaving the second check unanswered ends the checks, which would otherwise make a virtual
      // day take thousands of turns of the event loop.
      check: () => new Promise((answer) => checks++ === 0 && answer([])),
      close: () => Promise.resolve(),
    };
  }

  /** Publishes what is in the outbox, if there is one, and says whether there was anything. */
  async relayTo(broker: Sink): Promise<boolean> {
    let wasAny = false;
    const publish: Sink["publish"] = (message) => ((wasAny = true), broker.publish(message));
    await this.#store.startRelay?.({ publish }, ignore).stop();
    return wasAny;
  }
}
