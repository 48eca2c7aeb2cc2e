import { conflictError } from "../../application/ports/broker-errors.ts";
import type { Binding, Exchange } from "../../application/ports/broker.ts";
import { matchesTopic } from "../../application/topic.ts";

/** Exchanges and bindings, routing as RabbitMQ's do. */
export class Router {
  readonly #exchanges = new Map<string, Exchange & { bindings: Map<string, Binding> }>();

  declare({ name, type }: Exchange): void {
    const existing = this.#exchanges.get(name);
    if (!existing) this.#exchanges.set(name, { name, type, bindings: new Map() });
    else if (existing.type !== type) {
      throw conflictError("exchange", name, `its type is ${existing.type}, not ${type}`);
    }
  }

  bind(binding: Binding): void {
    const { exchange, key, to } = binding;
    this.#exchanges.get(exchange)?.bindings.set(JSON.stringify([key, to]), binding);
  }

  /** The queues that a message reaches, each once however many routes lead there. */
  route(exchange: string, routingKey: string): Set<string> {
    if (exchange === "") return new Set([routingKey]);
    const queues = new Set<string>();
    const reached = new Set([exchange]);
    for (const name of reached) {
      const { type, bindings } = this.#exchanges.get(name) ?? {};
      for (const { key, to } of bindings?.values() ?? []) {
        const matches = type === "topic" ? matchesTopic(key, routingKey) : key === routingKey;
        if (!matches && type !== "fanout") continue;
        if ("queue" in to) queues.add(to.queue);
        else reached.add(to.exchange);
      }
    }
    return queues;
  }
}
