import process from "node:process";
import { describeError } from "./error-text.ts";
import type { Sink } from "./ports/broker.ts";
import type { Observer } from "./ports/observer.ts";

/** One observer that tells each of several, and never throws. */
export function reportTo(observers: readonly Observer[]): Observer {
  const warn = (error: unknown): void =>
    process.emitWarning(`an oncehop observer threw: ${describeError(error).message}`);
  return (report) => {
    for (const observe of observers) {
      try {
        const result: unknown = observe(report);
        if (result instanceof Promise) result.catch(warn);
      } catch (error) {
        warn(error);
      }
    }
  };
}

/** `publish`, but reporting how each call ends. */
export function observedPublish(sink: Sink, report: Observer): Sink["publish"] {
  return async (message) => {
    const facts = {
      type: "published",
      name: message.type ?? "",
      eventId: message.messageId,
    } as const;
    try {
      await sink.publish(message);
    } catch (error) {
      report({ ...facts, error });
      throw error;
    }
    report({ ...facts, error: undefined });
  };
}
