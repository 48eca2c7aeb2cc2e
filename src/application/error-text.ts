const MAX_NAME = 100;
const MAX_MESSAGE = 1000;
const MAX_STACK = 2000;
const MAX_CAUSES = 3;

/** A thrown value as short text, fit for a header or a log line. */
interface ErrorText {
  name: string;
  message: string;
  stack: string;
}

/** Never throws, whatever was thrown: a string, a cyclic cause, an object whose getters fail. */
export function describeError(error: unknown): ErrorText {
  try {
    if (!(error instanceof Error)) return { name: typeof error, message: textOf(error), stack: "" };
    // A subclass that sets no name of its own inherits "Error".
    const name = error.name === "Error" ? error.constructor.name : error.name;
    return {
      name: truncate(String(name), MAX_NAME),
      message: truncate(withCauses(error), MAX_MESSAGE),
      stack: truncate(framesOf(error), MAX_STACK),
    };
  } catch {
    return { name: typeof error, message: "(the thrown value cannot be read)", stack: "" };
  }
}

/** What to ask someone whose server turned a connection away, or cannot be found. */
export function reachHint(message: string): string {
  return /ECONNREFUSED|ENOTFOUND/.test(message) ? " (is it running, and is the URL right?)" : "";
}

export function truncate(text: string, length: number): string {
  if (text.length <= length) return text;
  return `${text.slice(0, length - 1).replace(/\p{Surrogate}$/u, "")}…`;
}

/** Someone else's text, short and in quotes, for use inside a message of ours. */
export function quote(text: string): string {
  return JSON.stringify(truncate(text, 255));
}

function textOf(value: unknown): string {
  const text = String((value as { message?: unknown } | null | undefined)?.message ?? value);
  // A failed connection to a name with several addresses says why only in its parts.
  if (text === "" && value instanceof AggregateError) return textOf(value.errors[0]);
  return truncate(text, MAX_MESSAGE);
}

function withCauses(error: Error): string {
  let text = textOf(error);
  let cause = error.cause;
  for (let depth = 0; depth < MAX_CAUSES && cause !== undefined; depth++) {
    if (!text.includes(textOf(cause))) text += `: ${textOf(cause)}`;
    cause = cause instanceof Error ? cause.cause : undefined;
  }
  return text;
}

/** The stack without the message that opens it, which could crowd out every frame. */
function framesOf(error: Error): string {
  const stack = String(error.stack ?? "");
  const firstFrame = stack.indexOf("\n    at ", String(error.message).length);
  return firstFrame === -1 ? stack : stack.slice(firstFrame + 1);
}
