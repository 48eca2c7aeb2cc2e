import type { Result } from "./round.ts";
import { rounded } from "./tables.ts";
import { medianOf } from "./targets.ts";

const [LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP] = [170, 440, 30, 46];

/** An SVG with a bar for each contender's median rate, and a line across its slowest to fastest. */
export function barChart(title: string, contenders: Record<string, Result[]>): string {
  const rows = Object.entries(contenders)
    .map(([name, rounds]) => {
      const rates = rounds.map(({ perSecond }) => perSecond);
      return {
        name,
        median: medianOf(rounds, "perSecond"),
        low: Math.min(...rates),
        high: Math.max(...rates),
      };
    })
    .sort((a, b) => b.median - a.median);
  const scale = BAR_WIDTH / Math.max(...rows.map(({ high }) => high));
  const x = (rate: number): number => LABEL_WIDTH + Math.round(rate * scale);

  const bars = rows.map(({ name, median, low, high }, index) => {
    const y = TOP + index * ROW_HEIGHT;
    const fill = name.startsWith("oncehop") ? "#1f6feb" : "#afb8c1";
    return `<text x="${LABEL_WIDTH - 8}" y="${y + 15}" text-anchor="end">${name}</text>
<rect x="${LABEL_WIDTH}" y="${y}" width="${x(median) - LABEL_WIDTH}" height="20" fill="${fill}"/>
<path d="M${x(low)} ${y + 10}H${x(high)}" stroke="#24292f"/>
<text x="${x(high) + 6}" y="${y + 15}">${rounded(median)}</text>`;
  });
  const size = `width="${LABEL_WIDTH + BAR_WIDTH + 70}" height="${TOP + rows.length * ROW_HEIGHT + 6}"`;
  return `<svg xmlns="http://www.w3.org/2000/svg" ${size} font-family="sans-serif" font-size="13" fill="#24292f">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="26" font-size="15" font-weight="bold">${title}: messages per second</text>
${bars.join("\n")}
</svg>
`;
}
