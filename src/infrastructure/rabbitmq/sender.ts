import { OncehopError } from "../../application/errors.ts";
import { Pending } from "../../application/pending.ts";
import { closedError } from "../../application/ports/broker-errors.ts";
import { type Alarm, manyWaiters } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";
import { Lane, type Outgoing, type Publish } from "./lane.ts";
import type { Link } from "./link.ts";

export interface SendLimits {
  readonly publishTimeoutMs: number;
  readonly maxPendingPublishes: number;
  readonly maxPendingBytes: number;
}

/** Each look for expired publishes visits them all, so it is not made more often than this. */
const EXPIRY_STEP_MS = 20;

const NO_BODY = new Uint8Array();

/** Holds each publish from the call to its verdict: bounds how many wait, and for how long. */
export class Sender {
  readonly #link: Link;
  readonly #limits: SendLimits;
  /** Every exchange shares one lane, since only one channel keeps an order. */
  readonly #publishes: Lane;
  /** Copies of deliveries need no order with those, and must not wait behind them. */
  readonly #copies: Lane;
  /** A lane of its own for each exchange that has closed the channel. */
  readonly #aside = new Map<string, Lane>();
  /** Those among them that have not taken a publish since. */
  readonly #diverted = new Set<string>();
  readonly #pending = new Pending();
  #pendingBytes = 0;
  #alarm: Alarm | undefined;
  #closed = false;
  readonly #closing = manyWaiters(new AbortController());

  constructor(link: Link, limits: SendLimits) {
    this.#link = link;
    this.#limits = limits;
    const newLane = (divert?: (exchange: string) => Lane): Lane =>
      new Lane(link, this.#settle, this.#closing.signal, divert);
    this.#copies = newLane();
    this.#publishes = newLane((exchange) => {
      this.#diverted.add(exchange);
      return this.#aside.get(exchange) ?? this.#aside.set(exchange, newLane()).get(exchange)!;
    });
  }

  /** Throws `OVERLOADED` if one more publish would pass a limit. Copies are bound by prefetch. */
  assertRoomFor({ body }: Outgoing, id: string): void {
    const { maxPendingPublishes, maxPendingBytes } = this.#limits;
    const tooMany = this.#pending.count >= maxPendingPublishes;
    const tooBig = this.#pending.count > 0 && this.#pendingBytes + body.length > maxPendingBytes;
    if (!tooMany && !tooBig) return;
    const limit = tooMany
      ? `maxPendingPublishes (${maxPendingPublishes})`
      : `maxPendingBytes (${maxPendingBytes})`;
    const fix = "await earlier publishes first, as publishAll does";
    throw new OncehopError("OVERLOADED", `unconfirmed publishes are at ${limit}; ${fix}`, { id });
  }

  send(content: Outgoing, messageId: string | undefined, isCopy = false): Promise<void> {
    if (this.#closed) return Promise.reject(closedError(messageId));
    const { exchange, routingKey, properties, propertiesBytes, body } = content;
    const { publishTimeoutMs } = this.#limits;
    return new Promise((resolve, reject) => {
      const publish: Publish = {
        exchange,
        routingKey,
        properties,
        propertiesBytes,
        body,
        messageId,
        deadline: systemClock.now() + publishTimeoutMs,
        lane: undefined,
        returned: false,
        settled: false,
        place: -1,
        sequence: 0,
        resolve,
        reject,
      };
      this.#pending.begin();
      this.#pendingBytes += body.length + propertiesBytes;
      this.#alarm ??= systemClock.after(publishTimeoutMs, () => this.#expire());
      (isCopy ? this.#copies : this.#laneTo(exchange)).add(publish);
    });
  }

  async close(): Promise<void> {
    this.#closed = true;
    await this.#pending.idle(systemClock);
    for (const publish of this.#unsettled())
      this.#giveUpOn(publish, "before the broker was closed");
    this.#closing.abort();
    await this.#link.close();
  }

  #laneTo(exchange: string): Lane {
    const aside = this.#aside.get(exchange);
    return aside && (this.#diverted.has(exchange) || !aside.isIdle) ? aside : this.#publishes;
  }

  readonly #settle = (publish: Publish, error?: Error): void => {
    if (publish.settled) return;
    if (error) publish.reject(error);
    else publish.resolve();
    if (!error && this.#diverted.size > 0 && this.#aside.get(publish.exchange) === publish.lane)
      this.#diverted.delete(publish.exchange);
    publish.settled = true;
    this.#pending.end();
    this.#pendingBytes -= publish.body.length + publish.propertiesBytes;
    // The library holds on to a publish until its confirm, which may never come.
    publish.body = NO_BODY;
    if (this.#pending.count > 0) return;
    this.#alarm?.cancel();
    this.#alarm = undefined;
  };

  #unsettled(): Publish[] {
    return [this.#publishes, this.#copies, ...this.#aside.values()]
      .flatMap((lane) => lane.publishes)
      .filter(({ settled }) => !settled);
  }

  /** One alarm serves every publish. */
  #expire(): void {
    const now = systemClock.now();
    let next = Infinity;
    for (const publish of this.#unsettled()) {
      if (publish.deadline > now) next = Math.min(next, publish.deadline);
      else this.#giveUpOn(publish, `within ${this.#limits.publishTimeoutMs} ms`);
    }
    if (next < Infinity)
      this.#alarm = systemClock.after(Math.max(next - now, EXPIRY_STEP_MS), () => this.#expire());
  }

  #giveUpOn(publish: Publish, when: string): void {
    const lane = publish.lane!;
    lane.withdraw(publish);
    const message =
      `the publish was not confirmed ${when} (${lane.obstacle}); ` +
      "it may have arrived, so publish again with the same id";
    this.#settle(publish, new OncehopError("UNCONFIRMED", message, { id: publish.messageId }));
  }
}
