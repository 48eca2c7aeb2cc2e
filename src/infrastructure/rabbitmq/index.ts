export { rabbitmq, type RabbitmqOptions } from "./broker.ts";
export type { TlsOptions } from "../tls.ts";
