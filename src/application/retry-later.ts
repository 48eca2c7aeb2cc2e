import { quote } from "./error-text.ts";
import { OncehopError } from "./errors.ts";
import { invalidOptions } from "./options.ts";

/** After this much waiting in all, asking for more parks the event: nothing loops for ever. */
export const MAX_DEFERRED_MS = 86_400_000;

/** What {@link RetryLater} takes. */
export interface RetryLaterOptions extends ErrorOptions {
  /** With `"queue"`, no worker starts any event of the queue for that long. Default: `"event"`. */
  scope?: "event" | "queue";
}

/**
 * Throw this from a handler, a codec or a schema to run again in no less than `ms`, as a `Retry-After` asks. It spends no
 * attempt. An event that asks for more than 24 hours in all is parked as `exhausted`.
 */
export class RetryLater extends OncehopError {
  override name = "RetryLater";
  /** The least time to wait. */
  readonly ms: number;
  /** Who waits. */
  readonly scope: "event" | "queue";

  constructor(ms: number, options?: RetryLaterOptions) {
    if (typeof ms !== "number" || Number.isNaN(ms)) {
      throw invalidOptions(
        "RetryLater",
        `ms must be a number of milliseconds, not ${typeof ms === "number" ? ms : typeof ms}`,
      );
    }
    const scope: string = options?.scope ?? "event";
    if (scope !== "event" && scope !== "queue") {
      throw invalidOptions(
        "RetryLater",
        `scope must be event or queue, not ${quote(String(scope))}`,
      );
    }
    super("RETRY_LATER", `asked to wait ${ms} ms; an event may wait 24 hours in all`, options);
    this.scope = scope;
    this.ms = Math.max(Math.ceil(ms), 0);
  }
}
