import { setImmediate as nextTurn } from "node:timers/promises";

/** Moves a VirtualClock on, letting whatever each alarm started run first. */
export async function pass(clock, ms) {
  const end = clock.now() + ms;
  do await nextTurn();
  while (clock.step(end));
}
