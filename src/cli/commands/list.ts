import { truncate } from "../../application/error-text.ts";
import { ago, type Answer, table } from "../answer.ts";
import type { Context } from "../context.ts";
import { describeExtent } from "../parking/find.ts";
import { type Facts, matcher, type ParkedMessage } from "../parking/parked-message.ts";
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
  /** How many events are parked behind these, as `blocked`. */
  blocks: number;
}

export async function list(context: Context): Promise<Answer> {
  const isChosen = matcher(context.flags);
  const groups = new Map<string, Group>();

  /** By ordered key: the group of the event that blocks it, and those that it blocks. */
  const causes = new Map<string, Group>();
  const blocked = new Map<string, Facts[]>();

  function visit(message: ParkedMessage): void {
    const {
      facts,
      history: { order },
    } = message;
    if (order && facts.reason === "blocked") {
      if (!blocked.get(order.key)?.push(facts)) blocked.set(order.key, [facts]);
    } else if (isChosen(message)) {
      const group = add(facts);
      if (order && facts.reason !== "conflict") causes.set(order.key, group);
    }
  }

  function add({ id, reason, error, parkedAt }: Facts): Group {
    const kind = `${reason} ${error.replace(VARYING, "*")}`;
    const [oldest, newest] = [parkedAt, parkedAt];
    const group = groups.get(kind) ?? {
      reason,
      error,
      count: 0,
      oldest,
      newest,
      ids: [],
      blocks: 0,
    };
    groups.set(kind, group);
    group.count++;
    if (group.ids.length < MAX_EXAMPLES) group.ids.push(id);
    if (!parkedAt) return group;
    if (!group.oldest || parkedAt < group.oldest) group.oldest = parkedAt;
    if (!group.newest || parkedAt > group.newest) group.newest = parkedAt;
    return group;
  }

  const extent = await scan(context, {
    limit: context.flags.limit,
    visit: (messages) => messages.forEach(visit),
  });
  for (const [key, all] of blocked) {
    const cause = causes.get(key);
    if (cause) cause.blocks += all.length;
    else all.filter((facts) => isChosen({ facts })).forEach(add);
  }
  const largestFirst = [...groups.values()].sort((a, b) => b.count - a.count);
  const rows = largestFirst
    .slice(0, MAX_ROWS)
    .map(({ count, reason, oldest, newest, ids, error, blocks }) => [
      ...[count, blocks > 0 ? `${reason}, blocking ${blocks}` : reason, ago(oldest), ago(newest)],
      ...[truncate(ids[0]!, 64), truncate(error, 200)],
    ]);
  const heading = ["COUNT", "REASON", "OLDEST", "NEWEST", "FIRST ID", "FIRST ERROR"];
  const lines = rows.length > 0 ? table([heading, ...rows]) : ["no parked messages found"];
  if (groups.size > MAX_ROWS) lines.push(`and ${groups.size - MAX_ROWS} more groups; see --json`);
  return { data: { ...extent, groups: largestFirst }, lines: [...lines, describeExtent(extent)] };
}
