import { cpSync, symlinkSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";
import { Sandbox } from "../../scripts/services/sandbox.ts";
import { rabbitmqUrl, redisUrl } from "../support/servers.ts";
import { uniqueName, until } from "../support/until.ts";

const ROOT = fileURLToPath(new URL("../..", import.meta.url));

/** The two documented ways to start the worker. */
export const WORKERS = { Node: ["tsx", "src/main.ts"], Deno: ["deno", "task", "start"] };

/**
 * Gives `body` a copy of the project, whose `.env` names the test servers and a new queue, and
 * ways to run its programs there. None of them outlives the test.
 */
export function withProject(body) {
  return async (context) => {
    const sandbox = new Sandbox("project");
    const { dir } = sandbox;
    for (const name of ["src", "scripts", "package.json", "deno.json", "tsconfig.json"]) {
      cpSync(join(ROOT, name), join(dir, name), { recursive: true });
    }
    symlinkSync(join(ROOT, "node_modules"), join(dir, "node_modules"));
    const queue = uniqueName();
    const settings = `RABBITMQ_URL=${rabbitmqUrl}\nREDIS_URL=${redisUrl}\nHTTP_PORT=0\n`;
    writeFileSync(join(dir, ".env"), `${settings}RABBITMQ_IMPORTANT_MESSAGES_QUEUE=${queue}\n`);

    function start([command, ...args], variables = {}) {
      const PATH = join(ROOT, "node_modules/.bin") + delimiter + process.env.PATH;
      // Through env, since Deno's spawn would take the name "deno" to mean itself.
      const child = sandbox.spawn("env", [command, ...args], {
        cwd: dir,
        env: { PATH, HOME: process.env.HOME, NO_COLOR: "1", ...variables },
        stdio: ["ignore", "pipe", "pipe"],
      });
      const output = { stdout: "", stderr: "" };
      const logs: any[] = [];
      let partial = "";
      child.stderr!.setEncoding("utf8").on("data", (text) => (output.stderr += text));
      child.stdout!.setEncoding("utf8").on("data", (text) => {
        output.stdout += text;
        const lines = (partial + text).split("\n");
        partial = lines.pop()!;
        for (const line of lines) if (line.startsWith("{")) logs.push(JSON.parse(line));
      });
      const ended = new Promise<any>((resolve) => {
        child.on("close", (code) => resolve({ code, ...output }));
      });
      const logged = (message) =>
        until(`"${message}" is logged`, () => logs.find(({ msg }) => msg === message)).catch(
          (error) => Promise.reject(new Error(error.message + output.stdout + output.stderr)),
        );
      return { pid: child.pid!, logs, logged, ended };
    }

    const script = (name, args: string[] = [], variables = {}) =>
      start(["tsx", `scripts/${name}.ts`, ...args], variables).ended;
    try {
      await body({ dir, queue, start, script }, context);
    } finally {
      await sandbox.dispose();
    }
  };
}
