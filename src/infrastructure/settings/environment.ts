import { existsSync, readFileSync } from "node:fs";
import process from "node:process";
import { parseEnv } from "node:util";
import { invalidOptions } from "../../application/options.ts";

export type Environment = Readonly<Record<string, string | undefined>>;

/** The process's variables, over those of the `.env` file if there is one. */
export function readEnvironment(file = ".env"): Environment {
  return { ...(existsSync(file) ? parseEnvFile(readFileSync(file)) : {}), ...process.env };
}

export function parseEnvFile(bytes: Uint8Array): Environment {
  const text = new TextDecoder().decode(bytes);
  if (/[\0\uFFFD]/.test(text.replace(/^\s*#.*$/gm, ""))) {
    throw invalidOptions(".env", "the file is not UTF-8; save it as UTF-8");
  }
  return parseEnv(text);
}
