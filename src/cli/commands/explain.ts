import { idIn } from "../../application/order/holds.ts";
import { EXIT } from "../../infrastructure/command.ts";
import { ago, type Answer, roughly } from "../answer.ts";
import type { Context } from "../context.ts";
import { assertOwnKeys, BUSINESS_KEY_HINT, inspectKeys, keysOf } from "../keys.ts";
import { describeExtent, findParked } from "../parking/find.ts";
import { holdsOf } from "../parking/release.ts";

export async function explain(context: Context): Promise<Answer> {
  const { message, matches, ...extent } = await findParked(context);
  const parked = message?.facts;
  // A parked copy links an event's id to its business key.
  const keys = new Set([...keysOf(context), ...(parked?.key ? [parked.key] : [])]);
  const states = await inspectKeys(context, [...keys]);
  await assertOwnKeys(context);
  const running = states.filter((state) => state.running).map(({ key }) => ({ key }));
  const done = states
    .filter((state) => state.done)
    .map(({ key, doneForMs }) => {
      return { key, until: doneForMs === undefined ? null : new Date(Date.now() + doneForMs) };
    });

  const lines = [
    ...done.map(({ key, until }) => `done${describeEnd(until)}: ${key}`),
    ...running.map(({ key }) => `running: a worker holds the lease on ${key}`),
  ];
  if (parked) {
    const copies = matches > 1 ? ` (the last of ${matches})` : "";
    lines.push(`parked ${ago(parked.parkedAt)}${copies} as ${parked.reason}: ${parked.error}`);
  }
  const held = await placeOf(context, keys);
  if (held) lines.push(describePlace(held));
  const found = lines.length > 0;
  if (!found) {
    lines.push(
      `not done, not running, and not among the parked (${describeExtent(extent)})`,
      "It may be waiting or between retries, its done marker may have expired, or it never came.",
      BUSINESS_KEY_HINT,
    );
  }
  const data = { done, running, parked: parked ?? null, held: held ?? null, ...extent };
  return { data, lines, exitCode: found ? undefined : EXIT.notFound };
}

/** Where an event is among the unfinished ones of its ordered key. */
interface Place {
  readonly key: string;
  readonly ahead: number;
  readonly behind: number;
  readonly first: { readonly id: string; readonly parked: boolean; readonly dueAt: Date | null };
}

async function placeOf(context: Context, events: ReadonlySet<string>): Promise<Place | undefined> {
  for (const [key, line] of await holdsOf(context)) {
    const ahead = line.findIndex(({ event }) => events.has(event));
    if (ahead === -1) continue;
    const { event, dueAt, isParked = false } = line[0]!;
    const first = {
      id: idIn(event),
      parked: isParked,
      dueAt: dueAt && !isParked ? new Date(dueAt) : null,
    };
    return { key, ahead, behind: line.length - ahead - 1, first };
  }
  return undefined;
}

function describePlace({ key, ahead, behind, first }: Place): string {
  const due = first.dueAt ? `due at ${first.dueAt.toISOString()}` : "on its way";
  const state = first.parked ? "parked or lost" : due;
  if (ahead === 0) return `holds the key ${key}, with ${behind} behind it, and is ${state}`;
  const others = ahead > 1 ? ` and ${ahead - 1} more` : "";
  return `waits behind ${first.id}${others} for the key ${key}; ${first.id} is ${state}`;
}

function describeEnd(until: Date | null): string {
  if (!until) return "";
  return `, and remembered until ${until.toISOString()} (${roughly(+until - Date.now())} from now)`;
}
