// For the oncehop command: oncehop --config examples/orders/oncehop.config.ts status billing

import process from "node:process";
import { connect } from "./system.ts";

const { RABBITMQ_URL: rabbitmq, POSTGRES_URL: postgres, PAYMENTS_URL: payments } = process.env;
if (!rabbitmq || !postgres || !payments) {
  throw new Error("set RABBITMQ_URL, POSTGRES_URL and PAYMENTS_URL, as --serve prints them");
}

export const { broker, store, consumers } = connect({ rabbitmq, postgres, payments });
