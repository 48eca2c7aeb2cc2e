// `deno test` has no flag for a timeout, so scripts/test.ts loads this before each file.
import { beforeEach } from "node:test";

const timeoutMs = Number(process.env.TEST_TIMEOUT_MS);
const { setTimeout, clearTimeout } = globalThis; // Taken before a test can mock them.
let timer: NodeJS.Timeout | undefined;

beforeEach((test) => {
  clearTimeout(timer);
  timer = setTimeout(() => {
    // An error thrown here would not end the test.
    console.error(`"${test.name}" did not end within ${timeoutMs} ms`);
    process.exit(1);
  }, timeoutMs).unref();
});
