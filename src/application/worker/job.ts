import type { Consumer } from "../consumer/consumer.ts";
import type { Handler } from "../consumer/handler.ts";
import { describeError } from "../error-text.ts";
import { ignore, OncehopError } from "../errors.ts";
import type { ReceivedEvent } from "../events/event.ts";
import { idFault, normalizeId } from "../events/id.ts";
import { readEvent } from "../events/read-event.ts";
import { kindOf } from "../events/schema.ts";
import { keyPrefix, storeKey } from "../guard/store-key.ts";
import type { Delivery } from "../ports/broker.ts";
import { dispatch } from "./dispatch.ts";
import type { History } from "./history.ts";

/** A delivery that has been understood, and the handler that it is for. */
export interface Job {
  readonly delivery: Delivery;
  readonly history: History;
  readonly handler: Handler;
  readonly event: ReceivedEvent<unknown>;
  readonly key: string;
  readonly storeKey: string;
  /** Set when the handler ends or is cut off. */
  handlerMs: number | undefined;
}

/** The reader rejects with `INVALID_MESSAGE` if no attempt at a delivery could ever succeed. */
export function jobReader(
  consumer: Consumer,
): (delivery: Delivery, history: History) => Promise<Job> {
  const routes = consumer.handlers.map((handler) => ({
    handler,
    prefix: keyPrefix(consumer.queue, handler.key && handler.event.name),
  }));

  return async (delivery, history) => {
    const index = consumer.dispatches ? dispatch(consumer, delivery.type, history) : 0;
    const { handler, prefix } = routes[index]!;
    const event = await readEvent(handler.event, delivery);
    const key = handler.key ? businessKey(handler, event) : event.id;
    const keyInStore = storeKey(prefix, key);
    return { delivery, history, handler, event, key, storeKey: keyInStore, handlerMs: undefined };
  };
}

function businessKey(handler: Handler, event: ReceivedEvent<unknown>): string {
  const invalid = (fault: string, cause?: unknown): OncehopError =>
    new OncehopError("INVALID_MESSAGE", `key() ${fault}`, { id: event.id, cause });
  let key: unknown;
  try {
    key = handler.key!(event);
  } catch (error) {
    throw invalid(`threw: ${describeError(error).message}`, error);
  }
  if (key instanceof Promise) key.catch(ignore);
  const fault = idFault(key, handler.event.limits.maxKeyBytes);
  if (fault) throw invalid(`gave ${kindOf(key)}, which ${fault}`);
  return normalizeId(key as string);
}
