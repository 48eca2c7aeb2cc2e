// An ordered key whose first event is parked stays blocked until an operator acts. That takes three
// steps: change the holds, make the active worker read them again, and move the blocked events back.

import { ignore } from "../../application/errors.ts";
import {
  type HoldSet,
  holdSetOf,
  memberOf,
  readHolds,
  type StoredHold,
} from "../../application/order/holds.ts";
import { Tenure } from "../../application/order/tenure.ts";
import type { SetChange } from "../../application/ports/sorted-sets.ts";
import { systemClock } from "../../application/system-clock.ts";
import { EXIT } from "../../infrastructure/command.ts";
import type { Answer } from "../answer.ts";
import type { Context } from "../context.ts";
import { assertOwnKeys } from "../keys.ts";
import { copyBack } from "./copy-back.ts";
import type { ParkedMessage } from "./parked-message.ts";
import { sweep } from "./sweep.ts";

type Holds = Map<string, StoredHold[]>;

/** Every held key of the queue. */
export function holdsOf({ store, consumer }: Context): Promise<Holds> {
  return store.sets
    ? readHolds(holdSetOf(store, consumer.queue))
    : Promise.resolve(new Map() as Holds);
}

/** The keys that one command releases. */
export class Release {
  readonly #context: Context;
  readonly #holdSet: HoldSet;
  readonly #keys = new Set<string>();
  /** The events that a dry run has counted already, and left parked. */
  readonly #spared = new Set<string>();
  #holds: Promise<Holds> | undefined;
  #hasChanged = false;

  constructor(context: Context) {
    this.#context = context;
    this.#holdSet = holdSetOf(context.store, context.consumer.queue);
  }

  /** The key's events as they were before this command. */
  async lineOf(key: string): Promise<StoredHold[]> {
    this.#holds ??= assertOwnKeys(this.#context).then(() => holdsOf(this.#context));
    return (await this.#holds).get(key) ?? [];
  }

  /** To be called before a parked message is replayed or discarded. */
  async before(
    action: "replay" | "discard",
    { history: { order }, facts }: ParkedMessage,
  ): Promise<void> {
    if (!order) return;
    if (this.#context.flags["dry-run"]) this.#spared.add(order.event);
    const line = await this.lineOf(order.key);
    const hold = line.find(({ event }) => event === order.event);
    // With no hold, the store has lost it or the event has run since. What it blocked is still parked.
    if (hold ? hold === line[0] : facts.reason !== "blocked") this.#keys.add(order.key);
    // Another copy of the event may be waiting for its retry.
    const isRetrying = !hold?.isParked && (hold?.dueAt ?? 0) > Date.now();
    if (hold && action === "discard" && !isRetrying) await this.remove([hold]);
    else if (hold?.isParked) {
      const put = [memberOf({ key: hold.key, event: hold.event }, hold.member.score)];
      await this.#change(hold, { put, remove: [] });
    }
  }

  /** Takes these events of one key out of its line, unless the first of them has changed since. */
  async remove(holds: readonly StoredHold[]): Promise<void> {
    await this.#change(holds[0]!, { put: [], remove: holds.map(({ member }) => member.name) });
  }

  add(key: string): void {
    this.#keys.add(key);
  }

  /** Moves the events that the released keys had blocked back to the queue, and adds that to `answer`. */
  async finish(answer: Answer): Promise<Answer> {
    const { consumer, flags, signal } = this.#context;
    const dryRun = flags["dry-run"];
    if (this.#hasChanged) {
      const tenure = new Tenure({
        ...this.#holdSet,
        clock: systemClock,
        insist: (call) => call(),
        onLost: ignore,
      });
      // Once it is taken, the worker parks nothing more by what it knew.
      if (await tenure.take(signal)) await tenure.release();
    }
    if (this.#keys.size === 0) return answer;

    const blocked = { ...flags, id: undefined, error: undefined, reason: "blocked" };
    const { count, failure } = await sweep(
      { ...this.#context, flags: blocked },
      async (message) => {
        const { order } = message.history;
        if (!order || !this.#keys.has(order.key) || this.#spared.has(order.event)) return false;
        return dryRun || copyBack(message, consumer.queue);
      },
    );
    const lines = [...answer.lines];
    if (count > 0)
      lines.push(`${dryRun ? "would release" : "released"} ${count} that were blocked`);
    if (failure)
      lines.push(`some are still blocked; replay them with --reason blocked: ${failure}`);
    return {
      data: { ...answer.data, released: count },
      lines,
      exitCode: failure ? EXIT.failed : answer.exitCode,
    };
  }

  async #change({ member }: StoredHold, change: Omit<SetChange, "expected">): Promise<void> {
    if (this.#context.flags["dry-run"]) return;
    this.#hasChanged = true;
    await this.#holdSet.sets.change(this.#holdSet.key, { expected: member, ...change });
  }
}
