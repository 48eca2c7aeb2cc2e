import type { Consumer, Logger } from "../index.ts";
import { importantMessages, type ImportantMessageSettings } from "./important-messages.ts";

/** Every consumer of this service. The worker runs them, and the topology script declares them. */
export function allConsumers(settings: ImportantMessageSettings, logger: Logger): Consumer[] {
  return [importantMessages(settings, logger)];
}
