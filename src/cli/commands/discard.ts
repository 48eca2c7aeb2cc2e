import process from "node:process";
import { createInterface } from "node:readline";
import { CommandError, EXIT, UsageError } from "../../infrastructure/command.ts";
import { printable } from "../../infrastructure/logging/terminal.ts";
import type { Answer } from "../answer.ts";
import type { Context } from "../context.ts";
import { describeSweep, sweep } from "../parking/sweep.ts";

const VERBS: [string, string] = ["discarded", "would discard"];
const always = (): Promise<boolean> => Promise.resolve(true);

export async function discard(context: Context): Promise<Answer> {
  const { consumer, flags, progress, signal } = context;
  if (flags.yes || flags["dry-run"])
    return describeSweep(context, await sweep(context, always), VERBS);
  if (!process.stdin.isTTY) {
    throw new UsageError("discard deletes for good, and there is no terminal to ask on; add --yes");
  }

  const preview = await sweep({ ...context, flags: { ...flags, "dry-run": true } }, always);
  if (preview.failure) throw new Error(preview.failure);
  if (preview.count === 0) return describeSweep(context, preview, VERBS);
  progress.clear();
  const what = `${preview.count} of the ${preview.total} parked from ${printable(consumer.queue)}`;
  if (signal.aborted || !(await confirm(`Delete ${what}, for good? [y/N] `, signal))) {
    throw new CommandError("nothing was discarded", EXIT.failed);
  }
  // What was parked while the question stood was not part of it.
  return describeSweep(context, await sweep(context, always, preview.total), VERBS);
}

function confirm(question: string, signal: AbortSignal): Promise<boolean> {
  const terminal = createInterface({ input: process.stdin, output: process.stderr, signal });
  return new Promise<boolean>((resolve) => {
    // Ctrl-C and Ctrl-D close it with no answer.
    terminal.on("close", () => resolve(false));
    terminal.on("line", (answer) => resolve(/^y(?:es)?$/i.test(answer.trim())));
    terminal.setPrompt(question);
    terminal.prompt();
  }).finally(() => terminal.close());
}
