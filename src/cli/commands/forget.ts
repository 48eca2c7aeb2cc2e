import { quote } from "../../application/error-text.ts";
import { CommandError, EXIT, UsageError } from "../../infrastructure/command.ts";
import type { Answer } from "../answer.ts";
import type { Context } from "../context.ts";
import { BUSINESS_KEY_HINT, inspectKeys, keysOf } from "../keys.ts";

export async function forget(context: Context): Promise<Answer> {
  const { store, id, flags } = context;
  if (!store.forget) throw new Error("this store has no forget(key), which the command needs");
  const states = await inspectKeys(context, keysOf(context));
  const [key, ...others] = states.filter(({ done }) => done).map((state) => state.key);
  if (key === undefined) {
    throw new CommandError(`${quote(id)} has no done marker. ${BUSINESS_KEY_HINT}`, EXIT.notFound);
  }
  if (others.length > 0) {
    const keys = [key, ...others].join(" and ");
    throw new UsageError(`${keys} are each done; choose one with --event <name>`);
  }

  const dryRun = flags["dry-run"];
  if (!dryRun) await store.forget(key);
  const line = dryRun ? `would forget ${key}` : `forgot ${key}; it runs when it is next delivered`;
  return { data: { dryRun, key }, lines: [line] };
}
