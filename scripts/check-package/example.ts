import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { exited, type Sandbox, signalGroup } from "../services/sandbox.ts";

/** The README's first block of code, pointed at the given servers and at no others. */
export function firstExample(readme: string, urls: { rabbitmq: string; redis: string }): string {
  const code = /^```ts\n(.*?)^```$/ms.exec(readme)?.[1] ?? assert.fail("no example in the README");
  const addresses = code.match(/\w+:\/\/[^"]*/g);
  assert.deepEqual(addresses, ["amqp://localhost", "redis://localhost"]);
  return code.replace("amqp://localhost", urls.rabbitmq).replace("redis://localhost", urls.redis);
}

/** Runs the example until it has published and charged, then presses Ctrl-C. */
export async function runExample(sandbox: Sandbox, cwd: string, command: string[]): Promise<void> {
  const child = sandbox.spawn(command[0]!, command.slice(1), {
    cwd,
    stdio: ["ignore", "pipe", "inherit"],
    timeout: 60_000,
    killSignal: "SIGKILL",
  });
  const lines: string[] = [];
  for await (const line of createInterface({ input: child.stdout! })) {
    if (lines.push(line) === 2) signalGroup(child.pid!, "SIGINT");
  }
  assert.deepEqual(lines.sort(), ["Charged 500 cents for o-1.", "Published twice. Ctrl-C stops."]);
  assert.equal(await exited(child), 0, "the example did not exit with 0 on Ctrl-C");
}
