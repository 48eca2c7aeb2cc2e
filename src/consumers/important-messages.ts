import {
  type ImportantMessage,
  type ImportantMessageInput,
  importantMessageSchema,
  isImportant,
} from "../domain/important-message.ts";
import {
  type Consumer,
  defineConsumer,
  defineEvent,
  type EventDefinition,
  type Limits,
  type Logger,
  parseTimestamp,
  type QueueOptions,
} from "../index.ts";

export interface ImportantMessageSettings {
  consumer: QueueOptions;
  limits: Partial<Limits>;
}

/** Sent through the default exchange, straight to the consumer's queue. */
export function importantMessageEvent({
  consumer,
  limits,
}: ImportantMessageSettings): EventDefinition<ImportantMessageInput, ImportantMessage> {
  return defineEvent({
    name: "important-message",
    routingKey: consumer.queue,
    payload: importantMessageSchema(parseTimestamp),
    limits,
  });
}

/** Logs whether each message is important. */
export function importantMessages(settings: ImportantMessageSettings, logger: Logger): Consumer {
  return defineConsumer({
    ...settings.consumer,
    event: importantMessageEvent(settings),
    breaker: true,
    handle(event, { queue }) {
      const important = isImportant(event.payload);
      logger.info({ queue, event_id: event.id, important }, "message checked");
    },
  });
}
