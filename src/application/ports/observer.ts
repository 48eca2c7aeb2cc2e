import type { ReceivedEvent } from "../events/event.ts";

/**
 * Is told of each thing that happens in a worker, once, as it happens. It should be quick.
 * What it throws is shown as a process warning and changes no message's fate.
 */
export type Observer = (report: Report) => void;

/** Something that happened in a worker. */
export type Report = DeliveryReport | WorkerReport;

/** Why a message was parked. */
export type ParkReason = (typeof PARK_REASONS)[number];

export const PARK_REASONS = [
  "exhausted",
  "permanent",
  "invalid",
  "crashed",
  "conflict",
  "unknown",
  "blocked",
] as const;

/** Why a message comes back later with no attempt spent. */
export type PostponeReason = (typeof POSTPONE_REASONS)[number];

export const POSTPONE_REASONS = [
  "busy",
  "interrupted",
  "retry-later",
  "unknown",
  "early",
  "rate-limit",
  "breaker",
  "waited",
  "held",
  "batch",
] as const;

/** What, if anything, keeps a queue's handlers from starting. Of several, the first here is given. */
export type FlowState = (typeof FLOW_STATES)[number];

export const FLOW_STATES = [
  "paused",
  "retry-later",
  "breaker-open",
  "rate-limited",
  "flowing",
] as const;

/** The end of one delivery. Each delivery gets exactly one. */
export type DeliveryReport = {
  readonly queue: string;
  /** For a message that was not read, its `message_id`, if it has one. */
  readonly eventId: string | undefined;
  /** Missing for a message that is invalid, unknown, not yet due, or behind another of its key. */
  readonly event: ReceivedEvent<unknown> | undefined;
  readonly attempt: number;
  /** How long the handler ran, if it did. */
  readonly handlerMs: number | undefined;
} & Fate;

/** What is done with a delivery. */
export type Fate =
  | { readonly type: "handled" }
  | { readonly type: "duplicate" }
  /** No handler takes it, and the consumer has `onUnknown: "ignore"`. */
  | { readonly type: "ignored"; readonly error: unknown }
  | { readonly type: "retried"; readonly delayMs: number; readonly error: unknown }
  | {
      readonly type: "postponed";
      readonly delayMs: number;
      readonly reason: PostponeReason;
      /** The whole wait that a `RetryLater` or a rate limit has just asked for. Later hops have none. */
      readonly askedMs?: number;
      /** What ended a handler that had started, or why the event is unknown. */
      readonly error?: unknown;
    }
  | { readonly type: "parked"; readonly reason: ParkReason; readonly error: unknown }
  /**
   * Left to the broker, which delivers it again: at a stop or a pause, on a lost connection, when the
   * window shrinks, or with `error` when it could be neither handled nor moved.
   */
  | { readonly type: "abandoned"; readonly error?: unknown };

/** A change in the worker or in its servers. */
export type WorkerReport =
  /** The first report. `health` is the worker's own, and works before `startWorker` resolves. */
  | { readonly type: "starting"; readonly health: () => Health }
  | { readonly type: "consuming" | "paused"; readonly queue: string }
  /** The queue's state has changed on this worker. `error` opened the breaker. */
  | {
      readonly type: "flow";
      readonly queue: string;
      readonly state: FlowState;
      /** How long a `"retry-later"` lasts, unless a later one extends it. */
      readonly forMs: number | undefined;
      readonly error: unknown;
    }
  /** A handler is about to run. Its delivery's report will have a `handlerMs`. */
  | { readonly type: "started"; readonly queue: string; readonly eventId: string }
  /** A publish has ended: with `error` undefined if it was confirmed. `name` is the event's. */
  | {
      readonly type: "published";
      readonly name: string;
      readonly eventId: string;
      readonly error: unknown;
    }
  | { readonly type: "disconnected"; readonly queue: string; readonly error: unknown }
  | ({ readonly type: "waiting"; readonly error: unknown } & Dependency)
  | ({ readonly type: "recovered" } & Dependency)
  | { readonly type: "lease-lost"; readonly queue: string; readonly eventId: string }
  /** An event stays in the outbox, and is tried again later. */
  | { readonly type: "relay-failed"; readonly eventId: string; readonly error: unknown }
  | { readonly type: "warning"; readonly message: string }
  | { readonly type: "stopping" }
  | { readonly type: "stopped"; readonly drained: boolean };

/** A worker's state at one moment. */
export interface Health {
  readonly ready: boolean;
  /** Why it is not ready. Empty when it is. */
  readonly reasons: readonly string[];
  /** True from the call of `stop()` on. */
  readonly stopping: boolean;
  /** False while it waits for its store. */
  readonly storeUp: boolean;
  /** Every queue of the worker. One that is paused, or waits for the broker, is not consuming. */
  readonly queues: readonly {
    readonly queue: string;
    readonly consuming: boolean;
    readonly state: FlowState;
    /** With `orderBy`, on the active worker: the keys whose events wait outside the window. */
    readonly heldKeys: number;
  }[];
}

type Dependency = { readonly for: "store" } | { readonly for: "broker"; readonly queue: string };
