import { FIGURE_NAMES, judge, medianOf, type Results, TARGETS } from "./targets.ts";
import { WORKS } from "./works.ts";

export function markdownTable(header: string[], rows: string[][]): string {
  const widths = header.map((_, i) =>
    Math.max(3, ...[header, ...rows].map((row) => row[i]!.length)),
  );
  const line = (row: string[]): string =>
    `| ${row.map((cell, i) => cell.padEnd(widths[i]!)).join(" | ")} |`;
  return [header, widths.map((width) => "-".repeat(width)), ...rows].map(line).join("\n");
}

/** Three significant digits: the rounds differ by more than that. */
export function rounded(value: number): string {
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

export function targetsTable(results: Results): string {
  const rows = TARGETS.flatMap((target) => {
    const verdict = judge(results, target);
    if (!verdict) return [];
    const { work, figure, of, goal } = target;
    const ratio = `${FIGURE_NAMES[figure]}, ${of} / ${verdict.best}`;
    const bound = `${figure === "perSecond" ? "≥" : "≤"} ${goal}`;
    return [
      [WORKS[work]!.title, ratio, verdict.ratio.toFixed(2), bound, verdict.met ? "yes" : "no"],
    ];
  });
  return markdownTable(["Work", "Ratio of medians", "Reached", "Goal", "Met"], rows);
}

export function figuresTable(results: Results): string {
  const rows = Object.entries(results).flatMap(([work, contenders]) =>
    Object.entries(contenders).map(([name, rounds], index) => {
      const timed = WORKS[work]!.job.handler === "timed";
      const values = rounds.map((round) => (timed ? round.p50Ms! : round.perSecond));
      const middle = (figure: Parameters<typeof medianOf>[1]): string =>
        rounded(medianOf(rounds, figure));
      return [
        index === 0 ? WORKS[work]!.title : "",
        name,
        timed ? `p50 ${middle("p50Ms")} ms, p99 ${middle("p99Ms")} ms` : `${middle("perSecond")}/s`,
        `${rounded(Math.min(...values))} to ${rounded(Math.max(...values))}`,
        middle("cpuUs"),
        medianOf(rounds, "redisCpuUs").toFixed(1),
        middle("peakMb"),
      ];
    }),
  );
  return markdownTable(
    ["Work", "Contender", "Median", "Spread", "CPU µs", "Redis µs", "Peak MB"],
    rows,
  );
}
