import { Buffer } from "node:buffer";
import { createHash } from "node:crypto";

/** Part of the stored format: with another namespace, a repeat would be a new event downstream. */
const NAMESPACE = Buffer.from("6f6e6365686f4700a1d3e5c7b9024e68", "hex");

/** The UUIDv5 (RFC 9562) of `parts` as a JSON array. The same parts give the same id for ever. */
export function stableId(...parts: (string | null)[]): string {
  const bytes = createHash("sha1").update(NAMESPACE).update(JSON.stringify(parts)).digest();
  bytes[6] = (bytes[6]! & 0x0f) | 0x50;
  bytes[8] = (bytes[8]! & 0x3f) | 0x80;
  return bytes.toString("hex", 0, 16).replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}
