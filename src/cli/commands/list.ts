import { truncate } from "../../application/error-text.ts";
import { ago, type Answer, table } from "../answer.ts";
import type { Context } from "../context.ts";
import { describeExtent } from "../parking/find.ts";
import { type Facts, matcher } from "../parking/parked-message.ts";
import { scan } from "../parking/scan.ts";

const MAX_ROWS = 50;
const MAX_EXAMPLES = 5;

/** Errors that differ only in such a word, an id or an address say, are one group. Not "503". */
const VARYING = /[\w.:-]*(?:\d{4}|\d[a-z.]|[a-z][-_]?\d)[\w.:-]*/gi;

interface Group {
  readonly reason: string;
  /** The first message's. */
  readonly error: string;
  count: number;
  oldest: Date | undefined;
  newest: Date | undefined;
  readonly ids: string[];
}

export async function list(context: Context): Promise<Answer> {
  const isChosen = matcher(context.flags);
  const groups = new Map<string, Group>();

  function add({ id, reason, error, parkedAt }: Facts): void {
    const kind = `${reason} ${error.replace(VARYING, "*")}`;
    const [oldest, newest] = [parkedAt, parkedAt];
    const group = groups.get(kind) ?? { reason, error, count: 0, oldest, newest, ids: [] };
    groups.set(kind, group);
    group.count++;
    if (group.ids.length < MAX_EXAMPLES) group.ids.push(id);
    if (!parkedAt) return;
    if (!group.oldest || parkedAt < group.oldest) group.oldest = parkedAt;
    if (!group.newest || parkedAt > group.newest) group.newest = parkedAt;
  }

  const extent = await scan(context, {
    limit: context.flags.limit,
    visit: (messages) => messages.filter(isChosen).forEach(({ facts }) => add(facts)),
  });
  const largestFirst = [...groups.values()].sort((a, b) => b.count - a.count);
  const rows = largestFirst
    .slice(0, MAX_ROWS)
    .map(({ count, reason, oldest, newest, ids, error }) => [
      ...[count, reason, ago(oldest), ago(newest)],
      ...[truncate(ids[0]!, 64), truncate(error, 200)],
    ]);
  const heading = ["COUNT", "REASON", "OLDEST", "NEWEST", "FIRST ID", "FIRST ERROR"];
  const lines = rows.length > 0 ? table([heading, ...rows]) : ["no parked messages found"];
  if (groups.size > MAX_ROWS) lines.push(`and ${groups.size - MAX_ROWS} more groups; see --json`);
  return { data: { ...extent, groups: largestFirst }, lines: [...lines, describeExtent(extent)] };
}
