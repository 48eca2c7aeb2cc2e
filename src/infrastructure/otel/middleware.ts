import {
  type Context,
  context as contexts,
  ROOT_CONTEXT,
  type Span,
  trace,
} from "@opentelemetry/api";
import type { Headers } from "../../application/ports/broker.ts";
import type { Middleware, MiddlewareContext } from "../../application/worker/middleware.ts";
import { contextIn, headersFor, markFailed, startSpan } from "./spans.ts";

/** The span of one run, which the events of a batch share. */
interface Process {
  readonly span: Span;
  readonly context: Context;
  readonly headers: Headers;
  unfinished: number;
}

/**
 * Gives each handler run a consumer span, a child of the span that sent the message, and passes its
 * context on to the run's follow-ups. A batch has one span, linked to those of its events.
 * Put it first, so that other middleware runs inside the span.
 */
export function tracingMiddleware(): Middleware {
  const ofBatches = new WeakMap<object, Process>();
  return async (event, run, next) => {
    const process = (run.batch && ofBatches.get(run.batch)) ?? startProcess(event.id, run);
    if (run.batch) ofBatches.set(run.batch, process);
    process.unfinished++;
    run.carry(process.headers);

    const handling = contexts.with(process.context, next);
    // A handler that hangs may never settle, and a span that never ends is never exported.
    const cutOff = run.cutOff.then((reason) => Promise.reject(reason));
    await Promise.race([handling, cutOff]).catch((error: unknown) =>
      markFailed(process.span, error),
    );
    if (--process.unfinished === 0) process.span.end();
    return handling;
  };
}

function startProcess(id: string, run: MiddlewareContext): Process {
  const { exchange, routingKey, queue, correlationId, batch } = run;
  // Not the active context: that is whatever happened to open the connection.
  const senders = (batch ?? [run]).map(({ headers }) => contextIn(headers, ROOT_CONTEXT));
  const parent = batch ? ROOT_CONTEXT : senders[0]!;
  const facts = batch
    ? { exchange, routingKey, queue }
    : { exchange, routingKey, queue, correlationId, id };
  const more = batch
    ? { "messaging.batch.message_count": batch.length }
    : { "oncehop.attempt": run.attempt };
  const span = startSpan("process", facts, parent, more, senders);
  const context = trace.setSpan(parent, span);
  return { span, context, headers: headersFor(context), unfinished: 0 };
}
