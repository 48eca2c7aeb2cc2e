import type { Consumer } from "../consumer/consumer.ts";
import { delaysOf, type Schedule, WAIT_MS } from "../consumer/topology.ts";
import { hasCode } from "../errors.ts";
import { conflictError } from "../events/fingerprint.ts";
import type { Fate, PostponeReason } from "../ports/observer.ts";
import { MAX_DEFERRED_MS, type RetryLater } from "../retry-later.ts";
import type { History } from "./history.ts";

/** What came of trying to run one delivery. */
export type Outcome = Verdict & {
  /** How long the handler ran, if it did. */
  readonly handlerMs?: number | undefined;
  /** It failed while the event loop was blocked: by this very run, or by it or any other. */
  readonly loopBlocked?: "by-it" | "by-any" | undefined;
  /** The events of a batch that failed by themselves, each with its error. */
  readonly failures?: ReadonlyMap<object, unknown> | undefined;
  /** For records that must be kept until the message has left its queue. */
  readonly onSettled?: () => Promise<void>;
};

type Verdict =
  | { readonly kind: "succeeded" }
  | { readonly kind: "already-done" }
  /** Its id is that of another event, which is done or has recorded a step. */
  | { readonly kind: "conflict"; readonly error: unknown }
  /** No handler takes it. */
  | { readonly kind: "unknown"; readonly error: unknown }
  /** Someone else holds the lease, or another suspect is running alone. */
  | { readonly kind: "busy" }
  /** It was claimed, but its flow would not let it start. The scheduler takes it back. */
  | { readonly kind: "refused" }
  /** Its key is at the rate limit, and it has booked a turn. */
  | { readonly kind: "over-limit"; readonly waitMs: number }
  /** It has waited in the window for so long that the broker's consumer timeout is near. */
  | { readonly kind: "waited" }
  /** An earlier event of its key is unfinished, and its own turn is about this far off. */
  | { readonly kind: "held"; readonly waitMs: number }
  /** An earlier event of its key is parked. */
  | { readonly kind: "blocked"; readonly error: unknown }
  /** Another event of its batch was failed, and their transaction was rolled back. */
  | { readonly kind: "rolled-back"; readonly error: unknown }
  /** Its batch failed as a whole, or may have ended the process. It comes back for a smaller one. */
  | { readonly kind: "split"; readonly error: unknown }
  /** The handler failed, and the breaker is open. */
  | { readonly kind: "spared"; readonly error: unknown }
  /** The lease was gone before the handler could start. */
  | { readonly kind: "not-started" }
  /** The store failed it, or another run that blocked the event loop did. */
  | { readonly kind: "interrupted"; readonly error: unknown }
  /** It is back before its retry is due, or before the time that a `RetryLater` asked for. */
  | { readonly kind: "early"; readonly waitMs: number }
  /** The handler threw, timed out, stopped on a lost lease, or was rolled back. */
  | { readonly kind: "failed"; readonly error: unknown }
  | { readonly kind: "invalid"; readonly error: unknown }
  /** Its earlier runs kept ending with the process. */
  | { readonly kind: "crashed"; readonly error: unknown }
  /** The worker is stopping or holds too many, or the broker has the message back. */
  | { readonly kind: "abandoned" };

export const ABANDONED: Outcome = { kind: "abandoned" };
export const BUSY: Outcome = { kind: "busy" };
const ALREADY_DONE: Outcome = { kind: "already-done" };
export const REFUSED: Outcome = { kind: "refused" };

/** The outcome of a claim that was not granted. */
export function refusalOf(state: "done" | "busy" | "conflict"): Outcome {
  if (state === "conflict") return { kind: "conflict", error: conflictError("is done") };
  return state === "busy" ? BUSY : ALREADY_DONE;
}

type Policy = Schedule & Pick<Consumer, "onUnknown">;

/** Past this many, the event is likely to be what brings the store down. */
const MAX_INTERRUPTIONS = 10;

/** A held event may come back this late, where one longer hop saves many short ones. */
const HELD_SLACK_MS = 2000;

/** The table of fates. Only `retried` spends an attempt. */
export function decideFate(outcome: Outcome, history: History, schedule: Policy): Fate {
  switch (outcome.kind) {
    case "succeeded":
      return { type: "handled" };
    case "already-done":
      return { type: "duplicate" };
    // Never just ack a busy event: its holder may be dead.
    case "busy":
      return { type: "postponed", reason: "busy", delayMs: WAIT_MS };
    case "refused":
    case "waited":
      return { type: "postponed", reason: "waited", delayMs: WAIT_MS };
    case "over-limit":
      return postponed("rate-limit", outcome.waitMs, schedule, outcome.waitMs);
    case "held":
      return postponed(
        "held",
        Math.min(outcome.waitMs * 1.25, outcome.waitMs + HELD_SLACK_MS),
        schedule,
      );
    case "rolled-back":
    case "split":
      return { type: "postponed", reason: "batch", delayMs: WAIT_MS, error: outcome.error };
    case "spared":
      return { type: "postponed", reason: "breaker", delayMs: WAIT_MS, error: outcome.error };
    case "not-started":
      return { type: "postponed", reason: "interrupted", delayMs: WAIT_MS };
    case "interrupted":
      return history.interruptions < MAX_INTERRUPTIONS
        ? { type: "postponed", reason: "interrupted", delayMs: WAIT_MS, error: outcome.error }
        : failed(outcome.error, history, schedule);
    case "early":
      return postponed(history.deferredMs > 0 ? "retry-later" : "early", outcome.waitMs, schedule);
    case "blocked":
    case "invalid":
    case "crashed":
    case "conflict":
      return { type: "parked", reason: outcome.kind, error: outcome.error };
    case "unknown":
      return unknown(outcome.error, history, schedule);
    case "abandoned":
      return { type: "abandoned" };
    case "failed":
      return failed(outcome.error, history, schedule);
  }
}

function failed(error: unknown, history: History, schedule: Schedule): Fate {
  if (hasCode(error, "PERMANENT")) return { type: "parked", reason: "permanent", error };
  if (hasCode(error, "RETRY_LATER")) {
    const { ms } = error as RetryLater;
    if (history.deferredMs + ms <= MAX_DEFERRED_MS)
      return postponed("retry-later", ms, schedule, ms);
    return { type: "parked", reason: "exhausted", error };
  }
  const delayMs = schedule.retryDelaysMs[history.attempt - 1];
  if (delayMs === undefined) return { type: "parked", reason: "exhausted", error };
  return { type: "retried", delayMs, error };
}

/** A worker of a newer release may know it, and then finds all its attempts unspent. */
function unknown(error: unknown, history: History, { onUnknown, retryDelaysMs }: Policy): Fate {
  if (onUnknown === "ignore") return { type: "ignored", error };
  const delayMs = retryDelaysMs[history.unknown];
  if (delayMs === undefined) return { type: "parked", reason: "unknown", error };
  return { type: "postponed", reason: "unknown", delayMs, error };
}

/** A long wait is made of several delays: each the longest that does not overshoot, or the shortest. */
function postponed(
  reason: PostponeReason,
  waitMs: number,
  schedule: Schedule,
  askedMs?: number,
): Fate {
  // Only a handler asks for an exact time. Other waits would gain nothing by many brief delays.
  const delaysMs = delaysOf(schedule).filter((ms) => reason === "retry-later" || ms >= WAIT_MS);
  const delayMs = delaysMs.findLast((ms) => ms <= waitMs) ?? delaysMs[0]!;
  return { type: "postponed", reason, delayMs, askedMs };
}
