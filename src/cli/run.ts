import process from "node:process";
import { EXIT, Progress, UsageError } from "../infrastructure/command.ts";
import { migrationSql } from "../infrastructure/postgres/migration.ts";
import { type Answer, print } from "./answer.ts";
import { type CommandName, readArguments } from "./arguments.ts";
import { discard } from "./commands/discard.ts";
import { explain } from "./commands/explain.ts";
import { forget, forgetVhost } from "./commands/forget.ts";
import { list } from "./commands/list.ts";
import { discardOutbox, listOutbox } from "./commands/outbox.ts";
import { pause, resume } from "./commands/pause.ts";
import { release } from "./commands/release.ts";
import { replay } from "./commands/replay.ts";
import { show } from "./commands/show.ts";
import { status } from "./commands/status.ts";
import type { Context } from "./context.ts";
import { HELP } from "./help.ts";
import { openTarget } from "./target.ts";

const COMMANDS: Record<
  Exclude<CommandName, "postgres-sql">,
  (context: Context) => Promise<Answer>
> = {
  status,
  pause,
  resume,
  "parked list": list,
  "parked show": show,
  "parked replay": replay,
  "parked discard": discard,
  explain,
  release,
  forget,
  "forget-vhost": forgetVhost,
  "outbox list": listOutbox,
  "outbox discard": discardOutbox,
};

/** Runs the `oncehop` command, and sets the exit code. */
export async function run(argv: string[]): Promise<void> {
  const request = readArguments(argv);
  if (request === "help") return console.log(HELP);
  const { command, queue, id, flags } = request;
  if (command === "postgres-sql") return console.log(migrationSql({ schema: flags.schema }));
  if (command.startsWith("outbox") && flags.config === undefined) {
    throw new UsageError("give --config, with a module that exports your Postgres store");
  }

  const target = await openTarget(queue, flags.config);
  const progress = new Progress();
  // The first signal lets held messages go back in their order. A second one ends the process.
  const interruption = new AbortController();
  for (const name of ["SIGINT", "SIGTERM"]) process.once(name, () => interruption.abort());
  const { signal } = interruption;
  try {
    const answer = await COMMANDS[command]({ ...target, id, flags, progress, signal });
    progress.clear();
    print(answer, flags.json);
    process.exitCode = signal.aborted ? EXIT.interrupted : answer.exitCode;
  } finally {
    progress.clear();
    await Promise.all([target.broker.close(), target.store.close()]);
  }
}
