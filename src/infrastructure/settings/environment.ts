import { existsSync, readFileSync } from "node:fs";
import process from "node:process";
import { invalidOptions } from "../../application/options.ts";

export type Environment = Readonly<Record<string, string | undefined>>;

/** The process's variables, over those of the `.env` file if there is one. */
export function readEnvironment(file = ".env"): Environment {
  return { ...(existsSync(file) ? parseEnvFile(readFileSync(file)) : {}), ...process.env };
}

const ASSIGNMENT = String.raw`(?:export +)?(?<name>[\w.-]+)[ \t]*=`;
const QUOTED = String.raw`[ \t]*(?:'(?<single>[^']*)'|"(?<double>(?:[^"\\]|\\[^])*)")`;
const BARE = String.raw`(?![ \t]*["'])(?<bare>.*?)`;
const COMMENT = String.raw`(?:(?<=^|\s)#.*)?`;
const ENTRY = new RegExp(
  String.raw`[ \t]*(?:${ASSIGNMENT}(?:${QUOTED}|${BARE}))?[ \t]*${COMMENT}(?:\r\n?|\n|$)`,
  "y",
);

/**
 * Reads `NAME=value` lines as a shell and Docker Compose do: `#` starts a comment only after a
 * space. Not `util.parseEnv`, which cuts a password at its `#`, loses the variable after a stray
 * line without a word, and differs between Node and Deno.
 */
export function parseEnvFile(bytes: Uint8Array): Environment {
  const text = new TextDecoder().decode(bytes);
  const variables: Record<string, string> = {};
  for (let at = 0; at < text.length; at = ENTRY.lastIndex) {
    ENTRY.lastIndex = at;
    const entry = ENTRY.exec(text)?.groups;
    const { name, single, double, bare } = entry ?? {};
    const value = single ?? double?.replace(/\\(["\\])/g, "$1") ?? bare?.trim() ?? "";
    if (text.includes("\0") || value.includes("\uFFFD")) {
      throw invalidOptions(".env", "the file is not UTF-8; save it as UTF-8");
    }
    if (!entry) {
      // The line is not quoted, since it may hold a password.
      const line = text.slice(0, at).split(/\r\n?|\n/).length;
      throw invalidOptions(".env", `line ${line} must be NAME=value, NAME='value' or a # comment`);
    }
    if (name) variables[name] = value;
  }
  return variables;
}
