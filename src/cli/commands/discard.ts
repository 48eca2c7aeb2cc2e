import { printable } from "../../infrastructure/logging/terminal.ts";
import type { Answer } from "../answer.ts";
import { confirmDeleting, mustAsk } from "../confirm.ts";
import type { Context } from "../context.ts";
import { Release } from "../parking/release.ts";
import { describeSweep, sweep } from "../parking/sweep.ts";

const VERBS: [string, string] = ["discarded", "would discard"];
const always = (): Promise<boolean> => Promise.resolve(true);

export async function discard(context: Context): Promise<Answer> {
  const { consumer, flags } = context;
  if (!mustAsk(context)) return discardFirst(context, Infinity);

  const preview = await sweep({ ...context, flags: { ...flags, "dry-run": true } }, always);
  if (preview.failure) throw new Error(preview.failure);
  if (preview.count === 0) return describeSweep(context, preview, VERBS);
  const what = `${preview.count} of the ${preview.total} parked from ${printable(consumer.queue)}`;
  await confirmDeleting(what, context);
  // What was parked while the question stood was not part of it.
  return discardFirst(context, preview.total);
}

async function discardFirst(context: Context, limit: number): Promise<Answer> {
  const release = new Release(context);
  const result = await sweep(
    context,
    (message) => release.before("discard", message).then(always),
    limit,
  );
  return release.finish(describeSweep(context, result, VERBS));
}
