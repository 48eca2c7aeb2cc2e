import type { Consumer } from "../consumer/consumer.ts";
import type { Handler } from "../consumer/handler.ts";
import { describeError, quote } from "../error-text.ts";
import { OncehopError } from "../errors.ts";
import type { ReceivedEvent } from "../events/event.ts";
import { idFault, normalizeId } from "../events/id.ts";
import { readEvent } from "../events/read-event.ts";
import { kindOf } from "../events/schema.ts";
import { keyPrefix, storeKey } from "../guard/store-key.ts";
import type { Delivery } from "../ports/broker.ts";
import { matchesTopic } from "../topic.ts";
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

/** Rejects with `INVALID_MESSAGE` if no attempt at the delivery could ever succeed. */
export type JobReader = (delivery: Delivery, history: History) => Promise<Job>;

export function jobReader(consumer: Consumer): JobReader {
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

/** The position of the handler for a message: by its AMQP type, or else by its original route. */
function dispatch({ handlers }: Consumer, type: string | undefined, route: History): number {
  const { exchange, routingKey } = route;
  const isOnRoute = ({ event }: Handler): boolean => event.exchange?.name === exchange;
  // A message may have come through an exchange that no handler names. Then all are candidates.
  const anyWillDo = Boolean(type) || !handlers.some(isOnRoute);
  const matching = (test: (handler: Handler) => boolean): number[] =>
    handlers.flatMap((each, index) =>
      (anyWillDo || isOnRoute(each)) && test(each) ? [index] : [],
    );

  let found = matching(({ event }) =>
    type ? event.name === type : event.routingKey === routingKey,
  );
  if (!type && found.length === 0) {
    found = matching((each) =>
      each.event.exchange?.type === "fanout"
        ? isOnRoute(each)
        : each.bindings.some((key) => matchesTopic(key, routingKey)),
    );
  }
  if (found.length === 1) return found[0]!;

  const what = type ? `the type ${quote(type)}` : `the routing key ${quote(routingKey)}`;
  const known = handlers.map(({ event }) => event.name).join(", ");
  throw new OncehopError(
    "INVALID_MESSAGE",
    found.length === 0
      ? `no handler takes ${what}; this queue handles ${known}`
      : `several handlers take ${what}; the producer must set the AMQP type to one of ${known}`,
  );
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
  if (key instanceof Promise) key.catch(() => {});
  const fault = idFault(key, handler.event.limits.maxKeyBytes);
  if (fault) throw invalid(`gave ${kindOf(key)}, which ${fault}`);
  return normalizeId(key as string);
}
