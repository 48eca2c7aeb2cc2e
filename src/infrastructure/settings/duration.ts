const UNIT_MS: Readonly<Record<string, number>> = {
  ms: 1,
  s: 1000,
  m: 60_000,
  min: 60_000,
  h: 3_600_000,
  d: 86_400_000,
};

/**
 * Reads `1500`, `1_500`, `1500ms` or `1.5s` as milliseconds. Gives undefined for anything else,
 * including `1,500` and `1.500`, which mean different numbers in different countries.
 */
export function parseDuration(text: string): number | undefined {
  const [, whole, fraction = "", unit] =
    /^(\d+(?:_\d{3})*)(\.\d{1,2})? *(ms|s|m|min|h|d)?$/.exec(text.trim().toLowerCase()) ?? [];
  if (whole === undefined) return undefined;
  const hundredths = Number(whole.replaceAll("_", "") + fraction.slice(1).padEnd(2, "0"));
  const scaled = hundredths * UNIT_MS[unit ?? "ms"]!;
  return Number.isSafeInteger(scaled) && scaled % 100 === 0 ? scaled / 100 : undefined;
}
