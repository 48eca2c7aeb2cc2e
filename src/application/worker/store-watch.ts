import { ignore } from "../errors.ts";
import type { Alarm } from "../ports/clock.ts";
import { givesUp, isStopping, type Runtime } from "./runtime.ts";

const CHECK_EVERY_MS = 5000;

/** Checks the store at start-up and from then on, so that an idle worker's health is true too. */
export class StoreWatch {
  readonly #runtime: Runtime;
  readonly #warned = new Set<string>();
  #next: Alarm | undefined;

  constructor(runtime: Runtime) {
    this.#runtime = runtime;
  }

  /** Resolves once the store is usable. */
  async check(): Promise<void> {
    const { store, storeOutage, clock, report } = this.#runtime;
    for (const message of await storeOutage.retry(() => store.check(), givesUp(this.#runtime))) {
      if (!this.#warned.has(message)) report({ type: "warning", message });
      this.#warned.add(message);
    }
    if (isStopping(this.#runtime)) return;
    this.#next = clock.after(CHECK_EVERY_MS, () => void this.check().catch(ignore));
  }

  stop(): void {
    this.#next?.cancel();
  }
}
