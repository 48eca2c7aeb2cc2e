import * as v from "valibot";
import * as option from "../../application/options.ts";
import type { Observer } from "../../application/ports/observer.ts";
import { printable } from "../logging/terminal.ts";
import { type KnownWorker, withWorker } from "../known-workers.ts";

/** What answers probes and scrapes. */
export interface StatusEndpoints {
  /** Give this to `startWorker`, among its `observers`. */
  readonly observe: Observer;
  /** Answers `/healthz`, `/readyz` and `/metrics`, under any prefix. Calls no server. */
  readonly fetch: (request: Request) => Promise<Response>;
}

/** The part of a prom-client registry that a scrape needs. */
interface MetricsSource {
  readonly contentType: string;
  metrics(): Promise<string>;
}

const statusOptions = option.optionsOf({
  metrics: v.optional(
    option.objectWith<MetricsSource>("metrics", "a registry, such as prometheusMetrics().registry"),
  ),
});

/** Liveness, readiness and, given a registry as `metrics`, its metrics. It opens no port. */
export function statusEndpoints(options: { metrics?: MetricsSource } = {}): StatusEndpoints {
  const { metrics } = option.parseOptions("statusEndpoints", statusOptions, options);
  let workers: KnownWorker[] = [];

  function readiness(): Response {
    if (workers.length === 0) return text(503, "no worker has started with status.observe");
    const reasons = workers.flatMap(({ health }) => health().reasons);
    return reasons.length === 0 ? text(200, "ready") : text(503, ...reasons);
  }

  async function scrape(): Promise<Response> {
    if (!metrics) return text(404, "there are no metrics; pass a registry to statusEndpoints");
    const headers = { "content-type": metrics.contentType };
    return new Response(await metrics.metrics(), { headers });
  }

  const routes = new Map<string, () => Response | Promise<Response>>([
    // To answer at all is to be alive. A restart would cure no server's outage.
    ["healthz", () => text(200, "alive")],
    ["readyz", readiness],
    ["metrics", scrape],
  ]);

  return {
    observe(report) {
      if (report.type === "starting") workers = withWorker(workers, report);
    },
    async fetch({ url, method }) {
      const route = routes.get(new URL(url).pathname.split("/").findLast(Boolean) ?? "");
      if (!route) return text(404, "not found; try /healthz, /readyz or /metrics");
      if (method === "GET") return route();
      if (method === "HEAD") return new Response(null, await route());
      return new Response(null, { status: 405, headers: { allow: "GET, HEAD" } });
    },
  };
}

/** A reason may quote a server, so neither a browser nor a terminal is left to interpret it. */
function text(status: number, ...lines: string[]): Response {
  const headers = {
    "content-type": "text/plain; charset=utf-8",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
  };
  return new Response(lines.map((line) => `${printable(line)}\n`).join(""), { status, headers });
}
