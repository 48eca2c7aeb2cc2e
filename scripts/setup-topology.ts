import { parseArgs } from "node:util";
import { allConsumers } from "../src/consumers/all.ts";
import { createLogger, declareTopology } from "../src/index.ts";
import { runCommand } from "../src/infrastructure/command.ts";
import { rabbitmq } from "../src/infrastructure/rabbitmq/index.ts";
import { loadSettings } from "../src/infrastructure/settings/settings.ts";

const HELP = `Declares the worker's exchanges, queues and bindings. Safe to run again.
It reads the worker's settings, from the environment and .env.

Usage: tsx scripts/setup-topology.ts`;

await runCommand(async () => {
  const { values } = parseArgs({ options: { help: { type: "boolean", short: "h" } } });
  if (values.help) return console.log(HELP);

  const settings = loadSettings();
  const broker = rabbitmq(settings.rabbitmq.urls, settings.rabbitmq.options);
  try {
    const queues = await declareTopology(broker, allConsumers(settings, createLogger()));
    for (const queue of queues) console.log(`ready: ${queue}`);
  } finally {
    await broker.close();
  }
});
