import assert from "node:assert/strict";
import { cp, mkdir, readFile } from "node:fs/promises";
import { basename, delimiter, join, resolve } from "node:path";
import { install, run } from "../services/programs.ts";

/** A build stage, with a folder standing in for its file system. */
export interface Stage {
  root: string;
  workdir: string;
  env: Record<string, string>;
  user?: string;
  command?: string[];
  healthcheck?: string[];
}

async function meaningfulLines(file: string): Promise<string[]> {
  const lines = (await readFile(file, "utf8")).split("\n").map((line) => line.trim());
  return lines.filter((line) => line !== "" && !line.startsWith("#"));
}

/**
 * Performs the Dockerfile's steps under `dir`, on conda-forge's Node of the base image's major
 * version, and gives the last stage. An instruction that it does not know is an error.
 */
export async function replayDockerfile(context: string, dir: string): Promise<Stage> {
  const [ignored, ...exceptions] = await meaningfulLines(join(context, ".dockerignore"));
  assert.equal(ignored, "*", ".dockerignore must start by leaving everything out");
  const stages = new Map<string, Stage>();
  let stage: Stage | undefined;

  function sourcePath(source: string, from: string | undefined): string {
    if (from) return join(stages.get(from)?.root ?? assert.fail(`no stage ${from}`), source);
    const admitted = exceptions.some((line) => `!${source}/`.startsWith(`${line}/`));
    assert.ok(admitted, `.dockerignore keeps ${source} out of the build`);
    return join(context, source);
  }

  for (const line of await meaningfulLines(join(context, "Dockerfile"))) {
    const [instruction, ...words] = line.split(/\s+/);
    const argument = words.join(" ");

    if (instruction === "FROM") {
      const [, major, name = "image"] = /^node:(\d+)\S*(?: AS (\S+))?$/.exec(argument) ?? [];
      assert.ok(major, `cannot replay ${line}`);
      const PATH = `${await install(`nodejs=${major}`)}${delimiter}${process.env.PATH}`;
      stage = { root: join(dir, name), workdir: join(dir, name), env: { PATH } };
      stages.set(name, stage);
      continue;
    }

    assert.ok(stage, "the Dockerfile must start with FROM");
    switch (instruction) {
      case "WORKDIR":
        stage.workdir = join(stage.root, argument);
        await mkdir(stage.workdir, { recursive: true });
        break;
      case "ENV":
        for (const [name, value] of words.map((word) => word.split("=") as [string, string])) {
          const { root, env } = stage;
          const inStage = (folder: string) => (folder === "$PATH" ? env.PATH : join(root, folder));
          env[name] = name === "PATH" ? value.split(":").map(inStage).join(delimiter) : value;
        }
        break;
      case "COPY": {
        const from = words[0]?.startsWith("--from=") ? words.shift()?.split("=")[1] : undefined;
        const target = words.pop() ?? "";
        for (const source of words) {
          const name = target.endsWith("/") ? basename(source) : "";
          const copy = resolve(stage.workdir, join(".", target, name));
          await cp(sourcePath(source, from), copy, { recursive: true, verbatimSymlinks: true });
        }
        break;
      }
      case "RUN":
        // This machine's environment comes along for the sake of its npm settings.
        await run("sh", ["-c", argument], {
          cwd: stage.workdir,
          env: { ...process.env, ...stage.env },
        });
        break;
      case "USER":
        stage.user = argument;
        break;
      case "EXPOSE":
        assert.equal(argument, stage.env.HTTP_PORT, "EXPOSE must name HTTP_PORT");
        break;
      case "HEALTHCHECK":
        stage.healthcheck = JSON.parse(argument.split(" CMD ")[1] ?? "") as string[];
        break;
      case "CMD":
        assert.ok(argument.startsWith("["), "CMD must be a list: a shell would swallow SIGTERM");
        stage.command = JSON.parse(argument) as string[];
        break;
      default:
        assert.fail(`cannot replay ${line}`);
    }
  }
  return stage ?? assert.fail("the Dockerfile is empty");
}
