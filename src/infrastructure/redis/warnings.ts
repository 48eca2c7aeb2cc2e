/** What the answer to `INFO` says could lose a done marker. `INFO`, since hosts often deny `CONFIG`. */
export function warningsFrom(info: string): string[] {
  const field = (name: string): string | undefined =>
    new RegExp(`^${name}:(\\S+)`, "m").exec(info)?.[1];
  const policy = field("maxmemory_policy") ?? "noeviction";
  if (policy === "noeviction") return [];
  const when = field("maxmemory") === "0" ? "once it is given a maxmemory" : "when it is full";
  return [
    `Redis may evict done markers ${when}, and duplicates would then run again: its ` +
      `maxmemory-policy is ${policy}; set it to noeviction`,
  ];
}
