import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { startPostgres } from "../../../scripts/services/index.ts";
import { startRedis } from "../../../scripts/services/redis.ts";
import { RENEWAL_SERVES_MS } from "../../../src/application/batch/batch-claim.ts";
import { delaysOf } from "../../../src/application/consumer/topology.ts";
import { rabbitmq } from "../../../src/infrastructure/rabbitmq/index.ts";
import { redisStore } from "../../../src/infrastructure/redis/index.ts";
import { ask, ownPostgresStore } from "../../support/postgres.ts";
import { startProxy } from "../../support/proxy.ts";
import { rabbitmqUrl } from "../../support/servers.ts";
import { uniqueName, until } from "../../support/until.ts";
import { Crew, PATIENCE_MS } from "./crew.ts";
import { JOURNAL_CONFIG, mergeJournals, readEffects, readJournal } from "./journal.ts";
import { assertBalanced, audit, describeLedger } from "./ledger.ts";
import { Queues } from "./queues.ts";
import { seeded } from "./seed.ts";
import { Traffic } from "./traffic.ts";

const CONSUMER = { retryDelaysMs: [100, 1000], leaseMs: 3000, doneTtlMs: 86_400_000 };

const DEFAULTS = {
  workers: 3,
  heartbeat: 15,
  /** Puts `brokerProxy` and `storeProxy` between the servers and their clients. */
  proxied: false,
  /** A scenario that harms the broker starts its own. The others share one. */
  startBrokers: undefined as any,
  startStores: async (options) => [await startRedis(options)],
  /** Or "client", "sentinel" or "cluster", for which the workers make their own ioredis client. Or "postgres". */
  storeKind: "url",
  /** Overrides for `defineConsumer` and `startWorker`, and a name from flaws.ts. */
  consumer: {},
  shutdownTimeoutMs: undefined,
  flaw: undefined,
  /** Folders of sources, which the workers take in turn. Default: today's. */
  releases: undefined,
};

/** Servers, a crew of workers and a producer, and the books on what they did. */
export class Stage {
  readonly random;
  readonly say;
  brokers: any[] = [];
  stores: any[] = [];
  brokerProxy;
  storeProxy;
  crew!: Crew;
  traffic!: Traffic;
  queues!: Queues;
  /** Events that the scenario itself may have destroyed. */
  readonly doomed = new Set<string>();
  /** A store whose last writes its replacement may never have had. */
  failedStore;

  readonly #name;
  readonly #options;
  readonly #atStart = new Map();
  #producer;
  #balanced;

  constructor(name, options, say) {
    this.#name = name;
    this.#options = { ...DEFAULTS, ...options, consumer: { ...CONSUMER, ...options.consumer } };
    this.random = seeded(`${name}: faults`);
    this.say = say;
  }

