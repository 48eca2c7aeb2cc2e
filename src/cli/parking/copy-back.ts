import type { OncehopError } from "../../application/errors.ts";
import { ALL_REMOVED, freshHeaders } from "../../application/worker/history.ts";
import type { ParkedMessage } from "./parked-message.ts";

/** Resolves to true once the broker has confirmed a copy, and to false if none can ever be sent. */
export async function copyBack(
  { delivery, history }: ParkedMessage,
  queue: string,
): Promise<boolean> {
  // Headers that left the worker no room for a copy may leave none for the original route either.
  for (const changes of [freshHeaders(history), ALL_REMOVED]) {
    try {
      await delivery.copyTo(queue, changes, history.priority);
      return true;
    } catch (error) {
      // By code, since a config module may bring another copy of this package and its classes.
      if ((error as OncehopError).code !== "TOO_LARGE") throw error;
    }
  }
  return false;
}
