import { readdirSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { type ServiceName, ServicesUnavailable, startServices } from "./services/index.ts";
import { exited, Sandbox } from "./services/sandbox.ts";

/** Each reaches the tests as TEST_<NAME>_URL. */
const SERVICES: ServiceName[] = ["rabbitmq", "redis"];

/** Ends a test that hangs. Node before 24 applies it to each file as a whole. */
const TEST_TIMEOUT_MS = 120_000;

const HELP = `Usage: npm test -- [--deno] [file ...]

Runs the given test files, or all under tests/ except tests/faults/, on throwaway servers.

  --deno   run them under Deno
  ${SERVICES.map(variableOf).join(", ")}   use these servers instead of starting any`;

const ROOT = fileURLToPath(new URL("..", import.meta.url));

const { values, positionals } = parseArgs({
  options: { deno: { type: "boolean" }, help: { type: "boolean", short: "h" } },
  allowPositionals: true,
});
if (values.help) {
  console.log(HELP);
  process.exit(0);
}

const missing = SERVICES.filter((name) => !process.env[variableOf(name)]);
const services = missing.length > 0 ? await startServices(missing).catch(unavailable) : undefined;

if (services instanceof ServicesUnavailable) {
  const code = await runTests({});
  console.error(`\nLeft out the tests that need ${missing.join(" or ")}. ${services.message}.`);
  console.error("Start Docker or install micromamba to run them.");
  if (process.env.CI === "true") console.error("Under CI=true that is a failure.");
  process.exitCode = process.env.CI === "true" ? 1 : code;
} else {
  process.exitCode = await runTests(services?.urls ?? {});
  await services?.stop();
}

function variableOf(name: string): string {
  return `TEST_${name.toUpperCase()}_URL`;
}

function unavailable(error: unknown): ServicesUnavailable {
  if (error instanceof ServicesUnavailable) return error;
  throw error;
}

function allTestFiles(): string[] {
  return readdirSync(join(ROOT, "tests"), { recursive: true, encoding: "utf8" })
    .filter((path) => path.endsWith(".test.ts") && !path.startsWith("faults/"))
    .map((path) => join("tests", path))
    .sort();
}

async function runTests(urls: Record<string, string>): Promise<number> {
  const files = positionals.length > 0 ? positionals : allTestFiles();
  const env: NodeJS.ProcessEnv = { ...process.env, TEST_TIMEOUT_MS: String(TEST_TIMEOUT_MS) };
  for (const [name, url] of Object.entries(urls)) env[variableOf(name)] = url;

  const deno = ["node_modules/deno/bin.cjs", "test", "-A", "--no-check"];
  const node = ["--import=tsx", "--test", "--test-reporter=spec"];
  const args = values.deno
    ? [...deno, "--preload=./tests/support/deno-timeout.ts"]
    : [...node, `--test-timeout=${TEST_TIMEOUT_MS}`];

  // In a sandbox, neither the runner nor a worker that a test started can outlive this run.
  const sandbox = new Sandbox("tests");
  const runner = sandbox.spawn(process.execPath, [...args, ...files], {
    cwd: ROOT,
    env,
    stdio: ["ignore", "inherit", "inherit"],
  });
  const code = await exited(runner);
  await sandbox.dispose();
  return code ?? 1;
}
