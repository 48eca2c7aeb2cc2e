/** The stable name of each kind of failure. docs/reference.md says what to do about each. */
export type ErrorCode =
  | "ACCESS_REFUSED"
  | "BLOCKED"
  | "BUSY"
  | "CLOSED"
  | "CONFLICT"
  | "CRASHED"
  | "INVALID_MESSAGE"
  | "INVALID_OPTIONS"
  | "INVALID_PAYLOAD"
  | "LEASE_LOST"
  | "OVERLOADED"
  | "PERMANENT"
  | "QUEUE_FULL"
  | "QUEUE_MISSING"
  | "RETRY_LATER"
  | "ROLLED_BACK"
  | "SHUTDOWN"
  | "TIMEOUT"
  | "TOO_LARGE"
  | "TOPOLOGY_CONFLICT"
  | "UNAVAILABLE"
  | "UNCONFIRMED"
  | "UNKNOWN_EVENT"
  | "UNROUTABLE";

const BRAND = Symbol.for("oncehop.error");

/** Every error that oncehop raises. Branch on `code`; the message is for people. */
export class OncehopError extends Error {
  override name = "OncehopError";
  /** What kind of failure this is. */
  readonly code: ErrorCode;
  /** The id of the event concerned, if any. Publishing again with it makes no second event. */
  readonly id: string | undefined;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions & { id?: string }) {
    super(message, options);
    this.code = code;
    this.id = options?.id;
    Object.defineProperty(this, BRAND, { value: true });
  }

  /** Also knows the errors of a second copy of the library, which a dependency may bring along. */
  static override [Symbol.hasInstance](value: unknown): boolean {
    if (this === OncehopError) return BRAND in Object(value);
    return Object.prototype.isPrototypeOf.call(this.prototype, value as object);
  }
}

/** Throw this from a handler when no retry can help: the message is parked at once. */
export class PermanentError extends OncehopError {
  override name = "PermanentError";

  constructor(message: string, options?: ErrorOptions) {
    super("PERMANENT", message, options);
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is OncehopError {
  return error instanceof OncehopError && codes.includes(error.code);
}

/** For a failure that changes nothing, such as that of a clean-up which expiry backs up. */
export function ignore(): void {}
