import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { type Channel, type ChannelModel, connect } from "amqplib";
import { Queue } from "bullmq";
import { Redis } from "ioredis";
import pg from "pg";
import {
  type NativeServer,
  startPostgres,
  startRabbitmq,
  startRedis,
} from "../scripts/services/index.ts";
import { type Broker, type Consumer, declareTopology } from "../src/index.ts";
import { doneKey } from "../src/infrastructure/cache/keys.ts";
import { migrationSql } from "../src/infrastructure/postgres/index.ts";
import { rabbitmq } from "../src/infrastructure/rabbitmq/index.ts";
import type { Job } from "./job.ts";
import { OLD_ROWS, RETRY_DELAY_MS } from "./job.ts";
import { order } from "./order.ts";

const JOBS_PER_BULK = 1000;

/** The native servers that all contenders share, and the referee's own connections to them. */
export class Servers {
  readonly urls: Pick<Job, "rabbitmq" | "redis" | "postgres">;
  readonly broker: Broker;
  readonly pool: pg.Pool;
  readonly #running: NativeServer[];
  readonly #amqp: ChannelModel;
  readonly #channel: Channel;
  readonly #redis: Redis;

  static async start(): Promise<Servers> {
    // A rewrite of the append-only file would fall into one contender's round.
    const redis = startRedis({ config: ["auto-aof-rewrite-percentage 0"] });
    // Sized as for real use: the index of ten million done rows must fit in memory.
    const postgres = startPostgres({ config: ["shared_buffers=2GB", "max_wal_size=8GB"] });
    const running = await Promise.all([startRabbitmq(), redis, postgres]);
    const amqp = await connect(running[0].url, { noDelay: true });
    return new Servers(running, amqp, await amqp.createChannel());
  }

  constructor(running: NativeServer[], amqp: ChannelModel, channel: Channel) {
    const [broker, redis, postgres] = running.map(({ url }) => url) as [string, string, string];
    this.urls = { rabbitmq: broker, redis, postgres };
    this.broker = rabbitmq(broker);
    this.pool = new pg.Pool({ connectionString: postgres });
    this.#running = running;
    this.#amqp = amqp;
    this.#channel = channel;
    this.#redis = new Redis(redis);
  }

  async describe(): Promise<string> {
    const redis = /redis_version:(\S+)/.exec(await this.#redis.info("server"))![1];
    const [postgres] = (await this.pool.query<{ server_version: string }>("SHOW server_version"))
      .rows;
    const { version } = this.#amqp.connection.serverProperties;
    return `RabbitMQ ${version}, Redis ${redis} with AOF, Postgres ${postgres!.server_version.split(" ")[0]}`;
  }

  /** Gives the consumer empty queues, and empties both stores. */
  async reset(consumer: Consumer): Promise<void> {
    const { queue } = consumer;
    for (const name of [queue, `${queue}.retry.${RETRY_DELAY_MS}`, `${queue}.parked`]) {
      await this.#channel.deleteQueue(name);
    }
    await declareTopology(this.broker, [consumer]);
    await this.#redis.flushall("SYNC");
    await this.pool.query(`
      DROP SCHEMA IF EXISTS oncehop CASCADE;
      DROP TABLE IF EXISTS inbox, ledger;
      CREATE TABLE inbox (id text PRIMARY KEY, done_at timestamptz NOT NULL DEFAULT now());
      CREATE INDEX ON inbox (done_at);
      CREATE TABLE ledger (event_id text NOT NULL)`);
  }

  /** Once, since it is slow: markers and an inbox that have been in use for a long time. */
  async fill(schema: string): Promise<void> {
    const found = await this.pool.query("SELECT FROM pg_namespace WHERE nspname = $1", [schema]);
    if (found.rowCount) return;
    const rows = `generate_series(1, ${OLD_ROWS}) AS n`;
    await this.pool.query(`${migrationSql({ schema })}
      SET LOCAL maintenance_work_mem = '1GB';
      ALTER TABLE ${schema}.done DROP CONSTRAINT done_pkey;
      INSERT INTO ${schema}.done SELECT ('bench:' || md5(n::text)::uuid)::bytea,
        now() + interval '12 hours' + n * interval '4 ms', n FROM ${rows};
      ALTER TABLE ${schema}.done ADD PRIMARY KEY (key);
      CREATE TABLE ${schema}.inbox (LIKE inbox INCLUDING DEFAULTS);
      INSERT INTO ${schema}.inbox SELECT md5(n::text)::uuid,
        now() - interval '12 hours' + n * interval '4 ms' FROM ${rows};
      ALTER TABLE ${schema}.inbox ADD PRIMARY KEY (id);
      CREATE INDEX ON ${schema}.inbox (done_at)`);
    const warm = `CREATE EXTENSION pg_prewarm;
      SELECT pg_prewarm('${schema}.done_pkey'), pg_prewarm('${schema}.inbox_pkey')`;
    for (const chore of ["VACUUM ANALYZE", "CHECKPOINT", warm]) await this.pool.query(chore);
  }

  async markDone(queue: string, ids: string[]): Promise<void> {
    await this.#redis.pipeline(ids.map((id) => ["set", doneKey(`${queue}:${id}`), "1"])).exec();
  }

  /** Fills BullMQ's queue with the same envelopes that the others get from RabbitMQ. */
  async addBullmqJobs({ queue: name, count, lines }: Job): Promise<void> {
    const queue = new Queue(name, { connection: { url: this.urls.redis } });
    for (let first = 0; first < count; first += JOBS_PER_BULK) {
      const jobs = Array.from({ length: Math.min(JOBS_PER_BULK, count - first) }, (_, index) => {
        const payload = order(first + index, lines);
        return { name, data: { event_id: crypto.randomUUID(), created_at: new Date(), payload } };
      });
      await queue.addBulk(jobs);
    }
    await queue.close();
  }

  /** In any state, failed ones too. */
  async bullmqJobsLeft(name: string): Promise<number> {
    const queue = new Queue(name, { connection: { url: this.urls.redis } });
    const left = await queue.getJobCountByTypes();
    await queue.close();
    return left;
  }

  async depth(queue: string): Promise<number> {
    return (await this.#channel.checkQueue(queue)).messageCount;
  }

  /** A closed channel's unacknowledged messages take a moment to be counted again. */
  async expectDepth(queue: string, expected: number): Promise<void> {
    await sleep(100);
    assert.equal(await this.depth(queue), expected, `messages in ${queue}`);
  }

  /** Markers and leases, and any record of a step: all but what a queue has once. */
  async redisKeys(): Promise<number> {
    const records = await this.#redis.keys("*\uFFFD*");
    return (await this.#redis.dbsize()) - records.length;
  }

  async redisCpuUs(): Promise<number> {
    const seconds = (await this.#redis.info("cpu")).matchAll(/used_cpu_(?:sys|user):(\S+)/g);
    return [...seconds].reduce((sum, [, value]) => sum + Number(value) * 1e6, 0);
  }

  async ledgerRows(): Promise<number> {
    return (await this.pool.query("SELECT FROM ledger")).rowCount!;
  }

  async stop(): Promise<void> {
    await Promise.all([
      this.broker.close(),
      this.#amqp.close(),
      this.#redis.quit(),
      this.pool.end(),
    ]);
    await Promise.all(this.#running.map((server) => server.stop()));
  }
}
