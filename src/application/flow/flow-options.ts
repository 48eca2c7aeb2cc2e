import * as v from "valibot";
import type { ReceivedEvent } from "../events/event.ts";
import type { ReceivedMessage } from "../formats/format.ts";
import * as option from "../options.ts";
import { MAX_DEFERRED_MS } from "../retry-later.ts";

/** What protects the services that a consumer's handlers call. */
export interface FlowOptions<Payload = unknown> {
  /** Limits handler starts across all workers. Default: no limit. */
  rateLimit?: RateLimitOptions<Payload>;
  /** Stops this worker's starts while every event fails, and spends no attempts. Default: false. */
  breaker?: boolean | BreakerOptions;
}

/** A consumer's `rateLimit`. */
export interface RateLimitOptions<Payload = unknown> {
  /** Most handler starts, retries included, in any `perMs`. */
  max: number;
  /** The length of that window, up to one day. */
  perMs: number;
  /** Gives each key, such as a tenant, a limit of its own. Default: one limit for all. */
  key?: (event: ReceivedEvent<Payload>, message: ReceivedMessage) => string | number | bigint;
  /** Consumers with the same name share the limit. Default: it is this queue's alone. */
  name?: string;
}

/** A consumer's `breaker`. */
export interface BreakerOptions {
  /** How many different events must fail, with no success between them. Default: 10. */
  failures?: number;
  /** Whether an error counts. One that does not spends its attempt as usual. Default: all do. */
  when?: (error: unknown) => boolean;
  /** The longest wait from one probe's end to the next. Default: 1000. */
  probeMs?: number;
}

const always = (): boolean => true;

export const rateLimitOption: v.GenericSchema<RateLimitOptions | undefined> = v.optional(
  option.optionsOf({
    max: option.wholeNumber(1),
    perMs: option.wholeNumber(1, MAX_DEFERRED_MS),
    key: v.optional(option.callback<RateLimitOptions["key"]>()),
    name: v.optional(option.name),
  }),
);

export const breakerOption: v.GenericSchema<unknown, Required<BreakerOptions> | undefined> = v.pipe(
  v.optional(v.unknown(), false),
  v.transform((given) => (typeof given !== "boolean" ? given : given ? {} : undefined)),
  v.optional(
    option.optionsOf({
      failures: v.optional(option.wholeNumber(1, 100_000), 10),
      when: v.optional(option.callback<(error: unknown) => boolean>(), () => always),
      probeMs: v.optional(option.wholeNumber(1, MAX_DEFERRED_MS), 1000),
    }),
  ),
);
