import type { Sink, OutgoingMessage } from "./broker.ts";
import type { Observer } from "./observer.ts";
import type { Records } from "./records.ts";
import type { SortedSets } from "./sorted-sets.ts";

/** One run's request for, and then hold on, one event. */
export interface Ticket {
  /** Names the event within its scope. Opaque to the store. */
  readonly key: string;
  /** Names this run. No two runs share one. */
  readonly token: string;
  /** How long the lease lives after a claim or a renewal. */
  readonly leaseMs: number;
  /** What `complete` will be given, for a store that writes the marker with the claim. */
  readonly doneTtlMs?: number;
  /** Whose it is, and how many consumers its worker has, for a store that shares out connections. */
  readonly consumer?: { readonly queue: string; readonly among: number } | undefined;
  /** Digits that tell this event from another with its key. They go into the done marker. */
  readonly fingerprint?: string | undefined;
  /** For a store that learns by itself that the lease may be gone. The caller then asks `renew`. */
  doubt?(): void;
  /** The caller may hold another claim, so a store with few connections must not wait for ever. */
  readonly impatient?: boolean | undefined;
}

export type EventKey = Pick<Ticket, "key" | "fingerprint">;

/** The answer to a claim. `tx` is the transaction that the handler is given, if there is one. */
export type Claim<Tx = undefined> =
  | { readonly state: "claimed"; readonly tx: Tx }
  /** With "done", `fingerprint` is that of the ticket which completed the event, if it had one. */
  | { readonly state: "done" | "busy"; readonly fingerprint?: string | undefined };

/** What every store takes. */
export interface StoreOptions {
  /**
   * Keeps apart deployments that share a server. `""` shares the keys of those that have none, on
   * purpose. Default: none, and then only one virtual host may use a queue's keys.
   */
  namespace?: string;
}

/**
 * Remembers which events are running and which are done.
 *
 * A call rejects when the store cannot be reached or written, and is then made again. It may have
 * taken effect all the same, so every call must be safe to repeat with the same ticket. A call to a
 * server that has gone silent must reject too, after a deadline.
 */
export interface IdempotencyStore<Tx = undefined> {
  /** See {@link StoreOptions}. The keys that the store is given hold it already. */
  readonly namespace?: string | undefined;
  /** Says that a done marker keeps its ticket's fingerprint. Without this the worker warns. */
  readonly keepsFingerprints?: boolean;
  /** Takes the lease, unless the event is done or another token holds it. */
  claim(ticket: Ticket): Promise<Claim<Tx>>;
  /**
   * Claims a batch in one transaction, and answers for each event. The ticket then stands for all that
   * were claimed. Only a store whose claims are transactions needs it, for `handleBatch`.
   */
  claimAll?(ticket: Ticket, events: readonly EventKey[]): Promise<Claim<Tx>[]>;
  /** Extends the lease. Answers false, and changes nothing, if this token no longer holds it. */
  renew(ticket: Ticket): Promise<boolean>;
  /**
   * Marks the event done, whoever holds the lease by now, and then releases. A transaction commits
   * the marker with `followUps`, or says why it could not.
   */
  complete(
    ticket: Ticket,
    doneTtlMs: number,
    followUps?: readonly OutgoingMessage[],
  ): Promise<"done" | Rollback>;
  /** Removes the lease if this token holds it. A transaction that had broken already says why. */
  release(ticket: Ticket): Promise<Rollback | void>;
  /** Only a store that has this is given follow-ups. The worker runs it beside its consumers. */
  startRelay?(broker: Sink, observer: Observer): Relay;
  /** Small records about an unfinished event, which outlive its leases. */
  readonly notes: Notes;
  /** For rate limits, `oncehop pause` and a `RetryLater` for the whole queue. Without it the worker warns. */
  readonly records?: Records | undefined;
  /** For `orderBy`. */
  readonly sets?: SortedSets | undefined;
  /** For `oncehop explain`. It changes nothing, and never makes a claim answer "busy". */
  inspect?(key: string): Promise<KeyState>;
  /** For `oncehop forget`. Removes the done marker, and says whether there was one. */
  forget?(key: string): Promise<boolean>;
  /** For `oncehop status`, in a store that has an outbox. It changes nothing. */
  inspectOutbox?(): Promise<OutboxState>;
  /** For `oncehop outbox`. */
  readonly outboxFailures?: OutboxFailures;
  /** Rejects while the store is unusable. Resolves to warnings about how it is set up. */
  check(): Promise<string[]>;
  /** Closes whatever the store opened itself. */
  close(): Promise<void>;
}

/** What a store knows of one event. */
export interface KeyState {
  readonly done: boolean;
  /** How much longer the done marker lives, if the store can tell. */
  readonly doneForMs?: number | undefined;
  /** The done marker's. */
  readonly fingerprint?: string | undefined;
  /** Someone holds the lease. */
  readonly running: boolean;
}

/** The committed events that are not published yet. */
interface OutboxState {
  readonly waiting: number;
  /** Those among them that a relay has tried in vain, and why the oldest of these last failed. */
  readonly failing: number;
  readonly error: string | undefined;
}

/** The events in an outbox that a relay has tried in vain. */
export interface OutboxFailures {
  /** Grouped by route and error, the largest group first. */
  list(filter: OutboxFilter): Promise<OutboxGroup[]>;
  /** Deletes them for good, and says how many. */
  discard(filter: OutboxFilter): Promise<number>;
}

/** An event must match each member that is given. */
export interface OutboxFilter {
  readonly ids?: readonly string[] | undefined;
  /** Part of the last error, in any letter case. */
  readonly error?: string | undefined;
  /** Leaves out what was written after this position. */
  readonly through?: number | undefined;
}

export interface OutboxGroup {
  readonly exchange: string;
  readonly routingKey: string;
  readonly error: string;
  readonly count: number;
  readonly oldest: Date;
  readonly firstId: string;
  readonly lastPosition: number;
}

/** Why a claim's transaction did not commit. */
export interface Rollback {
  readonly cause: unknown;
  /** The store was down, which is no fault of the event's. */
  readonly outage: boolean;
}

/** Publishes the events that transactions have committed to an outbox. */
export interface Relay {
  /** Sends what is due one last time, briefly. Never rejects. */
  stop(): Promise<void>;
}

/** Named texts kept beside an event's key. */
export interface Notes {
  get(key: string, name: string): Promise<string | undefined>;
  set(key: string, name: string, text: string, ttlMs: number): Promise<void>;
  delete(key: string, names: readonly string[]): Promise<void>;
}
