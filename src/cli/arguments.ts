import { parseArgs } from "node:util";
import * as v from "valibot";
import { quote } from "../application/error-text.ts";
import * as option from "../application/options.ts";
import { UsageError } from "../infrastructure/command.ts";
import { integer } from "../infrastructure/settings/variables.ts";
import { REASONS } from "./parking/parked-message.ts";

const OPTIONS = {
  config: { type: "string" },
  json: { type: "boolean" },
  help: { type: "boolean", short: "h" },
  limit: { type: "string" },
  id: { type: "string", multiple: true },
  reason: { type: "string" },
  error: { type: "string" },
  all: { type: "boolean" },
  rate: { type: "string" },
  "dry-run": { type: "boolean" },
  yes: { type: "boolean" },
  event: { type: "string" },
  "ignore-delivery-limit": { type: "boolean" },
  schema: { type: "string" },
} as const;

// An unset shell variable gives empty text, which as a filter would match everything.
const text = v.pipe(v.string(), v.nonEmpty("must not be empty"));
const toggle = v.optional(v.boolean(), false);

const flagValues = v.object({
  config: v.optional(text),
  json: toggle,
  limit: v.optional(integer(1), "10000"),
  id: v.optional(v.array(text)),
  reason: v.optional(option.oneOf(...REASONS)),
  error: v.optional(text),
  all: toggle,
  rate: v.optional(integer(1)),
  "dry-run": toggle,
  yes: toggle,
  event: v.optional(text),
  "ignore-delivery-limit": toggle,
  schema: v.optional(text),
});

export type Flags = v.InferOutput<typeof flagValues>;

const COMMON = ["config", "json"];
const READING = [...COMMON, "ignore-delivery-limit"];
const FILTERS = ["id", "reason", "error"];
const REMOVING = [...READING, ...FILTERS, "all", "dry-run"];

/** Each command's operands and flags. One that ignored a flag, --dry-run say, could do harm. */
const SYNTAX = {
  status: [["queue"], COMMON],
  pause: [["queue"], COMMON],
  resume: [["queue"], COMMON],
  "parked list": [["queue"], [...READING, ...FILTERS, "limit"]],
  "parked show": [
    ["queue", "id"],
    [...READING, "limit"],
  ],
  "parked replay": [["queue"], [...REMOVING, "rate"]],
  "parked discard": [["queue"], [...REMOVING, "yes"]],
  explain: [
    ["queue", "id"],
    [...READING, "limit", "event"],
  ],
  release: [
    ["queue", "key"],
    [...READING, "limit", "all", "dry-run"],
  ],
  forget: [
    ["queue", "id"],
    [...COMMON, "event", "dry-run"],
  ],
  "forget-vhost": [["queue"], [...COMMON, "dry-run"]],
  "outbox list": [[], [...COMMON, "id", "error"]],
  "outbox discard": [[], [...COMMON, "id", "error", "all", "dry-run", "yes"]],
  "postgres-sql": [[], ["schema"]],
} satisfies Record<string, [string[], string[]]>;

const GROUPS = ["parked", "outbox"];

export type CommandName = keyof typeof SYNTAX;

export interface Request {
  readonly command: CommandName;
  readonly queue: string;
  readonly id: string;
  readonly flags: Flags;
}

export function readArguments(args: string[]): Request | "help" {
  const { values, positionals } = split(args);
  if (values.help || args.length === 0) return "help";

  const command = positionals.splice(0, GROUPS.includes(positionals[0]!) ? 2 : 1).join(" ");
  if (!isCommand(command)) {
    const commands = Object.keys(SYNTAX).join(", ");
    throw new UsageError(`${quote(command)} is not a command; the commands are ${commands}`);
  }
  const [operands, allowed]: [string[], string[]] = SYNTAX[command];
  if (positionals.length !== operands.length || positionals.includes("")) {
    const usage = ["oncehop", command, ...operands.map((name) => `<${name}>`)].join(" ");
    throw new UsageError(`write it as: ${usage}`);
  }
  const stray = Object.keys(values).find((name) => !allowed.includes(name));
  if (stray) throw new UsageError(`${command} takes no --${stray}, only --${allowed.join(", --")}`);

  const isFiltered = FILTERS.some((name) => name in values);
  if (allowed.includes("id") && allowed.includes("all") && isFiltered === Boolean(values.all)) {
    const filters = allowed.includes("reason") ? "--id, --reason or --error" : "--id or --error";
    throw new UsageError(`choose the messages with ${filters}, or else give --all`);
  }
  const flags = v.safeParse(flagValues, values, { abortEarly: true });
  if (!flags.success) {
    const [{ path, message }] = flags.issues;
    throw new UsageError(`--${String(path![0].key)} ${message}`);
  }
  const [queue = "", id = ""] = positionals;
  return { command, queue, id, flags: flags.output };
}

function split(args: string[]): { values: Record<string, unknown>; positionals: string[] } {
  try {
    return parseArgs({ args, options: OPTIONS, allowPositionals: true });
  } catch (error) {
    throw new UsageError((error as Error).message.replaceAll("\n", " "));
  }
}

function isCommand(name: string): name is CommandName {
  return Object.hasOwn(SYNTAX, name);
}
