export { storeConformance, type ConformanceCase } from "./store-conformance.ts";
export {
  TestWorker,
  type PublishedEvent,
  type ReportsOf,
  type TestWorkerOptions,
} from "./test-worker.ts";
