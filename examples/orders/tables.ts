/** The ledger and the shipments have no unique constraint: only oncehop keeps them free of repeats. */
export const TABLES = `
  CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY, cents integer NOT NULL);
  CREATE TABLE IF NOT EXISTS ledger (order_id text NOT NULL, cents integer NOT NULL, charge_id text NOT NULL);
  CREATE TABLE IF NOT EXISTS shipments (order_id text NOT NULL)`;
