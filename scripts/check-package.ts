// Checks the package as its users get it: packed, linted, installed, and run. It publishes nothing.
import assert from "node:assert/strict";
import { mkdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { firstExample, runExample } from "./check-package/example.ts";
import { startServices } from "./services/index.ts";
import { run } from "./services/programs.ts";
import { Sandbox } from "./services/sandbox.ts";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const tool = (name: string): string => join(ROOT, "node_modules", ".bin", name);

const sandbox = new Sandbox("package");
const manifest = JSON.parse(await readFile(join(ROOT, "package.json"), "utf8")) as {
  exports: Record<string, string>;
  devDependencies: Record<string, string>;
  peerDependencies?: Record<string, string>;
};

/** Runs a program to its end. A failure shows all that it printed. */
async function sh(cwd: string, program: string, ...args: string[]): Promise<string> {
  const { stdout } = await run(program, args, { cwd, timeout: 300_000 }).catch(
    (error: Error & { stdout: string }) => assert.fail(`${error.message}\n${error.stdout}`),
  );
  return stdout.trim();
}

async function pack(): Promise<string> {
  const name = await sh(ROOT, "npm", "pack", "--silent", `--pack-destination=${sandbox.dir}`);
  const tarball = join(sandbox.dir, name);
  const files = (await sh(ROOT, "tar", "-tzf", tarball)).split("\n");
  for (const entry of Object.values(manifest.exports)) {
    for (const ending of [".js", ".js.map", ".d.ts"]) {
      const file = join("package", entry.replace(/\.js$/, ending));
      assert.ok(files.includes(file), `the tarball lacks ${file}`);
    }
  }
  const service = files.filter((file) => /^package\/\w+\/(main\.|domain\/|consumers\/)/.test(file));
  assert.deepEqual(service, [], "the tarball holds the example service");
  return tarball;
}

/** A repository of its own with the files as they are now, committed or not. */
async function snapshot(): Promise<string> {
  const repository = join(sandbox.dir, "oncehop.git");
  const author = ["-c", "user.name=check", "-c", "user.email=check@example.invalid"];
  const git = (...args: string[]): Promise<string> =>
    sh(ROOT, "git", `--git-dir=${repository}`, "--work-tree=.", ...author, ...args);
  await sh(ROOT, "git", "init", "--bare", repository);
  await git("add", "--all");
  await git("commit", "--no-gpg-sign", "--message=Snapshot");
  return `git+${pathToFileURL(repository).href}`;
}

async function installInto(name: string, ...packages: string[]): Promise<string> {
  const folder = join(sandbox.dir, name);
  await mkdir(folder, { recursive: true });
  await sh(folder, "npm", "install", "--prefix=.", "--no-audit", "--prefer-offline", ...packages);
  return folder;
}

/** With the optional peers added, every entry point loads and its declarations are sound. */
async function checkEntryPoints(name: string, example: string): Promise<void> {
  const { devDependencies, peerDependencies = {}, exports } = manifest;
  const extras = Object.entries(devDependencies)
    .filter(([other]) => other in peerDependencies || other.startsWith("@types/"))
    .map(([other, range]) => `${other}@${range}`);
  const folder = await installInto(name, ...extras);
  const imports = Object.keys(exports).map((subpath) => `import "${join("oncehop", subpath)}";\n`);
  await writeFile(join(folder, "all.mjs"), imports.join(""));
  await sh(folder, process.execPath, "all.mjs");
  await sh(folder, tool("deno"), "run", "--allow-env", "--allow-read=.", "all.mjs");

  await writeFile(join(folder, "typed.mts"), imports.join("") + example);
  const strict = ["--strict", "--noEmit", "--module", "nodenext", "--types", "node"];
  await sh(folder, tool("tsc"), ...strict, "typed.mts");
  await sh(folder, tool("deno"), "check", "typed.mts");
}

const tarball = await pack();
console.log("ok  npm pack: modules, declarations and source maps, and no example service");
await sh(ROOT, tool("publint"), "--strict", tarball);
await sh(ROOT, tool("attw"), "--profile=esm-only", tarball);
console.log("ok  publint, and attw for an ESM-only package");
await sh(ROOT, tool("deno"), "publish", "--dry-run", "--allow-dirty");
console.log("ok  deno publish --dry-run");

const services = await startServices();
const example = firstExample(await readFile(join(ROOT, "README.md"), "utf8"), services.urls);
const runtimes = {
  Node: [process.execPath],
  Deno: [tool("deno"), "run", "--allow-net", "--allow-env"],
};
for (const [name, source] of Object.entries({ tarball, git: await snapshot() })) {
  const folder = await installInto(name, source, "valibot");
  await writeFile(join(folder, "billing.mjs"), example);
  for (const [runtime, command] of Object.entries(runtimes)) {
    await runExample(sandbox, folder, [...command, "billing.mjs"]);
    console.log(`ok  installed from ${name}, the README's first example runs on ${runtime}`);
  }
}
await services.stop();

await checkEntryPoints("tarball", example);
console.log("ok  every entry point loads, and type-checks, on Node and on Deno");
await sandbox.dispose();
