/** Hands out a fixed number of slots, first come, first served. */
export class Turns {
  readonly #waiting: { slots: number; start: () => void }[] = [];
  #free: number;

  constructor(slots: number) {
    this.#free = slots;
  }

  /** Gives undefined when the slots are taken at once, which spares the usual case a promise. */
  take(slots: number): Promise<void> | undefined {
    if (this.#waiting.length > 0 || this.#free < slots) {
      return new Promise((start) => this.#waiting.push({ slots, start }));
    }
    this.#free -= slots;
    return undefined;
  }

  give(slots: number): void {
    this.#free += slots;
    while (this.#waiting[0] && this.#waiting[0].slots <= this.#free) {
      const next = this.#waiting.shift()!;
      this.#free -= next.slots;
      next.start();
    }
  }
}
