import { describeError } from "../../application/error-text.ts";
import { OncehopError } from "../../application/errors.ts";
import type { DeliveryReport, Observer, WorkerReport } from "../../application/ports/observer.ts";
import type { Logger } from "./logger.ts";

/** Logs what a worker does. Lines carry `queue` and `event_id`, and never a payload. */
export function logObserver(logger: Logger): Observer {
  const logRelayFailure = relaySummary(logger);
  return (report) => {
    if (report.type === "relay-failed") logRelayFailure(report);
    else if ("attempt" in report) logDelivery(logger, report);
    else logWorker(logger, report);
  };
}

const RELAY_SUMMARY_MS = 60_000;

/** Every row of an outbox can fail, again and again, so one line speaks for all since the last. */
function relaySummary(logger: Logger): (report: WorkerReport & { type: "relay-failed" }) => void {
  let failures = 0;
  let loggedAt = -Infinity;
  return ({ type, eventId, error }) => {
    failures++;
    if (performance.now() < loggedAt + RELAY_SUMMARY_MS) return;
    const fix = "see oncehop outbox list";
    logger.warn({ event_id: eventId, failures, ...errorFields(error), fix }, type);
    failures = 0;
    loggedAt = performance.now();
  };
}

/** An error as log fields. One of ours has a code, and its stack would say nothing more. */
export function errorFields(error: unknown): object {
  const { name, message, stack } = describeError(error);
  return error instanceof OncehopError
    ? { error: message, code: error.code }
    : { error: message, error_class: name, stack: stack || undefined };
}

function logDelivery(logger: Logger, report: DeliveryReport): void {
  const fields = { queue: report.queue, event_id: report.eventId, attempt: report.attempt };
  switch (report.type) {
    case "handled":
    case "duplicate":
      return logger.debug(fields, report.type);
    case "ignored":
      return logger.debug({ ...fields, ...errorFields(report.error) }, report.type);
    case "postponed": {
      const details = { ...fields, reason: report.reason };
      if (report.reason !== "unknown" && report.reason !== "breaker")
        return logger.debug(details, report.type);
      return logger.warn({ ...details, ...errorFields(report.error) }, report.type);
    }
    case "abandoned":
      // One that had not started is given back in the ordinary course of things.
      if (report.error !== undefined)
        return logger.error({ ...fields, ...errorFields(report.error) }, report.type);
      return logger[report.handlerMs === undefined ? "debug" : "warn"](fields, report.type);
    case "retried": {
      const details = { delay_ms: report.delayMs, ...errorFields(report.error) };
      return logger.warn({ ...fields, ...details }, report.type);
    }
    case "parked": {
      const details = { reason: report.reason, ...errorFields(report.error) };
      return logger[report.reason === "blocked" ? "warn" : "error"](
        { ...fields, ...details },
        report.type,
      );
    }
  }
}

function logWorker(logger: Logger, report: WorkerReport): void {
  const queue = "queue" in report ? report.queue : undefined;
  switch (report.type) {
    case "consuming":
    case "paused":
    case "stopping":
      return logger.info({ queue }, report.type);
    case "flow": {
      const { state, forMs, error } = report;
      if (state === "breaker-open") return logger.error({ queue, ...errorFields(error) }, state);
      return logger[state === "retry-later" ? "warn" : "info"]({ queue, for_ms: forMs }, state);
    }
    case "stopped":
      return logger[report.drained ? "info" : "warn"]({ drained: report.drained }, report.type);
    case "disconnected":
      return logger.warn({ queue, ...errorFields(report.error) }, report.type);
    case "waiting":
      return logger.warn({ queue, ...errorFields(report.error) }, `waiting for the ${report.for}`);
    case "recovered":
      return logger.info({ queue }, `the ${report.for} is back`);
    case "lease-lost":
      return logger.warn({ queue, event_id: report.eventId }, report.type);
    case "warning":
      return logger.warn({}, report.message);
  }
}
