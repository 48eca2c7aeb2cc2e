import type { Alarm, Clock, Purpose } from "../application/ports/clock.ts";

interface VirtualAlarm {
  readonly dueAt: number;
  readonly ms: number;
  readonly purpose: Purpose | undefined;
  readonly ring: () => void;
}

/** Time that passes only when it is told to. */
export class VirtualClock implements Clock {
  /** The next to ring is the last. */
  readonly #alarms: VirtualAlarm[] = [];
  readonly #madeAt = Date.now();
  #now = 0;

  now(): number {
    return this.#now;
  }

  epochMs(): number {
    return this.#madeAt + Math.floor(this.#now);
  }

  after(ms: number, ring: () => void, purpose?: Purpose): Alarm {
    const alarm = { dueAt: this.#now + ms, ms, ring, purpose };
    const alarms = this.#alarms;
    alarms.splice(alarms.findLastIndex(({ dueAt }) => dueAt > alarm.dueAt) + 1, 0, alarm);
    const cancel = (): void => {
      const index = alarms.lastIndexOf(alarm);
      if (index !== -1) alarms.splice(index, 1);
    };
    return { cancel };
  }

  /** Whether any alarm with no purpose that was set for less than `ms` has yet to ring. */
  hasPlainAlarmShorterThan(ms: number): boolean {
    return this.#alarms.some((alarm) => alarm.ms < ms && !alarm.purpose);
  }

  /** Moves to the next alarm and rings it. If none is due by `limit`, moves there and answers false. */
  step(limit: number): boolean {
    const next = this.#alarms.at(-1);
    if (!next || next.dueAt > limit) {
      this.#now = Math.max(this.#now, limit);
      return false;
    }
    this.#now = Math.max(this.#now, next.dueAt);
    this.#alarms.pop();
    next.ring();
    return true;
  }

  /** Moves on without ringing anything, as time does for a process whose event loop is blocked. */
  skip(ms: number): void {
    this.#now += ms;
  }
}
