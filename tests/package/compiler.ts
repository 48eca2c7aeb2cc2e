import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import ts from "typescript";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));

export const read = (path) => readFileSync(join(ROOT, path), "utf8");

/** The source file behind each of "oncehop", "oncehop/redis" and so on. */
export const entryPoints: Record<string, string> = Object.fromEntries(
  Object.entries<string>(JSON.parse(read("deno.json")).exports).map(([subpath, file]) => [
    join("oncehop", subpath),
    join(ROOT, file),
  ]),
);

function compile(files, overrides = {}) {
  const { config } = ts.parseConfigFileTextToJson("tsconfig.json", read("tsconfig.json"));
  const { options } = ts.convertCompilerOptionsFromJson(config.compilerOptions, ROOT);
  return ts.createProgram(files, { ...options, ...overrides });
}

/** Checks `files` with the project's strict options, and gives a function for each one's errors. */
export function typeCheck(files, overrides = {}) {
  const program = compile(files, overrides);
  const host = ts.createCompilerHost({});
  return (file) =>
    ts.formatDiagnostics(ts.getPreEmitDiagnostics(program, program.getSourceFile(file)), host);
}

/** Every exported name, with its doc comment, its type and the members that it declares itself. */
export function publicNames() {
  const program = compile(Object.values(entryPoints));
  const checker = program.getTypeChecker();
  const docOf = (symbol) => ts.displayPartsToString(symbol.getDocumentationComment(checker));
  const exported = Object.values(entryPoints)
    .flatMap((file) =>
      checker.getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(file)!)!),
    )
    .map((each) => (each.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(each) : each));

  return [...new Set(exported)].map((symbol) => {
    const type = checker.getDeclaredTypeOfSymbol(symbol);
    const members = [...(symbol.members?.values() ?? [])]
      .filter(({ flags }) => flags & ts.SymbolFlags.ClassMember)
      .filter(({ name }) => !name.startsWith("#"))
      .map((member) => ({
        name: member.name,
        doc: docOf(member),
        optional: Boolean(member.flags & ts.SymbolFlags.Optional),
      }));
    return {
      name: symbol.name,
      doc: docOf(symbol),
      members,
      isOptions: /Options$|^Limits$/.test(symbol.name) && members.length > 0,
      /** The strings of a union, or those that its alternatives hold in `field`. */
      literals: (field?) =>
        (type as ts.UnionType).types
          .map((each) => (field ? checker.getTypeOfSymbol(each.getProperty(field)!) : each))
          .flatMap((each) => (each.isUnion() ? each.types : each))
          .map((each) => (each as ts.StringLiteralType).value),
    };
  });
}
