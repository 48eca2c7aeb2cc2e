import { AsyncResource } from "node:async_hooks";
import type { BatchContext } from "../consumer/handler.ts";
import { ignore, PermanentError } from "../errors.ts";
import type { ReceivedEvent } from "../events/event.ts";
import type { EventRun, RunState } from "../worker/event-run.ts";
import type { Job } from "../worker/read.ts";

/** What a batch's call needs of its run. */
export interface BatchRun extends RunState {
  readonly jobs: readonly Job[];
  readonly failures: ReadonlyMap<Job, unknown> | undefined;
  partOf(job: Job): EventRun;
  fail(job: Job, error: unknown): void;
}

/** Calls `handleBatch`, inside the middleware of each of its events. */
export function callBatch(run: BatchRun): unknown {
  const { jobs, runtime, lease } = run;
  let byEvent: Map<unknown, { job: Job; part?: EventRun }> | undefined;

  function find(event: ReceivedEvent<unknown>, caller: string): { job: Job; part?: EventRun } {
    const found = (byEvent ??= new Map(jobs.map((job) => [job.event, { job }]))).get(event);
    if (found) return found;
    throw new PermanentError(
      `${caller} must be given one of the batch's events itself, and not a copy or an id`,
    );
  }
  function partOf(event: ReceivedEvent<unknown>): EventRun {
    const found = find(event, "context.of");
    return (found.part ??= run.partOf(found.job));
  }
  const context: BatchContext = {
    queue: runtime.consumer.queue,
    tx: lease.tx,
    now: run.now,
    get signal() {
      return lease.signal;
    },
    of: (event) => partOf(event).context,
    fail(event, error) {
      run.refuseIfEnded("context.fail");
      run.fail(find(event, "context.fail").job, error);
    },
  };
  const call = (some: readonly Job[]): unknown =>
    jobs[0]!.handler.handleBatch!(
      some.map(({ event }) => event),
      context,
    );
  return runtime.middleware.length === 0 ? call(jobs) : callInMiddleware(run, partOf, call);
}

/** The handler is called once every event's middleware has called `next`, skipped or failed. */
async function callInMiddleware(
  run: BatchRun,
  partOf: (event: ReceivedEvent<unknown>) => EventRun,
  call: (jobs: readonly Job[]) => unknown,
): Promise<void> {
  const { jobs } = run;
  const batch = jobs.map(({ event, delivery }) => ({ event, headers: delivery.headers }));
  const admitted = new Set<Job>();
  let undecided = jobs.length;
  let callInside: typeof call | undefined;
  let decide = ignore;
  const calling = new Promise<void>(
    (resolve) => (decide = () => --undecided === 0 && resolve()),
  ).then(() => callInside?.(jobs.filter((job) => admitted.has(job))));

  async function join(job: Job): Promise<void> {
    // So that the handler is inside the span, or whatever else the first event's middleware has set up.
    callInside ??= AsyncResource.bind(call);
    admitted.add(job);
    decide();
    await calling;
    if (run.failures?.has(job)) throw run.failures.get(job);
  }
  const ends = await Promise.allSettled(
    jobs.map((job) =>
      partOf(job.event)
        .wrap(() => join(job), batch)
        .finally(() => admitted.has(job) || decide()),
    ),
  );

  const hasThrown = await calling.then(
    () => false,
    () => true,
  );
  const shared: unknown[] = [];
  for (const [index, end] of ends.entries()) {
    if (end.status === "fulfilled") continue;
    if (hasThrown && admitted.has(jobs[index]!)) shared.push(end.reason);
    else run.fail(jobs[index]!, end.reason);
  }
  if (hasThrown) throw shared[0];
}
