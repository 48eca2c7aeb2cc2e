import { invalidOptions } from "../../application/options.ts";
import { parseServerUrl, type Scheme, type ServerUrl } from "../server-url.ts";

const REDIS: Scheme = { name: "redis", port: 6379, tlsPort: 6379, parameters: ["db", "family"] };

export function parseRedisUrl(
  where: string,
  text: string,
): ServerUrl & { db: number; family: number } {
  const url = parseServerUrl(where, text, REDIS);
  const db = url.path || (url.query.get("db") ?? "0");
  const family = url.query.get("family") ?? "0";
  if (!/^\d{1,9}$/.test(db))
    throw invalidOptions(where, "the URL's path must be a database number");
  if (!/^[046]$/.test(family)) throw invalidOptions(where, "family must be 0, 4 or 6");
  return { ...url, db: Number(db), family: Number(family) };
}
