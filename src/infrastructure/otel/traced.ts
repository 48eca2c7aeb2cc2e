import { context as contexts, trace } from "@opentelemetry/api";
import { sinkOption } from "../../application/events/publisher.ts";
import { parseOptions } from "../../application/options.ts";
import type { OutgoingMessage, Sink } from "../../application/ports/broker.ts";
import { contextIn, headersFor, markFailed, startSpan } from "./spans.ts";

/** The same broker or outbox, but each publish is a producer span and carries its context. */
export function traced<Target extends Sink>(target: Target): Target {
  parseOptions("traced", sinkOption, target);

  async function publish(message: OutgoingMessage): Promise<void> {
    const { exchange, routingKey, correlationId, messageId: id, headers } = message;
    // A follow-up or an outbox row is sent after its cause has ended, and names it in its headers.
    const parent = contextIn(headers, contexts.active());
    const span = startSpan("send", { exchange, routingKey, correlationId, id }, parent);
    const context = trace.setSpan(parent, span);
    const carrying = { ...message, headers: { ...headers, ...headersFor(context) } };
    try {
      await contexts.with(context, () => target.publish(carrying));
    } catch (error) {
      markFailed(span, error);
      throw error;
    } finally {
      span.end();
    }
  }

  // Not a copy, which would lose the methods of a class and their private fields.
  return new Proxy(target, {
    get(_, name) {
      const member: unknown = name === "publish" ? publish : Reflect.get(target, name);
      return typeof member === "function" ? (member.bind(target) as unknown) : member;
    },
  });
}
