#!/usr/bin/env node
import process from "node:process";
import { exitWhenFlushed, runCommand } from "../infrastructure/command.ts";
import { run } from "./run.ts";

await runCommand(() => run(process.argv.slice(2)));
// A config module may hold connections that only it knows of, such as a Postgres pool.
await exitWhenFlushed();
