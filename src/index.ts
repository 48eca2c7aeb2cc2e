export { OncehopError, PermanentError, type ErrorCode } from "./application/errors.ts";

export {
  defineEvent,
  type Codec,
  type EventDefinition,
  type EventOptions,
  type ExchangeOption,
  type Limits,
  type ReceivedEvent,
} from "./application/events/event.ts";
export {
  createPublisher,
  type BulkPublisher,
  type Publication,
  type PublishAllOptions,
  type Publisher,
  type PublisherOptions,
  type PublishResult,
} from "./application/events/publisher.ts";
export type {
  Contents,
  Format,
  OutgoingEvent,
  ReceivedMessage,
} from "./application/formats/format.ts";
export type { StandardSchema } from "./application/events/schema.ts";
export { parseTimestamp } from "./application/events/timestamp.ts";
export type { PublishOptions } from "./application/events/write-event.ts";

export {
  defineConsumer,
  type Consumer,
  type ConsumerOptions,
  type OrderOptions,
  type QueueOptions,
} from "./application/consumer/consumer.ts";
export {
  type BatchContext,
  type BatchHandlerOptions,
  type BatchOptions,
  defineHandler,
  type Handler,
  type HandlerContext,
  type HandlerOptions,
} from "./application/consumer/handler.ts";
export type { FollowUpOptions } from "./application/effects/follow-ups.ts";
export type { Stored } from "./application/effects/step-result.ts";
export { declareTopology } from "./application/consumer/topology.ts";

export { startWorker } from "./infrastructure/start-worker.ts";
export type { Middleware, MiddlewareContext } from "./application/worker/middleware.ts";
export type {
  BreakerOptions,
  FlowOptions,
  RateLimitOptions,
} from "./application/flow/flow-options.ts";
export { RetryLater, type RetryLaterOptions } from "./application/retry-later.ts";
export type { Worker, WorkerOptions } from "./application/worker/worker.ts";

export {
  IdempotencyGuard,
  type GuardResult,
  type GuardRunOptions,
} from "./application/guard/guard.ts";
export type { GuardOptions } from "./application/guard/guard-options.ts";
export type { GuardContext } from "./application/guard/lease.ts";

export type { Broker, Headers, HeaderValue, Properties } from "./application/ports/broker.ts";
export type { Clock } from "./application/ports/clock.ts";
export type {
  DeliveryReport,
  FlowState,
  Health,
  Observer,
  ParkReason,
  Report,
} from "./application/ports/observer.ts";
export type { Records } from "./application/ports/records.ts";
export type { SortedSets } from "./application/ports/sorted-sets.ts";
export type { Claim, IdempotencyStore, StoreOptions, Ticket } from "./application/ports/store.ts";

export {
  cacheStore,
  type CacheStoreOptions,
  type KeyValueCache,
} from "./infrastructure/cache/cache-store.ts";
export { statusEndpoints, type StatusEndpoints } from "./infrastructure/http/status.ts";
export { logObserver } from "./infrastructure/logging/log-observer.ts";
export { createLogger, type Logger, type LoggerOptions } from "./infrastructure/logging/logger.ts";
export { memoryBroker, type MemoryBroker } from "./infrastructure/memory/memory-broker.ts";
export { memoryStore } from "./infrastructure/memory/memory-store.ts";
