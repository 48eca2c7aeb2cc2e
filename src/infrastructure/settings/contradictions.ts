import * as v from "valibot";
import { defineConsumer } from "../../application/consumer/consumer.ts";
import { defineEvent } from "../../application/events/event.ts";
import { rabbitmq } from "../rabbitmq/broker.ts";
import { redisStore } from "../redis/redis-store.ts";
import type { Settings } from "./settings.ts";

/** Pairs of the library's words for an option and the variable that sets it. */
type Glossary = Readonly<Record<string, string>>;

const CONSUMER_GLOSSARY: Glossary = {
  retryQueuePrefix: "RABBITMQ_IMPORTANT_MESSAGES_RETRY_QUEUE",
  retryDelaysMs: "RETRY_DELAYS_MS",
  timeoutMs: "HANDLER_TIMEOUT_MS",
  leaseMs: "LEASE_MS",
  doneTtlMs: "DONE_TTL_MS",
  consumerTimeoutMs: "RABBITMQ_CONSUMER_TIMEOUT_MS",
  "the queue name": "RABBITMQ_IMPORTANT_MESSAGES_QUEUE is too long: the queue name",
};

function serverGlossary(server: string): Glossary {
  return {
    "tls.ca": `${server}_TLS_CA_FILE`,
    "tls.cert": `${server}_TLS_CERT_FILE`,
    "tls.key": `${server}_TLS_KEY_FILE`,
    "tls.passphrase": `${server}_TLS_KEY_PASSPHRASE`,
    tls: `${server}_TLS_*`,
    "certificates are given": `${server}_TLS_* is set`,
    "the URL is plain text": `${server}_URL is unset or plain text`,
  };
}

/**
 * The ways in which valid settings defeat each other. The rules are the library's: this builds
 * what the worker will build, none of which connects yet, and rewords what is refused.
 */
export function findContradictions(settings: Settings): string[] {
  const { consumer, rabbitmq: broker, redis } = settings;
  const event = defineEvent({ routingKey: consumer.queue, payload: v.unknown() });
  return [
    ...refusal(() => rabbitmq(broker.urls, broker.options), serverGlossary("RABBITMQ")),
    ...refusal(() => redisStore(redis.url, redis.options), serverGlossary("REDIS")),
    ...refusal(() => defineConsumer({ ...consumer, event, handle() {} }), CONSUMER_GLOSSARY),
  ];
}

function refusal(build: () => unknown, glossary: Glossary): string[] {
  try {
    build();
    return [];
  } catch (error) {
    const fault = (error as Error).message.replace(/^\w+(?: ".*?")?: /, "");
    const terms = new RegExp(`\\b(?:${Object.keys(glossary).join("|")})\\b`, "g");
    return [fault.replace(terms, (term) => glossary[term] ?? term)];
  }
}
