export { migrationSql } from "./migration.ts";
export { postgresStore, type PostgresStore, type PostgresStoreOptions } from "./postgres-store.ts";
export type { Transaction } from "./session.ts";
