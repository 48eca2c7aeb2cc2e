// What the workers of one queue, and its operators, tell each other through the store.

import { ignore } from "../errors.ts";
import { keyPrefix, reservedKey } from "../guard/store-key.ts";
import { invalidOptions, MAX_TTL_MS } from "../options.ts";
import { within } from "../ports/clock.ts";
import type { FlowState } from "../ports/observer.ts";
import { updateRecord } from "../ports/records.ts";
import type { IdempotencyStore } from "../ports/store.ts";
import type { ConsumerRuntime } from "../worker/runtime.ts";

type Store = Pick<IdempotencyStore, "namespace" | "records">;

/** Until when each state lasts, in the store's time. A stored format: see docs/formats.md. */
type QueueRecord = Partial<Record<FlowState, number>>;

/** How much longer each state lasts. One that is over is left out. */
export type QueueStates = Partial<Record<FlowState, number>>;

const POLL_MS = 500;
/** How long a state of one worker's own shows in the record, unless that worker renews it. */
const SHOWS_FOR_MS = 10_000;

/** Sets how long the states that `change` gives will last, and resolves to all as they were before. */
async function changeStates(
  { records, namespace }: Store,
  queue: string,
  change: (states: QueueStates) => QueueStates,
): Promise<QueueStates> {
  if (!records) throw invalidOptions("", "this store has no records, which a pause needs");
  let before!: QueueStates;
  const key = reservedKey(keyPrefix(namespace, queue), "flow");
  await updateRecord<QueueRecord>(records, key, (record, now) => {
    before = shifted(record, -now);
    const changes = change(before);
    if (Object.keys(changes).length === 0) return undefined;
    const value = shifted(shifted({ ...before, ...changes }, 0), now);
    return { value, expiresAt: Math.max(...Object.values(value)) };
  });
  return before;
}

function shifted(times: QueueStates, byMs: number): QueueStates {
  const all = Object.entries(times).map(([state, ms]) => [state, Math.ceil(ms + byMs)] as const);
  return Object.fromEntries(all.filter(([, ms]) => ms > 0));
}

export function readStates(store: Store, queue: string): Promise<QueueStates> {
  return changeStates(store, queue, () => ({}));
}

/** Stops the queue on every worker, until `resumeQueue`. */
export function pauseQueue(store: Store, queue: string): Promise<QueueStates> {
  return changeStates(store, queue, ({ paused }) => (paused ? {} : { paused: MAX_TTL_MS }));
}

/** Ends a pause, and a wait that `RetryLater` asked of the whole queue. */
export function resumeQueue(store: Store, queue: string): Promise<QueueStates> {
  return changeStates(store, queue, () => ({ paused: 0, "retry-later": 0 }));
}

/** One worker's view of its queue's record. */
export class QueueWatch {
  isPaused = false;
  /** The record could not be read, so the queue may have been paused since. */
  isStale = false;
  /** The state that this worker shows to operators. */
  own: FlowState | undefined;
  readonly #runtime: ConsumerRuntime;
  readonly #onChange: () => void;
  #shown: FlowState | undefined;
  /** When the queue's `RetryLater` ends: as the store has it, and as this worker has yet to write. */
  #storedUntil = 0;
  #askedUntil = 0;
  #nudge = ignore;

  constructor(runtime: ConsumerRuntime, onChange: () => void) {
    this.#runtime = runtime;
    this.#onChange = onChange;
  }

  get notBefore(): number {
    return Math.max(this.#storedUntil, this.#askedUntil);
  }

  /** Stops the queue's starts for `ms`: here at once, and elsewhere at the next poll. */
  retryLater(ms: number): void {
    this.#askedUntil = Math.max(this.#askedUntil, this.#runtime.clock.now() + ms);
    this.#nudge();
    this.#onChange();
  }

  /** Resolves once the record has been read, and goes on reading it until the worker has stopped. */
  async start(signal: AbortSignal): Promise<void> {
    if (!this.#runtime.store.records) return;
    await this.#sync(signal);
    this.#poll().catch(ignore);
  }

  async #poll(): Promise<void> {
    const { clock, deadline } = this.#runtime;
    for (;;) {
      const nudged = new Promise<void>((resolve) => (this.#nudge = resolve));
      if (this.#askedUntil === 0) await within(clock, POLL_MS, nudged, ignore, deadline, "poll");
      if (deadline.aborted) return;
      await this.#sync(deadline);
    }
  }

  async #sync(signal: AbortSignal): Promise<void> {
    const { store, consumer, clock, storeWatch } = this.#runtime;
    const exchange = async (): Promise<void> => {
      const [askedUntil, own] = [this.#askedUntil, this.own];
      const states = await changeStates(store, consumer.queue, (found) => {
        const changes: QueueStates = {};
        const askedMs = askedUntil - clock.now();
        if (askedMs > (found["retry-later"] ?? 0)) changes["retry-later"] = askedMs;
        // Another worker that is still in that state shows it again at its next poll.
        if (this.#shown && this.#shown !== own) changes[this.#shown] = 0;
        if (own && (found[own] ?? 0) < SHOWS_FOR_MS / 2) changes[own] = SHOWS_FOR_MS;
        return changes;
      });
      const storedMs = states["retry-later"];
      this.#storedUntil = Math.max(storedMs ? clock.now() + storedMs : 0, askedUntil);
      if (this.#askedUntil === askedUntil) this.#askedUntil = 0;
      this.#shown = own;
      this.isPaused = states.paused !== undefined;
      this.isStale = false;
    };
    const noteFailure = (error: unknown): never => {
      this.isStale = true;
      this.#onChange();
      throw error;
    };
    await storeWatch.insist(() => exchange().catch(noteFailure), signal, Infinity);
    this.#onChange();
  }
}
