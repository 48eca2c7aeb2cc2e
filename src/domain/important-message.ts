import * as v from "valibot";

export interface ImportantMessage {
  text: string;
  author: string;
  created_at: Date;
}

/** The message as producers write it. */
export interface ImportantMessageInput {
  text: string;
  author: string;
  created_at: string | number;
}

/** How a time is spelt is no matter for the domain, so `parseTime` is handed in. */
export function importantMessageSchema(
  parseTime: (spelling: unknown) => Date | undefined,
): v.GenericSchema<ImportantMessageInput, ImportantMessage> {
  return v.object({
    text: v.string(),
    author: v.string(),
    created_at: v.pipe(
      v.union([v.string(), v.number()]),
      v.transform((spelling) => parseTime(spelling) ?? new Date(NaN)),
      v.date("expected a time such as 2027-01-02T09:30:00Z"),
    ),
  });
}

const ALARMING_WORDS = /\b(?:urgent|critical|important|outage|down|full|failed|failure)\b/i;

/** A message is important if it uses an alarming word. */
export function isImportant({ text }: ImportantMessage): boolean {
  return ALARMING_WORDS.test(text);
}
