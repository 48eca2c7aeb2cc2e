import assert from "node:assert/strict";
import { Redis } from "ioredis";
import {
  redisCommand,
  startRabbitmqCluster,
  startRedisCluster,
  startSentinel,
} from "../../scripts/services/clusters.ts";
import { scenario } from "./harness/scenario.ts";

async function leaderOf({ brokers, queues }) {
  const listing = await brokers[0].ctl("list_queues", "name", "leader", "--formatter=json");
  const { leader } = JSON.parse(listing).find(({ name }) => name === queues.main);
  return brokers.find(({ nodeName }) => nodeName === leader);
}

function promoted({ until }, replica) {
  const role = async () => String(await redisCommand(replica, "ROLE"));
  return until("the replica is promoted", async () => (await role()).startsWith("master"));
}

scenario(
  "a three-node RabbitMQ cluster loses the queue's leader, twice",
  { startBrokers: startRabbitmqCluster },
  async (stage) => {
    const { crew, traffic } = stage;
    traffic.flow();
    for (const signal of ["SIGKILL", "SIGTERM"]) {
      const leader = await leaderOf(stage);
      await crew.progress(300);
      await leader.halt(signal);
      await stage.resumed(`the leader's ${signal}`);
      await crew.progress(300);
      await leader.start();
    }
  },
);

scenario(
  "Sentinel promotes a replica that is behind, and only what it missed runs again",
  { startStores: startSentinel, storeKind: "sentinel" },
  async (stage) => {
    const {
      crew,
      traffic,
      stores: [primary, replica],
    } = stage;
    traffic.flow();
    await crew.progress(500);
    await replica.signal("SIGSTOP");
    await redisCommand(primary, "CLIENT", "KILL", "TYPE", "replica");
    await crew.progress(100);
    await primary.halt("SIGKILL");
    stage.failedStore = primary;
    await replica.signal("SIGCONT");
    await promoted(stage, replica);
    await stage.resumed("the promotion");

    await traffic.repeat(traffic.confirmed);
    const { repeats, destroyed } = await stage.balance();
    assert.ok(destroyed.markers > 0 && repeats.failover > 0, "the replica had missed nothing");
  },
);

/** Hands slots from one node to another as `redis-cli --cluster reshard` does, but all at once. */
async function moveSlots(slots, from, to, meanwhile) {
  const onEach = (node, ...command) =>
    Promise.all(slots.map((slot) => node.cluster("SETSLOT", slot, ...command)));
  const [fromId, toId] = await Promise.all([from, to].map((node) => node.cluster("MYID")));
  await onEach(to, "IMPORTING", fromId);
  await onEach(from, "MIGRATING", toId);
  await meanwhile();
  for (const slot of slots) {
    for (let keys; (keys = await from.cluster("GETKEYSINSLOT", slot, 100)).length > 0;) {
      await from.migrate("127.0.0.1", to.options.port, "", 0, 30_000, "KEYS", ...keys);
    }
    await to.cluster("SETSLOT", slot, "NODE", toId);
    await from.cluster("SETSLOT", slot, "NODE", toId);
  }
}

scenario(
  "a Redis Cluster moves slots under load",
  { startStores: startRedisCluster, storeKind: "cluster", consumer: { leaseMs: 30_000 } },
  async (stage) => {
    const { crew, traffic, stores } = stage;
    const nodes = stores.map(({ port }) => new Redis(port, "127.0.0.1"));
    traffic.flow();
    await crew.progress(500);
    try {
      for (let first = 0; first < 5000; first += 500) {
        const slots = Array.from({ length: 500 }, (_, i) => first + i);
        await moveSlots(slots, nodes[0], stage.random.pick(nodes.slice(1)), () =>
          crew.progress(100),
        );
      }
      await stage.resumed("the last move");
      assert.match(await nodes[0].info("errorstats"), /errorstat_ASK.*errorstat_MOVED/s);
    } finally {
      for (const node of nodes) node.disconnect();
    }
    await traffic.repeat(traffic.confirmed);
  },
);

scenario(
  "a RabbitMQ cluster's leader freezes, and later the cluster loses its majority",
  // The other nodes answer no declaration until they give up on the frozen one: a minute by default.
  { startBrokers: () => startRabbitmqCluster({ config: ["net_ticktime = 10"] }), heartbeat: 2 },
  async (stage) => {
    const { crew, traffic, brokers } = stage;
    traffic.flow();
    const leader = await leaderOf(stage);
    await crew.progress(300);
    await leader.signal("SIGSTOP");
    await stage.resumed("the leader froze");
    await leader.signal("SIGCONT");
    await crew.progress(300);

    const majority = brokers.filter((broker) => broker !== leader);
    await Promise.all(majority.map((broker) => broker.halt("SIGKILL")));
    await Promise.all(majority.map((broker) => broker.start()));
    await stage.resumed("the majority's return");
  },
);

scenario(
  "Sentinel replaces a frozen primary",
  { startStores: startSentinel, storeKind: "sentinel" },
  async (stage) => {
    const { crew, traffic } = stage;
    const [primary, replica] = stage.stores;
    traffic.flow();
    await crew.progress(300);
    await primary.signal("SIGSTOP");
    stage.failedStore = primary;
    await promoted(stage, replica);
    await stage.resumed("the promotion");
  },
);

for (const fault of ["killed", "frozen"])
  scenario(
    `a node of a Redis Cluster is ${fault}, and comes back`,
    { startStores: startRedisCluster, storeKind: "cluster" },
    async (stage) => {
      const { crew, traffic } = stage;
      const node = stage.random.pick(stage.stores);
      traffic.flow();
      await crew.progress(300);
      await Promise.all([
        stage.noticed("waiting"),
        fault === "killed" ? node.halt("SIGKILL") : node.signal("SIGSTOP"),
      ]);
      await (fault === "killed" ? node.start() : node.signal("SIGCONT"));
      await stage.resumed("its return");
    },
  );
