import { quote } from "../error-text.ts";
import { OncehopError } from "../errors.ts";

// The refusals that every broker makes, worded once.

interface Addressed {
  readonly exchange: string;
  readonly routingKey: string;
  readonly messageId?: string | undefined;
}

export function unroutableError({ exchange, routingKey, messageId: id }: Addressed): OncehopError {
  const cause = exchange
    ? `no queue is bound to the exchange ${quote(exchange)} for the key ${quote(routingKey)}`
    : `there is no queue ${quote(routingKey)}`;
  const fix = "start its consumer, or declare its topology, before publishing";
  return new OncehopError("UNROUTABLE", `${cause}; ${fix}`, { id });
}

export function queueFullError({ routingKey, messageId: id }: Addressed): OncehopError {
  const message =
    `a queue refused the message for ${quote(routingKey)}: it is at its length limit, or its ` +
    "node is down; publish again later, with the same id";
  return new OncehopError("QUEUE_FULL", message, { id });
}

export function headersTooLargeError(bytes: number, limit: number, id?: string): OncehopError {
  const message = `the headers take ${bytes} bytes, and the broker's frame_max allows ${limit}`;
  return new OncehopError("TOO_LARGE", message, { id });
}

export function missingQueueError(queues: readonly string[]): OncehopError {
  const message =
    `no queue named ${queues.map(quote).join(", ")} exists; have its owner create it, ` +
    `or let oncehop do so with the consumer's "declare" option`;
  return new OncehopError("QUEUE_MISSING", message);
}

export function conflictError(kind: "queue" | "exchange", name: string, how: string): OncehopError {
  const fix =
    kind === "queue"
      ? `match it in the consumer's options, use it as it is with declare: "side-queues", or ` +
        "empty it and delete it"
      : "give its type in defineEvent, as exchange: { name, type }";
  const message = `the ${kind} ${quote(name)} exists with other settings: ${how}. To go on, ${fix}`;
  return new OncehopError("TOPOLOGY_CONFLICT", message);
}

export function closedError(id?: string): OncehopError {
  return new OncehopError("CLOSED", "the broker has been closed", { id });
}
