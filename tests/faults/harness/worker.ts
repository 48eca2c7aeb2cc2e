// The program that a crew runs: the library through its public API, and a handler that keeps a record.

import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Cluster, Redis } from "ioredis";
import pg from "pg";
import { loadLibrary } from "../../support/release.ts";
import { choreEvent } from "./chore.ts";
import { FLAWS } from "./flaws.ts";
import { answerCensus, record, settings } from "./recorder.ts";

const { queue, store: server, flaw, shutdownTimeoutMs } = settings;
const library = await loadLibrary(settings.sources, ["rabbitmq", "redis", "postgres"]);
const { defineConsumer, defineEvent, rabbitmq, redisStore, postgresStore, startWorker } = library;
const isReleased = () => existsSync(settings.releaseFile);
let runs = 0;

async function handle({ id, payload }, context) {
  const run = runs++;
  record({ type: "began", run, id, attempt: context.attempt });
  const signal = payload.heeds ? context.signal : undefined;
  try {
    while (payload.held && !isReleased()) await sleep(10, null, { signal });
    if (payload.kills) process.kill(process.pid, "SIGKILL");
    if (payload.ms > 0) await sleep(payload.ms, null, { signal });
    signal?.throwIfAborted();
    await context.tx?.query("INSERT INTO effects VALUES ($1, $2)", [id, Date.now()]);
  } catch (error) {
    record({ type: "ended", run, outcome: "aborted" });
    throw error;
  }
  const isRefused = (payload.down || payload.waitMs) && !isReleased();
  const throws = isRefused || context.attempt <= payload.throws;
  record({ type: "ended", run, outcome: throws ? "threw" : "returned" });
  if (isRefused && payload.waitMs) throw new library.RetryLater(payload.waitMs, { scope: "queue" });
  if (throws) throw new Error("this attempt was told to fail");
}

const Next = choreEvent(`${queue}.next`, defineEvent);

/** With a transaction, each event also gets a row and a follow-up. */
async function handleBatch(events, { tx, of, fail }) {
  const first = runs;
  for (const event of events)
    record({ type: "began", run: runs++, id: event.id, attempt: of(event).attempt });
  if (events.some(({ payload }) => payload.kills)) process.kill(process.pid, "SIGKILL");
  await tx?.query("INSERT INTO effects SELECT unnest($1::text[]), $2", [
    events.map(({ id }) => id),
    Date.now(),
  ]);
  for (const [index, event] of events.entries()) {
    const throws = of(event).attempt <= event.payload.throws;
    if (throws) fail(event, new Error("this attempt was told to fail"));
    else if (tx) of(event).publish(Next, {});
    record({ type: "ended", run: first + index, outcome: throws ? "threw" : "returned" });
  }
}

/** Set up as the guide advises. */
function ownClient() {
  const nodes = server.ports.map((port) => ({ host: "127.0.0.1", port }));
  const options = { socketTimeout: 5000, enableOfflineQueue: false };
  if (server.kind === "client") return new Redis(server.url, options);
  if (server.kind === "cluster")
    return new Cluster(nodes, { redisOptions: { socketTimeout: 5000 } });
  if (server.kind === "sentinel") {
    return new Redis({
      ...options,
      sentinels: nodes.slice(2),
      name: "primary",
      failoverDetector: true,
    });
  }
}

const client = ownClient();
const pool =
  server.kind === "postgres" ? new pg.Pool({ connectionString: server.url, max: 12 }) : undefined;
const sound = {
  broker: rabbitmq(settings.rabbitmq),
  store: pool ? postgresStore(pool) : redisStore(client ?? server.url),
};
const { broker, store, consumer } = { ...sound, ...FLAWS[flaw]?.(sound) };
let health = () => ({ ready: false });

function observe({ type, for: server, error, message, eventId, drained, state }: any) {
  if (type === "handled" || type === "duplicate") return;
  const { ready } = health();
  record({
    type,
    for: server,
    error: error?.message ?? message,
    id: eventId,
    drained,
    ready,
    state,
  });
}

// Settings are JSON, so `true` stands for the function that gives an event's key.
const keyOf = ({ payload }) => payload.key;
if (settings.consumer.rateLimit?.key) settings.consumer.rateLimit.key = keyOf;
if (settings.consumer.orderBy) settings.consumer.orderBy = keyOf;

const worker = await startWorker({
  broker,
  store,
  consumers: [
    defineConsumer({
      queue,
      event: choreEvent(queue, defineEvent),
      ...(settings.consumer.batch ? { handleBatch } : { handle }),
      ...settings.consumer,
      ...consumer,
    }),
  ],
  observers: [observe],
  shutdownTimeoutMs,
});
health = () => worker.health();
answerCensus(broker, worker);

// There is no process.exit: a timer or a socket left behind keeps the process, and fails the test.
process.once("SIGTERM", () => {
  void worker.stop().then(async () => {
    await Promise.all([broker.close(), store.close()]);
    client?.disconnect();
    await pool?.on("error", () => {}).end();
  });
});
record({ type: "started" });
