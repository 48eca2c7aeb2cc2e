import { pauseQueue, resumeQueue } from "../../application/flow/queue-record.ts";
import { recordedVirtualHost } from "../../application/guard/virtual-host.ts";
import { type Answer, roughly } from "../answer.ts";
import type { Context } from "../context.ts";
import { assertOwnKeys } from "../keys.ts";

export async function pause(context: Context): Promise<Answer> {
  const { store, consumer, progress } = context;
  const { queue } = consumer;
  await assertOwnKeys(context);
  const { paused } = await pauseQueue(store, queue);
  // A misspelt name or the wrong store would otherwise look like success.
  if ((await recordedVirtualHost(store, queue)) === undefined) {
    progress.warn(`no worker of ${queue} has used this store; check the name and the settings`);
  }
  const line = paused
    ? `${queue} was paused already`
    : `paused ${queue}; running handlers finish, and no more start until "oncehop resume"`;
  return { data: { queue, paused: true, changed: !paused }, lines: [line] };
}

export async function resume(context: Context): Promise<Answer> {
  const { queue } = context.consumer;
  await assertOwnKeys(context);
  const { paused, "retry-later": waitMs } = await resumeQueue(context.store, queue);
  const early = waitMs ? `, ${roughly(waitMs)} before the end of its RetryLater` : "";
  const changed = Boolean(paused ?? waitMs);
  const line = changed ? `resumed ${queue}${early}` : `${queue} was not paused`;
  return { data: { queue, paused: false, changed }, lines: [line] };
}
