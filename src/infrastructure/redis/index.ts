export { redisStore, type RedisStoreOptions } from "./redis-store.ts";
export type { TlsOptions } from "../tls.ts";
