import type { HandlerContext } from "../consumer/handler.ts";
import { ignore, type OncehopError, PermanentError } from "../errors.ts";
import type { ReceivedEvent } from "../events/event.ts";
import type { Headers } from "../ports/broker.ts";

/**
 * Wraps each handler run. Await `next` once, or return `"skip"` to mark the event done without its
 * handler. Throwing fails the attempt with that error; catching the handler's does not save it.
 */
export type Middleware = (
  event: ReceivedEvent<unknown>,
  context: MiddlewareContext,
  next: () => Promise<void>,
) => Promise<void | "skip">;

/** What a handler is told about its run, and what only middleware is. */
export interface MiddlewareContext extends HandlerContext {
  /** The exchange that the producer used, on a retry too. */
  readonly exchange: string;
  /**
   * Resolves if the worker stops waiting for the run, at `timeoutMs` or the shutdown deadline.
   * It is for watching, never for stopping work: unlike `signal`, reading it changes no outcome.
   */
  readonly cutOff: Promise<OncehopError>;
  /** With `handleBatch`: every event of the batch, in one array that all of them are given. */
  readonly batch:
    readonly { readonly event: ReceivedEvent<unknown>; readonly headers: Headers }[] | undefined;
}

/**
 * Calls the middleware from `depth` inward, and then `handle`. It ends only when they all have, and
 * succeeds only if the handler did, or was skipped on purpose.
 */
export async function runMiddleware(
  layers: readonly Middleware[],
  event: ReceivedEvent<unknown>,
  context: MiddlewareContext,
  handle: () => unknown,
  warn: (message: string) => void,
  depth = 0,
): Promise<void> {
  if (depth === layers.length) return void (await handle());
  let inner: Promise<void> | undefined;
  let refusal: PermanentError | undefined;
  let hasReturned = false;

  function next(): Promise<void> {
    let call: Promise<void>;
    if (inner || hasReturned) {
      const fault = inner ? "twice" : "after it had returned";
      refusal ??= new PermanentError(`middleware[${depth}] called next() ${fault}`);
      warn(refusal.message);
      call = Promise.reject(refusal);
    } else {
      call = inner = runMiddleware(layers, event, context, handle, warn, depth + 1);
    }
    // A middleware that does not await this must not end the process.
    call.catch(ignore);
    return call;
  }

  let answer: unknown;
  try {
    answer = await layers[depth]!(event, context, next);
  } catch (error) {
    hasReturned = true;
    // Or the retry would run beside the handler.
    await inner?.catch(ignore);
    if (!refusal || error !== refusal) throw error;
  }
  hasReturned = true;
  if (inner) return inner;
  if (answer === "skip") return;
  throw new PermanentError(
    `middleware[${depth}] returned without calling next(); await it, or return "skip" to mark ` +
      "the event done without its handler",
  );
}
