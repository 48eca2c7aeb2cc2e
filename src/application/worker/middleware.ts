import type { HandlerContext } from "../consumer/handler.ts";
import type { OncehopError } from "../errors.ts";
import type { ReceivedEvent } from "../events/event.ts";

/**
 * Wraps each handler run. Call `next` once to go on, and let its error through: a middleware that
 * returns has handled the event.
 */
export type Middleware = (
  event: ReceivedEvent<unknown>,
  context: MiddlewareContext,
  next: () => Promise<void>,
) => Promise<void>;

/** What a handler is told about its run, and what only middleware is. */
export interface MiddlewareContext extends HandlerContext {
  /** The exchange that the producer used, on a retry too. */
  readonly exchange: string;
  /**
   * Resolves if the worker stops waiting for the run, at `timeoutMs` or the shutdown deadline.
   * It is for watching, never for stopping work: unlike `signal`, reading it changes no outcome.
   */
  readonly cutOff: Promise<OncehopError>;
}
