import type { Context } from "../context.ts";
import { matcher, type ParkedMessage } from "./parked-message.ts";
import { type Extent, scan } from "./scan.ts";

interface Search extends Extent {
  /** The most recently parked one. */
  readonly message: ParkedMessage | undefined;
  readonly matches: number;
}

/** Looks for the id on the command line among the parked messages. */
export async function findParked(context: Context): Promise<Search> {
  const isWanted = matcher({ id: [context.id] });
  let message: ParkedMessage | undefined;
  let matches = 0;
  const extent = await scan(context, {
    limit: context.flags.limit,
    visit(messages) {
      const found = messages.filter(isWanted);
      message = found.at(-1) ?? message;
      matches += found.length;
    },
  });
  return { ...extent, message, matches };
}

export function describeExtent({ scanned, total }: Extent): string {
  return `scanned ${scanned} of ${total}${scanned < total ? "; --limit scans more" : ""}`;
}
