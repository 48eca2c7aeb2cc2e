import type { Consumer } from "../consumer/consumer.ts";
import type { Handler } from "../consumer/handler.ts";
import { quote } from "../error-text.ts";
import { OncehopError } from "../errors.ts";
import { matchesTopic } from "../topic.ts";
import type { History } from "./history.ts";

/** The position of the handler for a message: by its AMQP type, or else by its original route. */
export function dispatch({ handlers }: Consumer, type: string | undefined, route: History): number {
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
