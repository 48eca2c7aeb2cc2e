/** The passing of time. Tests supply one that they move by hand. */
export interface Clock {
  /** Milliseconds on a scale that never goes back. Only differences mean anything. */
  now(): number;
  /** Milliseconds since 1970, for a time that another process must understand. */
  epochMs(): number;
  /** Calls `ring` once, `ms` from now. Cheap enough to call for every message. */
  after(ms: number, ring: () => void): Alarm;
}

/** A pending call from {@link Clock.after}. */
export interface Alarm {
  /** Does nothing once the alarm has rung. */
  cancel(): void;
}

export function sleep(clock: Clock, ms: number): Promise<void> {
  return new Promise((resolve) => clock.after(ms, resolve));
}

/** Settles as `work` does, or as `late` does if `ms` pass first. The work is not stopped. */
export function within<T, Late>(
  clock: Clock,
  ms: number,
  work: Promise<T>,
  late: () => Late | Promise<Late>,
): Promise<T | Late> {
  return new Promise((resolve, reject) => {
    const alarm = clock.after(ms, () => resolve(late()));
    void work.then(resolve, reject).then(() => alarm.cancel());
  });
}
