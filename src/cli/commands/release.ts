import { quote } from "../../application/error-text.ts";
import { normalizeId } from "../../application/events/id.ts";
import { idIn } from "../../application/order/holds.ts";
import { CommandError, EXIT } from "../../infrastructure/command.ts";
import type { Answer } from "../answer.ts";
import type { Context } from "../context.ts";
import { findParked } from "../parking/find.ts";
import { Release } from "../parking/release.ts";

/** For a key whose first event is lost: lets the next one run, or with --all any that comes. */
export async function release(context: Context): Promise<Answer> {
  const { consumer, flags } = context;
  const key = normalizeId(context.id);
  const releasing = new Release(context);
  const line = await releasing.lineOf(key);
  if (line.length === 0) {
    throw new CommandError(
      `the key ${quote(key)} is not held in ${quote(consumer.queue)}`,
      EXIT.notFound,
    );
  }
  const first = idIn(line[0]!.event);
  if (!flags.all && (await findParked({ ...context, id: first })).message) {
    throw new CommandError(
      `${quote(first)} is not lost but parked; replay or discard it, which releases the key`,
      EXIT.failed,
    );
  }
  const skipped = flags.all ? line : line.slice(0, 1);
  await releasing.remove(skipped);
  releasing.add(key);

  const dryRun = flags["dry-run"];
  const more = skipped.length > 1 ? ` or the ${skipped.length - 1} behind it` : "";
  const text = `${key} ${dryRun ? "would no longer wait" : "no longer waits"} for ${first}${more}`;
  return releasing.finish({ data: { dryRun, key, first, skipped: skipped.length }, lines: [text] });
}
