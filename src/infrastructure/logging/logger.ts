import process from "node:process";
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
  const format = stream.isTTY ? asText : asJson;
  const at = (name: keyof Logger): Logger["info"] => {
    if (LOG_LEVELS.indexOf(name) < LOG_LEVELS.indexOf(level)) return () => {};
    return (fields, message) => stream.write(`${printable(format(name, fields, message))}\n`);
  };
  return { debug: at("debug"), info: at("info"), warn: at("warn"), error: at("error") };
}

function asJson(level: string, fields: object, msg: string): string {
  return JSON.stringify({ level, time: new Date().toISOString(), ...fields, msg });
}

function asText(level: string, fields: object, message: string): string {
  const pairs = Object.entries(fields).flatMap(([name, value]: [string, unknown]) => {
    if (value === undefined) return [];
    const plain = typeof value === "string" && /^[\w.:/-]+$/.test(value);
    return `${name}=${plain ? value : JSON.stringify(value)}`;
  });
  const time = new Date().toTimeString().slice(0, 8);
  return [time, level.toUpperCase().padEnd(5), message, ...pairs].join(" ");
}
