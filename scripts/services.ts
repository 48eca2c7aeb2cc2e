import { parseArgs } from "node:util";
import { ServicesUnavailable, startServices } from "./services/index.ts";

const HELP = `Usage: npm run services -- [--postgres]

Starts a throwaway RabbitMQ and Redis on free loopback ports, prints their URLs and waits.
Ctrl-C stops them and removes their data.

  --postgres         start Postgres too
  RABBITMQ_VERSION   4.2 (default) or 3.13
  REDIS_FLAVOR       redis (default) or valkey`;

const { values } = parseArgs({
  options: { postgres: { type: "boolean" }, help: { type: "boolean", short: "h" } },
});
if (values.help) {
  console.log(HELP);
  process.exit(0);
}

const services = await startServices(
  values.postgres ? ["rabbitmq", "redis", "postgres"] : ["rabbitmq", "redis"],
).catch((error: unknown) => {
  if (!(error instanceof ServicesUnavailable)) throw error;
  console.error(error.message);
  process.exit(1);
});

// Neither the servers nor a signal handler keep a process alive.
const keepAlive = setInterval(() => {}, 60_000);
const interrupted = new Promise((resolve) => process.on("SIGINT", resolve).on("SIGTERM", resolve));

for (const [name, url] of Object.entries(services.urls)) {
  console.log(`${name.toUpperCase()}_URL=${url}`);
}
console.error(`The servers are running (${services.kind}). Ctrl-C stops them.`);

await interrupted;
await services.stop();
clearInterval(keepAlive);
