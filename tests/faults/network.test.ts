import assert from "node:assert/strict";
import { test } from "node:test";
import { Redis } from "ioredis";
import { redisStore } from "../../src/infrastructure/redis/index.ts";
import { redisUrl } from "../support/servers.ts";
import { scenario, sized } from "./harness/scenario.ts";

const PROXIES = { broker: "brokerProxy", Redis: "storeProxy" };

for (const [server, proxy] of Object.entries(PROXIES)) {
  scenario(
    `${server} connections are reset and half-closed under load`,
    { short: true, proxied: true },
    async (stage) => {
      stage.traffic.flow();
      for (let round = 0; round < sized(5, 1); round++) {
        for (const fault of ["reset", "halfClose"]) {
          await stage.crew.progress(50 + stage.random.below(150));
          stage[proxy][fault]();
          await stage.resumed(fault);
        }
      }
    },
  );
}

scenario(
  "a silent broker is noticed after two heartbeats",
  { short: true, proxied: true, heartbeat: 2 },
  async (stage) => {
    stage.traffic.flow();
    await stage.crew.progress(200);
    stage.brokerProxy.blackHole();
    await stage.noticed("disconnected", /no heartbeat for 4 s/);
    await stage.brokerProxy.restore();
    await stage.resumed("the black hole");
  },
);

scenario(
  "a broker that is silent to new connections too is waited for",
  { proxied: true, heartbeat: 2 },
  async (stage) => {
    stage.traffic.flow();
    await stage.crew.progress(200);
    stage.brokerProxy.blackHole();
    await stage.noticed("waiting", /no answer|timeout/);
    await stage.brokerProxy.restore();
    await stage.resumed("the black hole");
  },
);

for (const storeKind of ["url", "client"]) {
  scenario(
    `a silent Redis is noticed, by a store made from a ${storeKind}`,
    { proxied: true, storeKind },
    async (stage) => {
      stage.traffic.flow();
      await stage.crew.progress(200);
      stage.storeProxy.blackHole();
      await stage.noticed("waiting", /Redis/);
      await stage.storeProxy.restore();
      assert.deepEqual(stage.crew.said("warning"), []);
      await stage.resumed("the black hole");
    },
  );
}

test("a client that would wait on a silent Redis for ever is warned about", async () => {
  const client = new Redis(redisUrl);
  const warnings = await redisStore(client)
    .check()
    .finally(() => client.disconnect());
  assert.match(warnings.join(), /set its socketTimeout/);
});

scenario(
  "every connection is cut at random, while workers are killed",
  { proxied: true },
  async (stage) => {
    const { crew, traffic, random } = stage;
    traffic.flow(500);
    for (let round = 0; round < 30; round++) {
      await crew.progress(1 + random.below(200));
      stage.cutConnections();
      if (random.chance(0.3)) await crew.killOne(random);
    }
    await stage.resumed("the last cut");
  },
);

for (const [server, proxy] of Object.entries(PROXIES)) {
  const options = { proxied: true, heartbeat: 2, shutdownTimeoutMs: 1000 };

  scenario(
    `SIGTERM ends workers whose ${server} is silent, noticed or not`,
    options,
    async (stage) => {
      const { crew, traffic } = stage;
      traffic.flow();
      await crew.progress(200);
      stage[proxy].blackHole();
      await Promise.all([crew.living[0].stop(), stage.noticed("waiting")]);
      await crew.stop();
      await stage[proxy].restore();
      await crew.fill(3);
    },
  );
}

// In each of these the server has acted, and its client is cut off before it hears so.
const unheard = {
  short: true,
  proxied: true,
  workers: 1,
  consumer: { prefetch: 20, leaseMs: 30_000 },
};

async function loseReplies(proxy, act) {
  proxy.dropReplies();
  await act();
  await proxy.restore();
  proxy.reset();
}

scenario("a publish whose confirm is lost is sent again, and runs once", unheard, async (stage) => {
  const { crew, traffic, queues, until } = stage;
  await traffic.send(1, {});
  await stage.settle();
  await crew.stop();
  let sent;
  await loseReplies(stage.brokerProxy, async () => {
    sent = traffic.send(20, {});
    await until("the broker has them", async () => (await queues.waiting()) === 20);
  });
  await sent;
  await until("the broker has each twice", async () => (await queues.waiting()) === 40);
  await crew.fill(1);
  await stage.balance();
  assert.equal(crew.runs.length, 21);
});

scenario("a retry whose confirm is lost succeeds once", unheard, async (stage) => {
  const { crew, traffic, queues, until } = stage;
  await traffic.send(20, { held: true, throws: 1 });
  await until("all are running", () => crew.runs.length === 20);
  await loseReplies(stage.brokerProxy, async () => {
    crew.release();
    await until("the broker has the copies", async () => (await queues.waiting()) >= 20);
  });
  await stage.balance();
  assert.equal(crew.runs.filter(({ outcome }) => outcome === "returned").length, 20);
});

scenario(
  "a claim and a completion whose replies are lost are made again, around one run",
  unheard,
  async (stage) => {
    const { crew, traffic, storeProxy, until } = stage;
    await loseReplies(storeProxy, async () => {
      await traffic.send(20, { held: true });
      await until(
        "Redis has granted the leases",
        () => stage.journal().leases.filter(({ id }) => /^\d/.test(id)).length >= 20,
      );
    });
    await until("all are running", () => crew.runs.length === 20);
    await loseReplies(storeProxy, async () => {
      crew.release();
      await until("Redis has the markers", () => stage.journal().markers.length >= 20);
    });
    await stage.balance();
    assert.equal(crew.runs.length, 20);
    assert.deepEqual(crew.said("postponed"), [], "it waited for a lease of its own");
  },
);
