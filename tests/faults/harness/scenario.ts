import { test } from "node:test";
import { SEED } from "./seed.ts";
import { Stage } from "./stage.ts";

/**
 * A test that sets a {@link Stage}, lets `strike` do its worst, and then has the ledger balanced.
 * `isUnfinished: true` leaves that out, for a backlog that would take too long.
 * With `short: true` it is also among those that `--short` runs.
 */
export function scenario(name, { short = false, skip = false, ...options }: any, strike) {
  if (process.env.FAULTS === "short" && !short) return;
  test(name, { skip }, async (t) => {
    const stage = new Stage(name, options, (line) => t.diagnostic(line));
    try {
      await stage.open();
      await strike(stage);
      if (!options.flaw && !options.isUnfinished) await stage.balance();
    } catch (cause) {
      for (const error of new Set(stage.crew?.members.flatMap(({ errors }) => errors))) {
        stage.say(`a worker reported: ${error}`);
      }
      throw new Error(`failed with SEED=${SEED}`, { cause });
    } finally {
      await stage.close();
    }
  });
}

/** `full` in the whole suite, and `short` under `--short`. */
export const sized = (full, short) => (process.env.FAULTS === "short" ? short : full);
