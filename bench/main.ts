import { writeFileSync } from "node:fs";
import { availableParallelism, cpus } from "node:os";
import { parseArgs } from "node:util";
import { Sandbox } from "../scripts/services/sandbox.ts";
import { barChart } from "./chart.ts";
import { replaceSection } from "./page.ts";
import { runRound } from "./round.ts";
import { Servers } from "./servers.ts";
import { figuresTable, rounded, targetsTable } from "./tables.ts";
import type { Results } from "./targets.ts";
import { WORKS } from "./works.ts";

const HELP = `Usage: npm run bench -- [options] [work ...]

Races oncehop against hand-written workers on throwaway native servers. The works, all by default:
${Object.keys(WORKS).join(", ")}

  --rounds <n>      how often each contender runs, in turns (default 5)
  --only <names>    leave out contenders that are not in this comma-separated list
  --write           put the tables and the chart into docs/performance.md; needs all of the works`;

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: "string", default: "5" },
    only: { type: "string" },
    write: { type: "boolean" },
    help: { type: "boolean", short: "h" },
  },
});
const isPartial = positionals.length > 0 || values.only !== undefined;
const isWrong = !(Number(values.rounds) >= 1) || positionals.some((name) => !(name in WORKS));
if (values.help || isWrong || (values.write && isPartial)) {
  console.log(HELP);
  process.exit(values.help ? 0 : 1);
}

const servers = await Servers.start();
const sandbox = new Sandbox("bench");
const results: Results = {};

for (const name of positionals.length > 0 ? positionals : Object.keys(WORKS)) {
  const work = WORKS[name]!;
  const order = Object.keys(work.contenders).filter(
    (each) => values.only?.split(",").includes(each) ?? true,
  );
  results[name] = Object.fromEntries(order.map((each) => [each, []]));
  for (
    let round = 0;
    round < Math.min(Number(values.rounds), work.maxRounds ?? Infinity);
    round++
  ) {
    for (const contender of order) {
      const result = await runRound(servers, sandbox, work, work.contenders[contender]!);
      results[name][contender]!.push(result);
      console.error(`${name}, round ${round + 1}: ${contender} ${rounded(result.perSecond)}/s`);
    }
    // So that nobody always runs right after the same rival.
    order.reverse();
  }
}

const machine = `${availableParallelism()} cores (${cpus()[0]?.model.trim()}) shared by servers and contender`;
const setting = `Up to ${values.rounds} rounds on ${machine}; Node ${process.versions.node} with tsx, ${await servers.describe()}.`;
const report = [setting, targetsTable(results), figuresTable(results)].join("\n\n");
console.log(`\n${report}`);
if (values.write) {
  replaceSection("race", report);
  const chart = barChart(WORKS.drain!.title, results.drain!);
  writeFileSync(new URL("../docs/performance.svg", import.meta.url), chart);
}
await Promise.all([sandbox.dispose(), servers.stop()]);
