import { areInConflict } from "../../application/events/fingerprint.ts";
import { EXIT } from "../../infrastructure/command.ts";
import type { Answer } from "../answer.ts";
import type { Context } from "../context.ts";
import { inspectKeys } from "../keys.ts";
import { copyBack } from "../parking/copy-back.ts";
import { countQueue } from "../parking/counts.ts";
import type { ParkedMessage } from "../parking/parked-message.ts";
import { Release } from "../parking/release.ts";
import { describeSweep, sweep } from "../parking/sweep.ts";

/** How many ids an answer lists. The rest are only counted, so that memory stays flat. */
const MAX_LISTED = 100;

export async function replay(context: Context): Promise<Answer> {
  const { broker, consumer, flags, progress } = context;
  await countQueue(broker, consumer.queue);
  const done = { count: 0, events: [] as { id: string; key: string }[] };
  const tooLarge = new Set<string>();
  let conflicts = 0;
  let storeAnswers = true;

  /** Only for the answer: the worker checks for itself, so a store that is down stops nothing. */
  async function noteIfDone({ facts: { id, key }, history }: ParkedMessage): Promise<void> {
    if (key === undefined || !storeAnswers) return;
    try {
      const [state] = await inspectKeys(context, [key]);
      if (areInConflict(state!.fingerprint, history.fingerprint)) conflicts++;
      else if (state!.done && ++done.count <= MAX_LISTED) done.events.push({ id, key });
    } catch (error) {
      if (storeAnswers) progress.warn(`cannot tell which are done: ${(error as Error).message}`);
      storeAnswers = false;
    }
  }

  const release = new Release(context);
  const result = await sweep(context, async (message) => {
    await noteIfDone(message);
    await release.before("replay", message);
    if (flags["dry-run"] || (await copyBack(message, consumer.queue))) return true;
    tooLarge.add(message.facts.id);
    return false;
  });

  const answer = describeSweep(context, result, ["replayed", "would replay"]);
  const lines = [...answer.lines];
  if (done.count > 0) {
    lines.push(`already done, so the worker skips them ("oncehop forget" changes that):`);
    lines.push(...done.events.map(({ id, key }) => `  ${id}  ${key}`));
    if (done.count > MAX_LISTED) lines.push(`  and ${done.count - MAX_LISTED} more`);
  }
  if (conflicts > 0) {
    lines.push(
      `${conflicts} have the id of another event that is done, so the worker parks them again`,
    );
  }
  for (const id of tooLarge) lines.push(`still parked, too large to publish again: ${id}`);
  const data = {
    ...answer.data,
    alreadyDone: storeAnswers ? done : null,
    conflicts,
    tooLarge: [...tooLarge],
  };
  return release.finish({
    data,
    lines,
    exitCode: tooLarge.size > 0 ? EXIT.failed : answer.exitCode,
  });
}
