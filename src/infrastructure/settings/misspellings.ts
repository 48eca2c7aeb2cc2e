import type { Environment } from "./environment.ts";

/** How other programs end the names of the same settings. */
const OTHER_ENDINGS: readonly (readonly [RegExp, string])[] = [
  [/_PASS$/, "_PASSWORD"],
  [/_USERNAME$/, "_USER"],
  [/_HOSTNAME$/, "_HOST"],
  [/_VIRTUAL_HOST$/, "_VHOST"],
  [/_DB$/, "_INDEX"],
  [/_(TIMEOUT|TTL|DELAYS)$/, "_$1_MS"],
];

/** Variables that look meant as an unset one of `names`, whose default would apply unnoticed. */
export function findMisspellings(names: readonly string[], environment: Environment): string[] {
  const unset = names.filter((name) => environment[name] === undefined);
  return Object.keys(environment).flatMap((written) => {
    const meant = !names.includes(written) && unset.find((name) => isNearMiss(written, name));
    if (!meant) return [];
    const otherwise = `if it is another program's, set ${meant} too, even to nothing`;
    return `${written}: is not a setting; rename it to ${meant}, or ${otherwise}`;
  });
}

/** Whether `written` was most likely meant as `name`: but for case, an ending or one slip. */
function isNearMiss(written: string, name: string): boolean {
  const upperCase = written.toUpperCase().replace(/[.-]/g, "_");
  const meant = OTHER_ENDINGS.reduce((text, [from, to]) => text.replace(from, to), upperCase);
  let at = 0;
  while (at < name.length && meant[at] === name[at]) at++;
  const [rest, wanted] = [meant.slice(at), name.slice(at)];
  const added = rest.slice(1) === wanted;
  const dropped = rest === wanted.slice(1);
  const changed = rest.slice(1) === wanted.slice(1);
  const swapped = `${rest[1]}${rest[0]}${rest.slice(2)}` === wanted;
  return added || dropped || changed || swapped;
}
