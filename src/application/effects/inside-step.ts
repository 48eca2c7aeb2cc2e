import { AsyncLocalStorage } from "node:async_hooks";
import { quote } from "../error-text.ts";
import { PermanentError } from "../errors.ts";
import type { Ticket } from "../ports/store.ts";

// A step's record outlives a failed attempt. Follow-ups and writes through `tx` do not. Made inside
// a step, they would be thrown away with the attempt and skipped by the next: lost without a trace.

const current = new AsyncLocalStorage<{ token: string; step: string }>();

export function runInsideStep<T>(
  { token }: Ticket,
  step: string,
  work: () => T,
): Promise<Awaited<T>> {
  // Awaited in here, because an ORM's query starts only when something asks for its result.
  return current.run({ token, step }, async (): Promise<Awaited<T>> => await work());
}

export function refuseInsideStep({ token }: Ticket, what: string): void {
  const inside = current.getStore();
  if (inside?.token !== token) return;
  throw new PermanentError(
    `${what} was used inside the step ${quote(inside.step)}, which a retry would skip, ` +
      "losing its effect; use it before or after the step",
  );
}
