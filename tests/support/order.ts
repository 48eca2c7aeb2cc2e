/**
 * The first run that is out of order, as text. Runs are `{ key, place }` in the order of their starts, with
 * places that count from 0 in each key. An event may repeat, but none is skipped or runs after its successor.
 */
export function firstDisorder(runs) {
  const latest = new Map();
  for (const { key, place, hasReturned } of runs) {
    const before = latest.get(key) ?? { place: -1, isDone: true };
    const isNext = place === before.place + 1 && before.isDone;
    if (!isNext && place !== before.place) return `${key}: ${place} started after ${before.place}`;
    latest.set(key, { place, isDone: hasReturned || (!isNext && before.isDone) });
  }
}

/** Events whose `n` is under 100,000 are of key 0, the next 100,000 of key 1, and so on. */
export const KEY = 100_000;
export const orderBy = ({ payload }) => Math.floor(payload.n / KEY);

/** A handler that keeps its runs, and throws what `fails` gives. */
export function recording(fails: (n, attempt) => unknown = () => {}) {
  const runs: any[] = [];
  function handle({ payload: { n } }, { attempt }) {
    const error = fails(n, attempt);
    runs.push({ n, key: Math.floor(n / KEY), place: n % KEY, hasReturned: !error });
    if (error) throw error instanceof Error ? error : new Error("it failed");
  }
  const done = () => runs.filter(({ hasReturned }) => hasReturned).map(({ n }) => n);
  return { runs, handle, done };
}

export const publishEach = (rig, numbers) =>
  Promise.all(numbers.map((n) => rig.publish(n, { id: `e${n}` })));
