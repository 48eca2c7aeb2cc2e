import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { closeSync, openSync, readFileSync, readSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { isRunning, Sandbox } from "../../../scripts/services/sandbox.ts";
import { TODAY } from "../../support/release.ts";
import { until } from "../../support/until.ts";

/** Bounds a wait for something that must happen. It is no measure of speed. */
export const PATIENCE_MS = 60_000;

const RUNTIME_FLAGS =
  "Deno" in globalThis ? ["run", "-A", "--v8-flags=--expose-gc"] : ["--import=tsx", "--expose-gc"];

/** One worker process, and what its record says so far. */
class Member {
  readonly runs: any[] = [];
  readonly sources;
  diedAt: number | undefined;
  /** By the scenario, as opposed to by a message. */
  killed = false;
  #dismissed = false;
  readonly #entries: any[] = [];
  readonly #child;
  readonly #recordFile;
  readonly #outputFile;
  #bytesRead = 0;

  constructor(sandbox, name, program, settings) {
    this.sources = settings.sources;
    this.#recordFile = join(sandbox.dir, `${name}.jsonl`);
    this.#outputFile = join(sandbox.dir, `${name}.log`);
    writeFileSync(this.#recordFile, "");
    const argument = JSON.stringify({ ...settings, recordFile: this.#recordFile });
    const output = openSync(this.#outputFile, "w");
    const heap = settings.heapMb ? [`--max-old-space-size=${settings.heapMb}`] : [];
    this.#child = sandbox.spawn(process.execPath, [...heap, ...RUNTIME_FLAGS, program, argument], {
      stdio: ["ignore", output, output],
    });
    closeSync(output);
    this.#child.once("exit", () => (this.diedAt ??= Date.now()));
  }

  get alive() {
    return isRunning(this.#child);
  }

  get errors() {
    return this.#entries.flatMap(({ error }) => error ?? []);
  }

  /** Takes in the record's new lines. A worker has nothing to print but a crash or a warning. */
  read() {
    assert.equal(readFileSync(this.#outputFile, "utf8"), "", "a worker printed something");
    assert.ok(this.#dismissed || this.#child.exitCode === null, "a worker left unasked");
    const bytes = Buffer.alloc(statSync(this.#recordFile).size - this.#bytesRead);
    const file = openSync(this.#recordFile, "r");
    readSync(file, bytes, 0, bytes.length, this.#bytesRead);
    closeSync(file);
    this.#bytesRead += bytes.lastIndexOf("\n") + 1;
    for (const line of bytes.toString().split("\n").slice(0, -1)) {
      const entry = JSON.parse(line);
      const { type, run, id, attempt, outcome, at } = entry;
      if (type === "began") this.runs[run] = { id, attempt, began: at, worker: this };
      else if (type === "ended") Object.assign(this.runs[run], { outcome, ended: at });
      else this.#entries.push(entry);
    }
    return this;
  }

  /** Its reports of one type, oldest first. */
  said(type) {
    return this.read().#entries.filter((entry) => entry.type === type);
  }

  signal(name) {
    process.kill(this.#child.pid, name);
  }

  async census() {
    const earlier = this.said("census").length;
    this.signal("SIGUSR2");
    return until("a worker takes its census", () => this.said("census")[earlier], PATIENCE_MS);
  }

  async kill() {
    this.killed = true;
    this.diedAt = Date.now();
    this.signal("SIGKILL");
    await until("a killed worker is gone", () => !this.alive, PATIENCE_MS);
  }

  async stop() {
    this.#dismissed = true;
    this.signal("SIGTERM");
    await until("a stopped worker exits by itself", () => !this.read().alive, PATIENCE_MS);
    assert.equal(this.#child.exitCode, 0);
  }
}

/** Worker processes of one `program`, which is built on recorder.ts and given `settings`. */
export class Crew {
  /** Everyone who ever worked here. */
  readonly members: Member[] = [];
  readonly #sandbox = new Sandbox("crew");
  readonly #releaseFile = join(this.#sandbox.dir, "released");
  readonly #program;
  readonly #settings;

  constructor(settings, program = new URL("worker.ts", import.meta.url)) {
    this.#program = fileURLToPath(program);
    this.#settings = { ...settings, releaseFile: this.#releaseFile };
  }

  get living() {
    return this.members.filter((member) => member.alive);
  }

  /** The living worker that began the latest run. */
  get active() {
    const latest = (member) => member.read().runs.at(-1)?.began ?? 0;
    return this.living.toSorted((a, b) => latest(b) - latest(a))[0]!;
  }

  /** Every run so far, of the living and the dead. */
  get runs() {
    return this.members.flatMap((member) => member.read().runs);
  }

  said(type) {
    return this.members.flatMap((member) => member.said(type));
  }

  /** Starts workers until `size` are alive, and waits until each consumes or has died again. */
  async fill(size) {
    while (this.living.length < size) {
      const name = `worker-${this.members.length}`;
      const { releases = [TODAY] } = this.#settings;
      const settings = {
        ...this.#settings,
        sources: releases[this.members.length % releases.length],
      };
      this.members.push(new Member(this.#sandbox, name, this.#program, settings));
    }
    const started = () => this.living.every((member) => member.said("started").length > 0);
    await until("the workers have started", started, PATIENCE_MS);
  }

  /** Waits until the living have begun `count` more runs between them. */
  async progress(count) {
    const { living } = this;
    const total = () => living.reduce((sum, member) => sum + member.read().runs.length, 0);
    const goal = total() + count;
    await until(`${count} more runs have begun`, () => total() >= goal, PATIENCE_MS);
  }

  /** Kills a random worker, and starts another in its place. */
  async killOne(random) {
    const { living } = this;
    await random.pick(living).kill();
    await this.fill(living.length);
  }

  /** Lets the handlers of held events end. */
  release() {
    writeFileSync(this.#releaseFile, "");
  }

  async stop() {
    await Promise.all(this.living.map((member) => member.stop()));
  }

  dispose() {
    return this.#sandbox.dispose();
  }
}
