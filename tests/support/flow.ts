/** The most of these times that fall in any one window of `ms`. */
export function busiest(times, ms) {
  const sorted = times.toSorted((a, b) => a - b);
  let most = 0;
  for (let first = 0, last = 0; last < sorted.length; last++) {
    while (sorted[last] - sorted[first] >= ms) first++;
    most = Math.max(most, last - first + 1);
  }
  return most;
}

/** The share of a limit that the starts reached, after the first window's burst. */
export function shareOf({ max, perMs }, times) {
  const sorted = times.toSorted((a, b) => a - b);
  const windows = Math.floor((sorted.length - 1) / max);
  return (windows * perMs) / (sorted[windows * max] - sorted[0]);
}

export const statesOf = (rig) => rig.of("flow").map(({ state }) => state);
