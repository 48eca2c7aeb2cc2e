import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { startServices } from "../../scripts/services/index.ts";
import { createLogger, logObserver, type Report, startWorker } from "../../src/index.ts";
import { startPayments } from "./payments.ts";
import { startShop } from "./shop.ts";
import { connect } from "./system.ts";
import { TABLES } from "./tables.ts";

const ORDERS = 50;

const { values } = parseArgs({ options: { serve: { type: "boolean" } } });

console.log("Starting throwaway RabbitMQ and Postgres servers...");
const services = await startServices(["rabbitmq", "postgres"]);
const payments = await startPayments(0.2);
const system = connect({ ...services.urls, payments: payments.url });
const { pool, broker, store, consumers } = system;
const reports: Report[] = [];
const observer = values.serve
  ? logObserver(createLogger())
  : (report: Report) => reports.push(report);

await pool.query(TABLES);
const worker = await startWorker({ broker, store, consumers, observers: [observer] });
const shop = await startShop(pool, store);

if (values.serve) {
  console.log(`
export RABBITMQ_URL=${services.urls.rabbitmq}
export POSTGRES_URL=${services.urls.postgres}
export PAYMENTS_URL=${payments.url}
export SHOP_URL=${shop.url}

Ctrl-C stops everything.`);
} else {
  await placeOrders();
  await showBooks();
  await worker.stop();
  shop.close();
  payments.close();
  await system.close();
  await services.stop();
}

async function placeOrders(): Promise<void> {
  console.log(`Placing ${ORDERS} orders, each twice. One payment request in five fails.`);
  for (let n = 1; n <= ORDERS; n++) {
    const body = JSON.stringify({ orderId: `o-${n}`, cents: 100 * n });
    const place = (): Promise<string> =>
      fetch(`${shop.url}/orders`, { method: "POST", body }).then((response) => response.text());
    await Promise.all([place(), place()]);
  }
  const isEnd = (report: Report): boolean =>
    report.type === "parked" || (report.type === "handled" && report.queue === "shipping");
  while (reports.filter(isEnd).length < ORDERS) await sleep(50);
}

async function showBooks(): Promise<void> {
  const count = (type: Report["type"]): number =>
    reports.filter((each) => each.type === type).length;
  console.log(
    `${count("retried")} retries, ${count("postponed")} waits, ${count("parked")} parked.\n`,
  );

  const totals = async (from: string): Promise<unknown> =>
    (await pool.query(`SELECT count(*)::int AS count, sum(cents)::int AS cents FROM ${from}`))
      .rows[0];
  const charges = [...payments.charges.values()];
  console.table({
    orders: await totals("orders"),
    charges: { count: charges.length, cents: charges.reduce((sum, { cents }) => sum + cents, 0) },
    ledger: await totals("ledger"),
    shipments: await totals("shipments JOIN orders ON id = order_id"),
  });
}
