// A --config module. QUEUE names its consumer's queue, and SCHEMA, if set, chooses Postgres.
import * as v from "valibot";
import { defineConsumer, defineEvent } from "../../src/index.ts";
import { rabbitmq } from "../../src/infrastructure/rabbitmq/index.ts";
import { redisStore } from "../../src/infrastructure/redis/index.ts";
import { ownPostgresStore } from "../support/postgres.ts";

const { QUEUE: queue = "", SCHEMA: schema, RABBITMQ_URL = "", REDIS_URL = "" } = process.env;
const event = defineEvent({ routingKey: queue, payload: v.object({ n: v.number() }) });
const key = ({ payload }) => `order:${payload.n}`;

export const broker = rabbitmq(RABBITMQ_URL);
export const store = schema ? ownPostgresStore({ schema }) : redisStore(REDIS_URL);
export const consumers = [defineConsumer({ queue, event, key, retryDelaysMs: [20], handle() {} })];
