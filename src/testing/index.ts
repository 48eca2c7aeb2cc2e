export { storeConformance } from "./store-conformance.ts";
export { TestWorker, type ReportsOf, type TestWorkerOptions } from "./test-worker.ts";
