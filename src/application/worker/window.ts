import type { Consumer } from "../consumer/consumer.ts";
import type { Alarm, Clock } from "../ports/clock.ts";

const MAX_MESSAGES = 1000;
const MAX_PREFETCH = 65_535;
const MAX_BYTES = 64 * 2 ** 20;

/** A window that is worked through this quickly is too small, and grows by this factor. */
const GROW_WITHIN_MS = 100;
const GROWTH = 4;
/** One that is not worked through in this time holds what other workers could be doing. */
const SHRINK_AFTER_MS = 1000;

/** With no `prefetch`, the window of a queue that oncehop owns follows the work. */
export function adapts({ prefetch, declare, singleActiveConsumer }: Consumer): boolean {
  return prefetch === undefined && declare === "all" && !singleActiveConsumer;
}

/** How many unacknowledged messages one subscription asks for. */
export class Window {
  size: number;
  readonly #clock: Clock;
  readonly #least: number;
  readonly #adapts: boolean;
  /** With batches: what fills every slot. The window is then as near to that as memory allows. */
  readonly #forBatches: number | undefined;
  #meanBytes = 0;
  readonly #resize: (hasShrunk: boolean) => Promise<void>;
  #held = 0;
  #heldBytes = 0;
  /** Of the deliveries that have ended since `#periodBeganAt`: how many, and the largest. */
  #ended = 0;
  #largest = 0;
  #periodBeganAt = -Infinity;
  #endedSinceAlarm = 0;
  #alarm: Alarm | undefined;
  #resizes = 0;

  constructor(consumer: Consumer, clock: Clock, resize: (hasShrunk: boolean) => Promise<void>) {
    const { prefetch, concurrency, batchSize } = consumer;
    const full = Math.min(concurrency * batchSize, MAX_PREFETCH);
    this.size = this.#least = prefetch ?? (adapts(consumer) ? concurrency : full);
    this.#adapts = adapts(consumer) && batchSize === 1;
    this.#forBatches = adapts(consumer) && batchSize > 1 ? full : undefined;
    this.#clock = clock;
    this.#resize = resize;
  }

  /** Answers false for a delivery that a large window has brought and that memory has no room for. */
  take(bytes: number): boolean {
    if (this.#forBatches) this.#growForBatches(this.#forBatches, bytes);
    const isLarge = this.size > this.#least || this.#resizes > 0;
    if (isLarge && this.#held >= this.#least && this.#heldBytes + bytes > MAX_BYTES) {
      this.#change(this.#least);
      return false;
    }
    this.#held++;
    this.#heldBytes += bytes;
    return true;
  }

  /** For each delivery that was taken. One that was given back shows nothing of the work's pace. */
  release(bytes: number, wasWorkedOn: boolean, mayGrow: boolean): void {
    this.#held--;
    this.#heldBytes -= bytes;
    if (!this.#adapts || !wasWorkedOn) return;
    this.#endedSinceAlarm++;
    const now = this.#clock.now();
    if (now - this.#periodBeganAt > GROW_WITHIN_MS) {
      this.#periodBeganAt = now;
      this.#ended = this.#largest = 0;
    }
    this.#largest = Math.max(this.#largest, bytes);
    if (++this.#ended <= this.size || this.#resizes > 0 || !mayGrow) return;
    const fitting = Math.floor(MAX_BYTES / 2 / this.#largest);
    const size = Math.min(this.size * GROWTH, MAX_MESSAGES);
    if (size > this.size && size <= fitting) this.#change(size);
  }

  close(): void {
    this.#alarm?.cancel();
  }

  #growForBatches(full: number, bytes: number): void {
    // It rises quickly and falls slowly, so that large messages are not forgotten after a few small ones.
    this.#meanBytes +=
      (bytes - this.#meanBytes) / (this.#meanBytes === 0 ? 1 : bytes > this.#meanBytes ? 4 : 16);
    const size = Math.min(Math.floor(MAX_BYTES / 2 / (this.#meanBytes + 1)), full);
    // Only once it is full: what is on its way during a change comes again, as redelivered.
    const isDue =
      this.#held + 1 >= this.size && this.#resizes === 0 && this.#heldBytes < MAX_BYTES / 2;
    if (isDue && size > this.size && (size === full || size >= 2 * this.size)) this.#change(size);
  }

  #change(size: number): void {
    if (size === this.size) return;
    const hasShrunk = size < this.size;
    this.size = size;
    this.#periodBeganAt = -Infinity;
    this.#resizes++;
    void this.#resize(hasShrunk).then(() => this.#resizes--);
    this.#watchPace();
  }

  #watchPace(): void {
    this.#alarm?.cancel();
    if (this.size === this.#least || !this.#adapts) return;
    this.#endedSinceAlarm = 0;
    this.#alarm = this.#clock.after(SHRINK_AFTER_MS, () => {
      const ended = this.#endedSinceAlarm;
      if (ended >= this.size) this.#watchPace();
      else this.#change(Math.max(this.#least, Math.floor(ended / GROWTH)));
    });
  }
}
