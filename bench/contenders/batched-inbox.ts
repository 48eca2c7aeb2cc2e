// The hand-written inbox with batches: the ids' rows and the handler's in one transaction for each.

import { connect, type ConsumeMessage } from "amqplib";
import pg from "pg";
import { BATCH_SIZE } from "../job.ts";
import { handle, job, report, settled, start } from "./meter.ts";
import { readEnvelope } from "./peer-guards.ts";

const WAIT_MS = 50;

const pool = new pg.Pool({ connectionString: job.postgres });
const connection = await connect(job.rabbitmq, { noDelay: true });
const channel = await connection.createChannel();
await channel.prefetch(job.width);

let messages: ConsumeMessage[] = [];
let timer: NodeJS.Timeout | undefined;
let acked = Promise.resolve();

async function load(batch: ConsumeMessage[]): Promise<void> {
  const events = batch.map(({ content }) => readEnvelope(JSON.parse(content.toString())));
  const client = await pool.connect();
  await client.query("BEGIN");
  const claim =
    "INSERT INTO inbox (id) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING RETURNING id";
  const { rows } = await client.query<{ id: string }>(claim, [events.map(({ id }) => id)]);
  const claimed = new Set(rows.map(({ id }) => id));
  const ids = events
    .filter(({ id }) => claimed.delete(id))
    .map(({ id, payload }) => (void handle(payload), id));
  await client.query("INSERT INTO ledger SELECT unnest($1::text[])", [ids]);
  await client.query("COMMIT");
  client.release();
}

function flush(): void {
  const batch = messages;
  messages = [];
  clearTimeout(timer);
  // One ack for the batch, which must follow those of the batches before it.
  acked = Promise.all([load(batch), acked]).then(() => {
    channel.ack(batch.at(-1)!, true);
    batch.forEach(settled);
  });
}

start();
await channel.consume(job.queue, (message) => {
  if (messages.push(message!) === 1) timer = setTimeout(flush, WAIT_MS);
  if (messages.length === BATCH_SIZE) flush();
});
await report(async () => {
  await channel.close();
  await Promise.all([connection.close(), pool.end()]);
});
