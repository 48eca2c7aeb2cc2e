export { prometheusMetrics, type PrometheusMetrics } from "./metrics.ts";
