// The year comes first, so day and month cannot be mistaken for each other.
const ISO =
  /^(\d{4})[-/]?(\d\d)[-/]?(\d\d)(?:[T ](\d\d):?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)? ?(?:Z|UTC|GMT|([+-])(\d\d)(?::?(\d\d))?(?: [A-Z]{2,5})?)?(?:\[[\w/+-]+\])?)?$/i;

const RFC_2822 =
  /^(?:\w{3}, )?(\d\d?) (\w{3}) (\d{4}) (\d\d:\d\d(?::\d\d)? (?:GMT|UTC|[+-]\d{4}))$/;
const MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split(" ");

/**
 * Reads a time as other languages write it: ISO 8601 and its looser spellings, RFC 2822, or Unix
 * seconds or milliseconds. No zone means UTC, whatever the machine's zone. Gives undefined for
 * anything else, such as `01/02/2027` or the 30th of February.
 */
export function parseTimestamp(value: unknown): Date | undefined {
  if (value instanceof Date) return Number.isNaN(value.getTime()) ? undefined : value;
  if (typeof value === "number") return fromUnixTime(value);
  if (typeof value !== "string") return undefined;
  const text = value.trim();
  return fromIso(text) ?? fromRfc2822(text);
}

function fromIso(text: string): Date | undefined {
  const match = ISO.exec(text);
  if (!match) return undefined;
  const month = Number(match[2]) - 1;
  const hours = Number(match[4] ?? 0);
  const minutes = Number(match[5] ?? 0);
  const seconds = Number(match[6] ?? 0);
  const milliseconds = Number((match[7] ?? "").slice(0, 3).padEnd(3, "0"));
  const zoneHours = Number(match[9] ?? 0);
  const zoneMinutes = Number(match[10] ?? 0);
  if (hours > 23 || minutes > 59 || seconds > 60 || zoneHours > 23 || zoneMinutes > 59) return;

  const date = new Date(0);
  const midnight = date.setUTCFullYear(Number(match[1]), month, Number(match[3]));
  if (date.getUTCMonth() !== month) return undefined;
  const offset = (match[8] === "-" ? -1 : 1) * (zoneHours * 60 + zoneMinutes);
  date.setTime(midnight + ((hours * 60 + minutes - offset) * 60 + seconds) * 1000 + milliseconds);
  return date;
}

function fromRfc2822(text: string): Date | undefined {
  const [, day, monthName, year, time] = RFC_2822.exec(text) ?? [];
  if (!day || !monthName) return undefined;
  const month = String(MONTHS.indexOf(monthName.toLowerCase()) + 1);
  return fromIso(`${year}-${month.padStart(2, "0")}-${day.padStart(2, "0")} ${time}`);
}

/** From 1973 to 5138, a count of seconds and one of milliseconds never overlap. */
function fromUnixTime(count: number): Date | undefined {
  if (!(count >= 1e8 && count < 1e14)) return undefined;
  return new Date(Math.round(count < 1e11 ? count * 1000 : count));
}
