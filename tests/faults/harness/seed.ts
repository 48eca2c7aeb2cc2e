import { createHash, randomInt } from "node:crypto";

/** Fixes what is published and which fault strikes whom. The machine's timing still varies. */
export const SEED = process.env.SEED || String(randomInt(1_000_000));

/** A stream of choices. Each name has its own, so that one part's draws do not shift another's. */
export function seeded(name) {
  let draws = 0;
  const fraction = () =>
    createHash("md5").update(`${SEED} ${name} ${draws++}`).digest().readUInt32BE() / 2 ** 32;
  const below = (limit) => Math.floor(fraction() * limit);
  return {
    below,
    chance: (probability) => fraction() < probability,
    pick: (items) => items[below(items.length)],
  };
}
