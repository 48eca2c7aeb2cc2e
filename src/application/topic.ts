/** Whether a topic binding takes a routing key. `*` stands for one word and `#` for any number. */
export function matchesTopic(binding: string, routingKey: string): boolean {
  const words = wordsOf(routingKey);
  // reached[n]: the binding so far can account for exactly the first n words.
  let reached = [true, ...words.map(() => false)];
  for (const part of wordsOf(binding)) {
    const before = reached;
    const first = before.indexOf(true);
    if (first === -1) return false;
    reached = before.map((_, n) =>
      part === "#" ? n >= first : before[n - 1] === true && (part === "*" || part === words[n - 1]),
    );
  }
  return reached[words.length]!;
}

/** To RabbitMQ the empty key has no words, while "." has two empty ones. */
function wordsOf(key: string): string[] {
  return key === "" ? [] : key.split(".");
}
