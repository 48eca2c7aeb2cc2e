// The program that the orders scenario's crew runs: the example's own consumers.

import { connect } from "../../../examples/orders/system.ts";
import { startWorker } from "../../../src/index.ts";
import { record, settings } from "./recorder.ts";

const { broker, store, consumers, close } = connect(settings.urls, settings.tuning);
let runs = 0;

function observe({ type, eventId, error }: any) {
  if (type === "started") record({ type: "began", run: runs++, id: eventId });
  else if (["duplicate", "retried", "parked"].includes(type))
    record({ type, error: error?.message });
}

const worker = await startWorker({ broker, store, consumers, observers: [observe] });
process.once("SIGTERM", () => void worker.stop().then(close));
record({ type: "started" });