  async open() {
    const { startBrokers, startStores, consumer, flaw, shutdownTimeoutMs } = this.#options;
    const { workers, heartbeat, proxied, storeKind, releases } = this.#options;
    this.brokers = (await startBrokers?.()) ?? [];
    const isPostgres = storeKind === "postgres";
    this.stores = isPostgres
      ? [await startPostgres()]
      : await startStores({ config: JOURNAL_CONFIG });
    if (isPostgres) await ask("CREATE TABLE effects (id text, at bigint)", [], this.stores[0].url);
    const direct = startBrokers ? this.brokers.map(({ url }) => url) : [rabbitmqUrl];
    if (proxied) this.brokerProxy = await startProxy(direct[0]);
    if (proxied) this.storeProxy = await startProxy(this.stores[0].url);

    const queue = uniqueName("faults");
    const urls = (proxied ? [this.brokerProxy.url] : direct).map(
      (url) => `${url}?heartbeat=${heartbeat}`,
    );
    const ports = this.stores.map(({ port }) => port);
    const store = { kind: storeKind, url: (this.storeProxy ?? this.stores[0]).url, ports };
    this.#producer = rabbitmq(urls);
    this.traffic = new Traffic(this.#producer, queue, seeded(`${this.#name}: traffic`));
    this.traffic.keys = consumer.orderBy ? 1000 : 0;
    this.queues = new Queues(direct, queue, delaysOf(consumer));
    this.crew = new Crew({
      queue,
      rabbitmq: urls,
      store,
      consumer,
      flaw,
      shutdownTimeoutMs,
      releases,
    });
    await this.crew.fill(workers);
    // A pool has as many connections as it last needed, so leaks are looked for on Redis alone.
    for (const member of isPostgres ? [] : this.crew.living)
      this.#atStart.set(member, (await member.census()).holds);
  }

  until(what, probe) {
    return until(what, probe, PATIENCE_MS);
  }

  /** Waits until every worker has, from now on, reported `type` with an error that matches. */
  noticed(type, pattern = /./) {
    const since = Date.now();
    const matches = ({ at, error, ready }) => at >= since && !ready && pattern.test(error);
    return this.until(`every worker is ${type} with ${pattern}, and not ready`, () =>
      this.crew.living.every((member) => member.said(type).some(matches)),
    );
  }

  /** Waits until every worker runs an event that is published from now on, and says how long. */
  async resumed(after) {
    const since = Date.now();
    const firstNew = this.traffic.chores.length;
    const isNew = ({ id }) => Number(id) >= firstNew;
    await this.until(`every worker has resumed after ${after}`, () =>
      this.crew.living.every((member) => member.read().runs.slice(-200).some(isNew)),
    );
    if (after) this.say(`resumed ${((Date.now() - since) / 1000).toFixed(1)} s after ${after}`);
  }

  /** Calls `operation` as the command would, with a store of its own and the queue's name. */
  async operate(operation) {
    const { url } = this.stores[0];
    const isPostgres = this.#options.storeKind === "postgres";
    const store = isPostgres ? ownPostgresStore({ url, schema: "oncehop" }) : redisStore(url);
    return operation(store, this.queues.main).finally(() => store.close());
  }

  /** Resets every connection to either server. */
  cutConnections() {
    this.brokerProxy.reset();
    this.storeProxy.reset();
  }

  journal() {
    if (this.#options.storeKind === "postgres") return readEffects(this.stores[0]);
    const { batch, leaseMs, doneTtlMs } = this.#options.consumer;
    const read = (store) =>
      readJournal(store, { leaseMs: leaseMs + (batch ? RENEWAL_SERVES_MS : 0), doneTtlMs });
    const sound = this.stores.filter((store) => store !== this.failedStore);
    return mergeJournals(sound.map(read), this.failedStore && read(this.failedStore));
  }

  /** Waits until the queues are empty and nothing is missing, or nothing has run for `quietMs`. */
  async settle(quietMs = PATIENCE_MS) {
    await this.traffic.stop();
    let runs = 0;
    for (let lastRunAt = Date.now(); Date.now() - lastRunAt < quietMs; await sleep(200)) {
      if (runs < (runs = this.crew.runs.length)) lastRunAt = Date.now();
      else if ((await this.queues.waiting()) === 0) {
        if (audit(await this.#evidence()).broken.lost.length === 0) return;
      }
    }
  }

  /** Waits until each first worker is ready, and holds no more than it did before the faults. */
  async assertNoLeaks(timeoutMs = PATIENCE_MS) {
    for (const [member, before] of this.#atStart) {
      let now;
      const isBack = async () => {
        now = await member.census();
        return now.ready && Object.keys(before).every((kind) => now.holds[kind] <= before[kind]);
      };
      if (!member.alive) continue;
      await until("a worker is as it was", isBack, timeoutMs).catch((cause) => {
        throw new Error(`leaked: ${JSON.stringify({ before, now })}`, { cause });
      });
    }
  }

  /** Stops the workers, and prints and gives the ledger. */
  async closeBooks() {
    await this.crew.stop();
    const evidence = await this.#evidence();
    const ledger = audit(evidence);
    this.say(describeLedger(ledger));
    return { ledger, evidence };
  }

  /** Lets the work finish, asserts that every promise was kept, and gives the ledger. */
  balance() {
    return (this.#balanced ??= (async () => {
      await this.settle();
      await this.assertNoLeaks();
      const { ledger, evidence } = await this.closeBooks();
      assertBalanced(ledger, evidence);
      assert.ok(ledger.done > 0, "nothing was done");
      return ledger;
    })());
  }

  async close() {
    this.traffic?.stop().catch(() => {});
    await Promise.all([this.crew?.dispose(), this.#producer?.close()]);
    await Promise.all([this.brokerProxy?.close(), this.storeProxy?.close()]);
    if (this.brokers.length === 0) await this.queues?.delete();
    await Promise.all([...this.brokers, ...this.stores].map((server) => server.stop()));
  }

  /** Runs are read first: the lease of each is then certain to be in the journal. */
  async #evidence() {
    const { traffic, doomed } = this;
    const parked = await this.queues.parked();
    const isOrdered = "orderBy" in this.#options.consumer;
    return {
      traffic,
      doomed,
      parked,
      isOrdered,
      runs: this.crew.runs,
      journal: await this.journal(),
    };
  }
}
