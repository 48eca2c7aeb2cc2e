// RabbitMQ chooses the active consumer, but a worker that is frozen or cut off does not know that it has
// been replaced. So the active worker also writes its token into the set of holds. Every change to that
// set is refused unless the token is still there, and no handler starts unless it was there a moment ago.
// Whoever replaces the token waits out that moment first.

import { ignore } from "../errors.ts";
import { type Clock, sleep, within } from "../ports/clock.ts";
import type { Member } from "../ports/sorted-sets.ts";
import type { HoldSet } from "./holds.ts";

/** A stored format: see docs/formats.md. */
interface Token {
  readonly id: string;
  /** How long after this was written its writer may still start handlers. */
  readonly lastsMs: number;
  readonly isBreakerOpen: boolean;
}

const TOKEN = { name: "active", score: 0 };
const LASTS_MS = 2000;
const RELEASE_PATIENCE_MS = 1000;

interface Terms extends HoldSet {
  readonly clock: Clock;
  /** Makes a call to the store, and makes it again for as long as the caller will wait. */
  readonly insist: <T>(call: () => Promise<T>) => Promise<T>;
  /** The token was replaced, or the wait for the store was given up. */
  readonly onLost: () => void;
}

/** One worker's time as the only one that may start a queue's events and change its holds. */
export class Tenure {
  /** Passed on to the next worker, whose own breaker would first have to spend attempts. */
  isBreakerOpen = false;
  readonly #terms: Terms;
  /** By name. A member is put, and undefined is removed. */
  #changes = new Map<string, Member | undefined>();
  #written: string | undefined;
  #lastsMs = LASTS_MS;
  #validUntil = 0;
  #renewAt = 0;
  #isSending = false;
  #latest = Promise.resolve(false);
  #next: Promise<boolean> | undefined;

  constructor(terms: Terms) {
    this.#terms = terms;
  }

  /** Takes over from whoever has it. Resolves to false if `signal` aborts first. */
  async take(signal: AbortSignal): Promise<boolean> {
    const { clock, insist } = this.#terms;
    const replace = async (): Promise<number> => {
      const before = await this.#readToken();
      const { lastsMs = 0, isBreakerOpen = false } = JSON.parse(before ?? "{}") as Partial<Token>;
      this.isBreakerOpen = isBreakerOpen;
      // It keeps the old time, since whoever comes next must wait for the old worker too.
      const text = this.#tokenText(lastsMs);
      return (await this.#change(before, text, new Map())) ? lastsMs : replace();
    };
    const waitMs = await insist(replace);
    const isTaken = waitMs === 0 || (await sleep(clock, waitMs, signal, "flow"));
    this.#latest = Promise.resolve(isTaken);
    return isTaken;
  }

  /** Whether a handler may start now. It is renewed as it is used. */
  check(): boolean {
    const now = this.#terms.clock.now();
    if (now >= this.#renewAt) void this.write();
    return now < this.#validUntil;
  }

  /** Sets or removes a member with the next `write`. */
  note(name: string, member: Member | undefined): void {
    this.#changes.set(name, member);
  }

  /** Stores all that has been noted, and renews. Resolves to false, for good, once it is lost. */
  write(): Promise<boolean> {
    this.#renewAt = Infinity;
    return (this.#latest = this.#next ??=
      this.#latest.then((isHeld) => {
        this.#next = undefined;
        return isHeld && this.#send();
      }));
  }

  /** As `write`, but true at once if all is stored already and the tenure is valid. */
  flush(): true | Promise<boolean> {
    if (this.#changes.size > 0 || !this.check()) return this.write();
    return this.#isSending ? this.#latest : true;
  }

  /** Lets the next worker start at once. Never rejects. */
  async release(): Promise<void> {
    this.#lastsMs = this.#validUntil = 0;
    await within(this.#terms.clock, RELEASE_PATIENCE_MS, this.write(), ignore);
  }

  async #send(): Promise<boolean> {
    const { clock, insist, onLost } = this.#terms;
    const [changes, lastsMs] = [this.#changes, this.#lastsMs];
    this.#changes = new Map();
    const text = this.#tokenText(lastsMs);
    const askedAt = clock.now();
    this.#isSending = changes.size > 0;
    const isHeld = await insist(() => this.#change(this.#written, text, changes)).catch(ignore);
    this.#isSending = false;
    if (!isHeld) {
      this.#validUntil = 0;
      onLost();
    } else if (this.#lastsMs > 0) {
      this.#validUntil = askedAt + lastsMs;
      this.#renewAt = askedAt + lastsMs / 2;
      // On a slow store it would otherwise be over before the answer came.
      this.#lastsMs = clock.now() < this.#renewAt ? LASTS_MS : Math.min(2 * lastsMs, 30 * LASTS_MS);
    }
    return isHeld === true;
  }

  async #change(
    before: string | undefined,
    text: string,
    changes: ReadonlyMap<string, Member | undefined>,
  ): Promise<boolean> {
    const { sets, key } = this.#terms;
    const put = [{ ...TOKEN, text }, ...[...changes.values()].flatMap((member) => member ?? [])];
    const remove = [...changes.keys()].filter((name) => !changes.get(name));
    const expected = { name: TOKEN.name, text: before };
    // A change whose answer was lost is refused when it is made again.
    const isMade =
      (await sets.change(key, { expected, put, remove })) || (await this.#readToken()) === text;
    if (isMade) this.#written = text;
    return isMade;
  }

  async #readToken(): Promise<string | undefined> {
    const [first] = await this.#terms.sets.range(this.#terms.key, TOKEN.score, 1);
    return first?.name === TOKEN.name ? first.text : undefined;
  }

  #tokenText(lastsMs: number): string {
    const token: Token = { id: crypto.randomUUID(), lastsMs, isBreakerOpen: this.isBreakerOpen };
    return JSON.stringify(token);
  }
}
