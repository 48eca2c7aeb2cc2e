import { readFileSync, writeFileSync } from "node:fs";

const PAGE = new URL("../docs/performance.md", import.meta.url);

/** Replaces what stands between `<!-- name -->` and `<!-- /name -->` in the performance page. */
export function replaceSection(name: string, text: string): void {
  const section = new RegExp(`(?<=<!-- ${name} -->).*(?=<!-- /${name} -->)`, "s");
  writeFileSync(
    PAGE,
    readFileSync(PAGE, "utf8").replace(section, () => `\n\n${text}\n\n`),
  );
}
