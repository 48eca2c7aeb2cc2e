// What the scheduler is given, and what it hands a task to once that is claimed.

import type { BatchClaim } from "../batch/batch-claim.ts";
import type { Lease } from "../guard/lease.ts";
import type { Outcome } from "./fate.ts";
import type { Arrival, Job } from "./read.ts";

/** Something to do under a lease. */
export interface Task extends Arrival {
  readonly storeKey: string;
  readonly fingerprint?: string | undefined;
  readonly rateKey?: string | undefined;
  /** Default: the consumer's. */
  readonly leaseMs?: number;
  /** Nothing else of this consumer's may run beside it. */
  readonly alone?: boolean;
  /** Its events are claimed through this, and the task's own key is only the first of them. */
  readonly batch?: BatchClaim;
}

/** One call of a handler: for a job, or for the batch that it is the first of. */
export type Call = Job & Pick<Task, "batch">;

/** Given the time that the handler took, if it ran. */
export type FreeSlot = (handlerMs?: number) => void;

export interface Executor<T extends Task> {
  /**
   * Ends the lease. It calls `freeSlot` as soon as the handler has succeeded. A failure keeps its slot
   * until the outcome is known, since that may be a reason to start nothing more.
   */
  execute(task: T, lease: Lease, freeSlot: FreeSlot): Promise<Outcome>;
}
