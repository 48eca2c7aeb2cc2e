// The keys that the user's functions make of an event: its business key, and those of its rate limit and its order.

import type { Handler } from "../consumer/handler.ts";
import { describeError } from "../error-text.ts";
import { hasCode, ignore } from "../errors.ts";
import type { ReceivedEvent } from "../events/event.ts";
import { idAsText, idFault, normalizeId } from "../events/id.ts";
import type { idOf } from "../events/read-event.ts";
import { redactThrown } from "../events/redaction.ts";
import { kindOf } from "../events/schema.ts";
import { invalidMessage, type ReceivedMessage } from "../formats/format.ts";

type KeyFunction = (event: ReceivedEvent<unknown>, message: ReceivedMessage) => unknown;

/** Calls the option `name`. If it gives no key, the message is invalid. */
export function keyFrom(
  name: string,
  keyOf: KeyFunction,
  { event: definition }: Handler,
  event: ReceivedEvent<unknown>,
  message: ReceivedMessage,
): string {
  let key: unknown;
  try {
    key = keyOf(event, message);
  } catch (error) {
    if (hasCode(error, "RETRY_LATER", "INVALID_MESSAGE")) throw error;
    const fault = redactThrown(describeError(error).message, event.payload, definition.payload);
    throw invalidMessage(`${name}() threw: ${fault}`, knownId(event));
  }
  if (key instanceof Promise) key.catch(ignore);
  const fault = idFault(key, definition.limits.maxKeyBytes);
  if (fault) throw invalidMessage(`${name}() gave ${kindOf(key)}, which ${fault}`, knownId(event));
  return normalizeId(key as string);
}

/** Lets a function give an integer, as the ids of tenants and accounts often are. */
export function numbersAsText(keyOf: KeyFunction): KeyFunction {
  return (event, message) => idAsText(keyOf(event, message));
}

/** A key made from an id that is missing would be the same for every such event, so reading it fails. */
export function withLazyId(
  event: ReceivedEvent<unknown>,
  id: ReturnType<typeof idOf>,
): ReceivedEvent<unknown> {
  if (typeof id === "string") return event;
  return {
    createdAt: event.createdAt,
    payload: event.payload,
    get id(): never {
      throw id();
    },
  };
}

function knownId(event: ReceivedEvent<unknown>): string {
  return (Object.getOwnPropertyDescriptor(event, "id")?.value as string | undefined) ?? "";
}
