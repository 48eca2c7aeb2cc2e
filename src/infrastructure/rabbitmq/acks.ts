import { type Alarm, sleep } from "../../application/ports/clock.ts";
import { systemClock } from "../../application/system-clock.ts";
import type { Channel } from "./connection.ts";

const LINGER_MS = 100;

/** A write of acks costs both sides about as much for one as for many. */
const HOLD_MS = 5;
const MAX_HELD = 32;

/**
 * The broker looks for a single ack's tag from the oldest unsettled delivery on. So when this many are
 * ahead of their turn, as after a batch that overtook another, they wait briefly for a multiple ack.
 */
const MANY_AHEAD = 64;
const AHEAD_WAIT_MS = 200;
/** After a wait in vain, handlers are taken to be slow for this long, and no ack waits for them. */
const SLOW_FOR_MS = 5000;

/**
 * Settles one channel's deliveries, each at most once: a repeated tag closes the channel. The acks
 * of one event-loop turn are summed up in a multiple ack as far as no earlier delivery is
 * unsettled. The rest go singly, so one slow handler holds nothing up.
 */
export class Acks {
  readonly #channel: Channel;
  /** In the order of delivery, which is the order of the tags. */
  readonly #unsettled = new Set<number>();
  #due: number[] = [];
  #lastSentAt = -Infinity;
  #hold: Alarm | undefined;
  #isFlushDue = false;
  /** Acks that wait for an earlier delivery. */
  #ahead: number[] = [];
  #aheadAlarm: Alarm | undefined;
  #slowUntil = 0;

  constructor(channel: Channel) {
    this.#channel = channel;
  }

  delivered(tag: number): void {
    this.#unsettled.add(tag);
  }

  /** An ack that closely follows another waits for more, while the `backlog` keeps the worker busy. */
  ack(tag: number, backlog = 0): void {
    if (!this.#unsettled.delete(tag)) return;
    const count = this.#due.push(tag);
    if (this.#isFlushDue) return;
    const ms = this.#lastSentAt + HOLD_MS - systemClock.now();
    if (ms > 0 && count < Math.min(backlog, MAX_HELD)) {
      this.#hold ??= systemClock.after(ms, this.#send);
    } else {
      this.#isFlushDue = true;
      this.#channel.connection.client.beforeWrite(this.#send);
    }
  }

  reject(tag: number, requeue: boolean): void {
    // From RabbitMQ 4.3 a reject counts against the queue's delivery limit, and a nack does not.
    if (this.#unsettled.delete(tag)) this.#channel.tell((raw) => raw.basicNack(tag, requeue));
  }

  requeueOldest(): void {
    this.flush();
    const [tag] = this.#unsettled;
    if (tag !== undefined) this.reject(tag, true);
  }

  /**
   * A channel holds back acks from a busy quorum queue, and forgets them if it closes. AMQP never
   * confirms an ack, so all we can do is leave time. One that is lost only brings a duplicate.
   */
  async linger(): Promise<void> {
    this.flush();
    const ms = this.#lastSentAt + LINGER_MS - systemClock.now();
    if (ms > 0) await sleep(systemClock, ms);
  }

  /** Sends every ack that has been made. */
  readonly flush = (): void => {
    this.#slowUntil = systemClock.now() + SLOW_FOR_MS;
    this.#send();
  };

  readonly #send = (): void => {
    const due = this.#ahead.length > 0 ? this.#ahead.concat(this.#due) : this.#due;
    this.#due = [];
    this.#hold?.cancel();
    this.#hold = undefined;
    this.#isFlushDue = false;
    if (due.length === 0) return;
    this.#lastSentAt = systemClock.now();
    const [oldestUnsettled = Infinity] = this.#unsettled;
    let through = 0;
    const singles: number[] = [];
    for (const tag of due) {
      if (tag < oldestUnsettled) through = Math.max(through, tag);
      else singles.push(tag);
    }
    if (through > 0) this.#channel.tell((raw) => raw.basicAck(through, true));
    const mayWait = singles.length >= MANY_AHEAD && this.#lastSentAt >= this.#slowUntil;
    this.#ahead = mayWait ? singles : [];
    if (!mayWait) this.#aheadAlarm &&= void this.#aheadAlarm.cancel();
    if (mayWait) this.#aheadAlarm ??= systemClock.after(AHEAD_WAIT_MS, this.flush);
    else for (const tag of singles) this.#channel.tell((raw) => raw.basicAck(tag));
  };
}
