import { Buffer } from "node:buffer";
import process from "node:process";
import { printable } from "../infrastructure/logging/terminal.ts";

/** What a command found or did, for scripts and for people. */
export interface Answer {
  readonly data: object;
  readonly lines: readonly string[];
  readonly exitCode?: number | undefined;
}

/** The one way to standard output, so that no message's text reaches it as control codes. */
export function print({ data, lines }: Answer, asJson: boolean): void {
  const output = asJson ? [toJson(data)] : lines;
  process.stdout.write(`${output.map(printable).join("\n")}\n`);
}

/** Takes the values that a header can hold and JSON cannot. */
export function toJson(data: unknown): string {
  return JSON.stringify(data, function (this: Record<string, unknown>, name, value: unknown) {
    const original = this[name];
    if (original instanceof Uint8Array) return { base64: Buffer.from(original).toString("base64") };
    return typeof value === "bigint" ? String(value) : value;
  });
}

/** Lines with their columns aligned. */
export function table(rows: readonly (readonly (string | number)[])[]): string[] {
  const cells = rows.map((row) => row.map((cell) => printable(String(cell))));
  const widths: number[] = [];
  for (const row of cells) {
    row.forEach((cell, column) => (widths[column] = Math.max(widths[column] ?? 0, cell.length)));
  }
  return cells.map((row) =>
    row
      .map((cell, column) => cell.padEnd(widths[column]!))
      .join("  ")
      .trimEnd(),
  );
}

const UNITS_MS = { d: 86_400_000, h: 3_600_000, m: 60_000 };

/** A length of time, in the largest unit of which it holds two. */
export function roughly(ms: number): string {
  const [unit, size] = Object.entries(UNITS_MS).find(([, each]) => ms >= 2 * each) ?? ["s", 1000];
  return `${Math.floor(Math.max(ms, 0) / size)}${unit}`;
}

export function ago(time: Date | undefined): string {
  return time ? `${roughly(Date.now() - time.getTime())} ago` : "-";
}
