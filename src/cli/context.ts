import type { Progress } from "../infrastructure/command.ts";
import type { Flags } from "./arguments.ts";
import type { Target } from "./target.ts";

/** All that a command is given. */
export interface Context extends Target {
  /** The event's id or business key, or the ordered key, for a command that takes one. */
  readonly id: string;
  readonly flags: Flags;
  readonly progress: Progress;
  /** Aborts on Ctrl-C. */
  readonly signal: AbortSignal;
}
