// The guard with no broker. Variants: "oncehop" and "tuned".

import { order } from "../order.ts";
import { handle, inParallel, job, report } from "./meter.ts";
import { tunedGuard } from "./peer-guards.ts";

async function oncehopGuard(): Promise<{
  run(id: string, work: () => unknown): Promise<unknown>;
  close(): Promise<void>;
}> {
  const { IdempotencyGuard } = await import("../../src/index.ts");
  const { redisStore } = await import("../../src/infrastructure/redis/index.ts");
  const store = redisStore(job.redis);
  await store.check();
  const guard = new IdempotencyGuard(store, { scope: job.queue });
  return { run: (id, work) => guard.run(id, work), close: () => store.close() };
}

const guard = await (job.variant === "tuned" ? tunedGuard() : oncehopGuard());
const payload = order(0);
inParallel((n) => guard.run(crypto.randomUUID(), () => handle({ ...payload, n })));
await report(() => guard.close());
