import { describeError } from "../../application/error-text.ts";
import { sleep } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";
import { EXIT } from "../../infrastructure/command.ts";
import type { Answer } from "../answer.ts";
import type { Context } from "../context.ts";
import { matcher, type ParkedMessage } from "./parked-message.ts";
import { scan } from "./scan.ts";

const MAX_AT_ONCE = 250;

interface Sweep {
  /** How many messages were parked at the start. */
  total: number;
  /** How many were removed, or with --dry-run would be. */
  count: number;
  /** Why the sweep ended early. Whatever it had not removed is still parked. */
  failure: string | undefined;
}

/**
 * Removes each chosen message for which `before` resolves to true. It looks no further than the
 * first `limit`, nor than the queue's end as it was at the start, so it always ends.
 */
export async function sweep(
  context: Context,
  before: (message: ParkedMessage) => Promise<boolean>,
  limit = Infinity,
): Promise<Sweep> {
  const { consumer, flags, progress, signal } = context;
  const dryRun = flags["dry-run"];
  const isChosen = matcher(flags);
  const awaitTurn = pacer(dryRun ? undefined : flags.rate);
  const result: Sweep = { total: 0, count: 0, failure: undefined };
  const fail = (error: unknown): void => void (result.failure ??= describeError(error).message);

  // The broker allows a message to be held for only so long, so a slow sweep goes in rounds.
  for (let isFirst = true, isCutShort = true; isCutShort && !result.failure; isFirst = false) {
    const countAtStart = result.count;
    const deadline = systemClock.now() + consumer.consumerTimeoutMs / 2;
    isCutShort = false;
    const isOver = (): boolean => {
      isCutShort ||= !dryRun && result.count > countAtStart && systemClock.now() > deadline;
      return isCutShort || signal.aborted || result.failure !== undefined;
    };

    async function visit(messages: ParkedMessage[], remove: Remove): Promise<void> {
      const pending: Promise<void>[] = [];
      for (const message of messages.filter(isChosen)) {
        await awaitTurn();
        if (isOver()) break;
        pending.push(take(message, remove).catch(fail));
        if (pending.length === MAX_AT_ONCE) await Promise.all(pending.splice(0));
      }
      await Promise.all(pending);
    }

    try {
      const { scanned, total } = await scan(context, { limit, visit, isOver });
      if (isFirst) result.total = total;
      limit = Math.min(limit, total);
      if (scanned < limit && !isOver()) fail(`only ${scanned} of ${limit} messages could be read`);
      limit -= result.count - countAtStart;
    } catch (error) {
      if (result.count === 0) throw error;
      fail(error);
    }
  }
  return result;

  async function take(message: ParkedMessage, remove: Remove): Promise<void> {
    if (!(await before(message))) return;
    if (!dryRun) remove(message);
    result.count++;
    progress.show(() => `${result.count} so far`);
  }
}

type Remove = (message: ParkedMessage) => void;

/** Spaces turns evenly. It makes up for a late timer, but never for a long stall with a burst. */
function pacer(perSecond: number | undefined): () => Promise<void> {
  const MAX_CATCH_UP_MS = 50;
  let dueAt: number | undefined;
  return async () => {
    if (perSecond === undefined) return;
    const now = systemClock.now();
    dueAt = dueAt === undefined ? now : Math.max(dueAt + 1000 / perSecond, now - MAX_CATCH_UP_MS);
    if (dueAt > now) await sleep(systemClock, dueAt - now);
  };
}

export function describeSweep(
  { flags }: Context,
  result: Sweep,
  [did, would]: [string, string],
): Answer {
  const { count, total, failure } = result;
  const dryRun = flags["dry-run"];
  const lines = [`${dryRun ? would : did} ${count} of ${total} parked`];
  if (failure) lines.push(`stopped early, and the rest are still parked: ${failure}`);
  const matchedNone = count === 0 && !flags.all;
  const exitCode = failure ? EXIT.failed : matchedNone ? EXIT.notFound : undefined;
  return { data: { dryRun, ...result }, lines, exitCode };
}
