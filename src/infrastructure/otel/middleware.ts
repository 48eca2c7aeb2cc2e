import { context as contexts, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import type { Middleware } from "../../application/worker/middleware.ts";
import { contextIn, headersFor, markFailed, startSpan } from "./spans.ts";

/**
 * Gives each handler run a consumer span, a child of the span that sent the message, and passes its
 * context on to the run's follow-ups. Put it first, so that other middleware runs inside the span.
 */
export function tracingMiddleware(): Middleware {
  return async (event, run, next) => {
    const { exchange, routingKey, queue, correlationId } = run;
    // Not the active context: that is whatever happened to open the connection.
    const parent = contextIn(run.headers, ROOT_CONTEXT);
    const facts = { exchange, routingKey, queue, correlationId, id: event.id };
    const span = startSpan("process", facts, parent, { "oncehop.attempt": run.attempt });
    const context = trace.setSpan(parent, span);
    run.carry(headersFor(context));

    const handling = contexts.with(context, next);
    // A handler that hangs may never settle, and a span that never ends is never exported.
    const cutOff = run.cutOff.then((reason) => Promise.reject(reason));
    await Promise.race([handling, cutOff]).catch((error: unknown) => markFailed(span, error));
    span.end();
    return handling;
  };
}
