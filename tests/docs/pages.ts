import { readdirSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../package/compiler.ts";

export const PAGES = [
  "README.md",
  ...readdirSync(join(ROOT, "docs"))
    .filter((name) => name.endsWith(".md"))
    .map((name) => `docs/${name}`),
];
