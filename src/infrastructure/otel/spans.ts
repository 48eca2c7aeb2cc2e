import {
  type Attributes,
  type Context,
  propagation,
  type Span,
  SpanKind,
  SpanStatusCode,
  type TextMapGetter,
  trace,
} from "@opentelemetry/api";
import { describeError } from "../../application/error-text.ts";
import { OncehopError } from "../../application/errors.ts";
import type { Headers } from "../../application/ports/broker.ts";

// Names follow OpenTelemetry's semantic conventions for RabbitMQ, version 1.44.

/** What a span says about its message. The body has no place here. */
export interface Facts {
  readonly exchange: string;
  readonly routingKey: string;
  readonly queue?: string;
  readonly id?: string;
  readonly correlationId?: string | undefined;
}

export function startSpan(
  operation: "send" | "process",
  { exchange, routingKey, queue, id, correlationId }: Facts,
  parent: Context,
  more: Attributes = {},
  senders: readonly Context[] = [],
): Span {
  const route = [exchange, routingKey, queue === routingKey ? "" : queue];
  const destination = route.filter(Boolean).join(":") || "amq.default";
  const attributes = {
    "messaging.system": "rabbitmq",
    "messaging.operation.name": operation,
    "messaging.operation.type": operation,
    "messaging.destination.name": destination,
    "messaging.rabbitmq.destination.routing_key": routingKey || undefined,
    "messaging.message.id": id,
    "messaging.message.conversation_id": correlationId,
    ...more,
  };
  const kind = operation === "send" ? SpanKind.PRODUCER : SpanKind.CONSUMER;
  const links = senders
    .flatMap((sender) => trace.getSpanContext(sender) ?? [])
    .map((context) => ({ context }));
  // Looked up each time, so that it does not matter when the SDK is set up.
  const tracer = trace.getTracer("oncehop");
  return tracer.startSpan(`${operation} ${destination}`, { kind, attributes, links }, parent);
}

/** Records the kind of error and not its message, which may quote the payload. */
export function markFailed(span: Span, error: unknown): void {
  const type = error instanceof OncehopError ? error.code : describeError(error).name;
  span.setAttribute("error.type", type).setStatus({ code: SpanStatusCode.ERROR });
}

const headerText: TextMapGetter<Headers> = {
  keys: (headers) => Object.keys(headers),
  get(headers, name) {
    const value = headers[name];
    // Some clients send text as a byte array.
    if (value instanceof Uint8Array) return new TextDecoder().decode(value);
    return typeof value === "string" ? value : undefined;
  },
};

/** The context that a message carries, or `fallback` if it has none that is valid. */
export function contextIn(headers: Headers, fallback: Context): Context {
  return propagation.extract(fallback, headers, headerText);
}

export function headersFor(context: Context): Headers {
  const headers: Record<string, string> = {};
  propagation.inject(context, headers);
  return headers;
}
