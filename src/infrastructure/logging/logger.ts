import process from "node:process";
import { inspect } from "node:util";
import { describeError } from "../../application/error-text.ts";
import * as option from "../../application/options.ts";
import { printable } from "./terminal.ts";

/** The part of pino's interface that oncehop logs through. A pino logger is one. */
export interface Logger {
  debug(fields: object, message: string): void;
  info(fields: object, message: string): void;
  warn(fields: object, message: string): void;
  error(fields: object, message: string): void;
}

export const LOG_LEVELS = ["debug", "info", "warn", "error", "silent"] as const;

/** What {@link createLogger} takes. */
export interface LoggerOptions {
  /** The least that is written. Default: `"info"`. */
  level?: (typeof LOG_LEVELS)[number];
  /** Default: standard output. */
  stream?: { write(text: string): unknown; isTTY?: boolean };
}

/** A logger that writes JSON lines, or readable text to a terminal. */
export function createLogger({
  level = "info",
  stream = process.stdout,
}: LoggerOptions = {}): Logger {
  option.parseOptions("createLogger's level", option.oneOf(...LOG_LEVELS), level);
  const format = stream.isTTY ? asText : asJson;
  const at = (name: keyof Logger): Logger["info"] => {
    if (LOG_LEVELS.indexOf(name) < LOG_LEVELS.indexOf(level)) return () => {};
    return (fields, message) => stream.write(`${printable(format(name, fields, message))}\n`);
  };
  return { debug: at("debug"), info: at("info"), warn: at("warn"), error: at("error") };
}

function asJson(level: string, fields: object, msg: string): string {
  const line: Record<string, unknown> = { level, time: new Date().toISOString() };
  for (const [name, value] of Object.entries(fields)) line[name] = loggable(value);
  line.msg = msg;
  return JSON.stringify(line);
}

/** A value that JSON can hold. A log call that threw would fail the handler that made it. */
function loggable(value: unknown): unknown {
  if (typeof value === "bigint") return String(value);
  if (typeof value !== "object") return value;
  if (value instanceof Error) return describeError(value).message;
  try {
    JSON.stringify(value);
    return value;
  } catch {
    return inspect(value, { breakLength: Infinity });
  }
}

function asText(level: string, fields: object, message: string): string {
  const pairs = Object.entries(fields).flatMap(([name, value]: [string, unknown]) => {
    if (value === undefined) return [];
    const plain = typeof value === "string" && /^[\w.:/-]+$/.test(value);
    return `${name}=${plain ? value : JSON.stringify(loggable(value))}`;
  });
  const time = new Date().toTimeString().slice(0, 8);
  return [time, level.toUpperCase().padEnd(5), message, ...pairs].join(" ");
}
