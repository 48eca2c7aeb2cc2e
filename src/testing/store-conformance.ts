import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import type { Member } from "../application/ports/sorted-sets.ts";
import type { IdempotencyStore, Ticket } from "../application/ports/store.ts";

/** One rule of the {@link IdempotencyStore} contract. */
export interface ConformanceCase {
  /** The rule, worded as a test's name. */
  readonly name: string;
  /** Rejects if the store breaks the rule. */
  run(): Promise<void>;
}

/**
 * The contract of {@link IdempotencyStore}, as cases for any test runner:
 *
 * ```ts
 * for (const { name, run } of storeConformance(() => cacheStore(myCache))) test(name, run);
 * ```
 *
 * Each case makes one store and closes it. Its keys are new and expire within a minute, so the
 * server may be a shared one. It runs on real time, and holds at most three leases at once.
 */
export function storeConformance<Tx>(
  createStore: () => IdempotencyStore<Tx> | Promise<IdempotencyStore<Tx>>,
): ConformanceCase[] {
  return Object.entries(RULES).map(([name, rule]) => ({
    name,
    async run() {
      const trial = new Trial(await createStore());
      try {
        await rule(trial);
      } finally {
        await trial.end();
      }
    },
  }));
}

/** A life that a case waits out, and one that no case outlasts. */
const SHORT_MS = 200;
const LONG_MS = 60_000;
const PATIENCE_MS = 15_000;

/** Keys that a careless encoding, collation or pattern match would take for one another. */
const ODD_KEYS = [
  ...["a", "A", "a ", "á", "a\u0301", "%", "_", "*", "a:b", "a%3Ab", "{a}", "}{", "'\"\\", "a\r\n"],
  ...["🙂", "🙃", "__proto__", `${"k".repeat(1000)}1`, `${"k".repeat(1000)}2`],
];

/** One case's store, and the leases that it must give back. */
class Trial {
  readonly store: IdempotencyStore<unknown>;
  readonly key = `conformance:${crypto.randomUUID()}`;
  readonly #held = new Set<Ticket>();

  constructor(store: IdempotencyStore<unknown>) {
    this.store = store;
  }

  ticket(leaseMs = LONG_MS, key = this.key): Ticket {
    return { key, token: crypto.randomUUID(), leaseMs };
  }

  async claim(ticket: Ticket): Promise<string> {
    const { state } = await this.store.claim(ticket);
    if (state === "claimed") this.#held.add(ticket);
    return state;
  }

  /** Has the ticket released at the end. */
  keep(ticket: Ticket): Ticket {
    this.#held.add(ticket);
    return ticket;
  }

  /** Claims an event that must be free. */
  async hold(leaseMs = LONG_MS, key = this.key): Promise<Ticket> {
    const ticket = this.ticket(leaseMs, key);
    assert.equal(await this.claim(ticket), "claimed", `${JSON.stringify(key)} must be free`);
    return ticket;
  }

  /** What a newcomer is told. */
  async look(key = this.key): Promise<string> {
    const ticket = this.ticket(LONG_MS, key);
    const { state } = await this.store.claim(ticket);
    if (state === "claimed") await this.store.release(ticket);
    return state;
  }

  /** Lets a lease lapse, and has a successor take the event. */
  async takeOver(): Promise<{ late: Ticket; successor: Ticket; transactional: boolean }> {
    const [late, successor] = [this.ticket(SHORT_MS), this.ticket()];
    const claim = await this.store.claim(late);
    assert(claim.state === "claimed", "a new event must be claimed");
    this.#held.add(late);
    await eventually("the lease lapses", async () => (await this.claim(successor)) === "claimed");
    return { late, successor, transactional: claim.tx !== undefined };
  }

  async end(): Promise<void> {
    await Promise.allSettled([...this.#held].map((ticket) => this.store.release(ticket)));
    await this.store.close();
  }
}

async function eventually(what: string, holds: () => Promise<boolean>): Promise<void> {
  const deadline = performance.now() + PATIENCE_MS;
  while (!(await holds())) {
    assert(performance.now() < deadline, `waited ${PATIENCE_MS} ms in vain until ${what}`);
    await sleep(20);
  }
}

const RULES: Record<string, (trial: Trial) => Promise<void>> = {
  async "a held event is busy, and free again once released"(t) {
    const ticket = await t.hold();
    assert.equal(await t.look(), "busy");
    await t.store.release(ticket);
    assert.equal(await t.look(), "claimed");
  },

  async "a completed event is done, and its lease is gone"(t) {
    const ticket = await t.hold();
    assert.equal(await t.store.complete(ticket, LONG_MS), "done");
    assert.equal(await t.look(), "done");
    assert.equal(await t.store.renew(ticket), false);
  },

  async "a done marker gives its fingerprint back, if the store says that it keeps them"(t) {
    if (!t.store.keepsFingerprints) return;
    for (const fingerprint of ["999999999100000001", undefined]) {
      const ticket = { ...t.ticket(LONG_MS, `${t.key}-${fingerprint}`), fingerprint };
      assert.equal(await t.claim(ticket), "claimed");
      assert.equal(await t.store.complete(ticket, LONG_MS), "done");
      const other = { ...t.ticket(LONG_MS, ticket.key), fingerprint: "100000000100000000" };
      const claim = await t.store.claim(other);
      assert(claim.state === "done", "an event with a done key must not be claimed");
      assert.equal(claim.fingerprint, fingerprint);
    }
  },

  async "every call is safe to repeat with the same ticket"(t) {
    const failed = await t.hold();
    assert.equal(await t.claim(failed), "claimed");
    for (let i = 0; i < 2; i++) assert.equal(await t.store.renew(failed), true);
    for (let i = 0; i < 2; i++) await t.store.release(failed);
    const ticket = await t.hold();
    for (let i = 0; i < 2; i++) assert.equal(await t.store.complete(ticket, LONG_MS), "done");
    await t.store.release(ticket);
    assert.equal(await t.claim(ticket), "done");
  },

  async "another token can neither renew nor release a lease"(t) {
    const [owner, stranger] = [await t.hold(), t.ticket()];
    assert.equal(await t.store.renew(stranger), false);
    await t.store.release(stranger);
    assert.equal(await t.look(), "busy");
    assert.equal(await t.store.renew(owner), true);
  },

  async "a renewal does not bring a released lease back"(t) {
    const ticket = await t.hold();
    await t.store.release(ticket);
    assert.equal(await t.store.renew(ticket), false);
    assert.equal(await t.look(), "claimed");
  },

  async "a renewed lease outlives one that was not"(t) {
    const renewed = await t.hold(8 * SHORT_MS);
    const { key } = await t.hold(9 * SHORT_MS, `${t.key}-unrenewed`);
    await eventually("the other lease lapses", async () => {
      assert.equal(await t.store.renew(renewed), true);
      return (await t.look(key)) === "claimed";
    });
    assert.equal(await t.look(), "busy");
  },

  async "a lapsed lease is taken over, and its old owner cannot touch the new one"(t) {
    const { late, successor } = await t.takeOver();
    assert.equal(await t.store.renew(late), false);
    await t.store.release(late);
    assert.equal(await t.look(), "busy");
    assert.equal(await t.store.renew(successor), true);
  },

  async "a late completion counts, or is rolled back, and leaves the successor's lease"(t) {
    const { late, successor, transactional } = await t.takeOver();
    assert.equal((await t.store.complete(late, LONG_MS)) === "done", !transactional);
    assert.equal(await t.store.renew(successor), true);
    await t.store.release(successor);
    assert.equal(await t.look(), transactional ? "claimed" : "done");
  },

  async "a done event is forgotten after its own time, and no other with it"(t) {
    const kept = await t.hold(LONG_MS, `${t.key}-kept`);
    await t.store.complete(kept, LONG_MS);
    await t.store.complete(await t.hold(), SHORT_MS);
    await eventually("the done marker expires", async () => (await t.look()) === "claimed");
    assert.equal(await t.look(kept.key), "done");
    assert.equal(await t.store.complete(await t.hold(), LONG_MS), "done");
    assert.equal(await t.look(), "done");
  },

  async "of many claims at once, one wins"(t) {
    const states = await Promise.all(Array.from({ length: 20 }, () => t.claim(t.ticket())));
    assert.deepEqual(states.sort(), [...Array<string>(19).fill("busy"), "claimed"]);
  },

  async "a claim that races a completion never wins"(t) {
    for (let round = 0; round < 20; round++) {
      const owner = await t.hold(LONG_MS, `${t.key}-${round}`);
      const look = (): Promise<string> => t.look(owner.key);
      const answers = await Promise.all([look(), t.store.complete(owner, LONG_MS), look()]);
      assert(!answers.includes("claimed"), "a done event was claimed");
    }
  },

  async "keys that look alike stay apart"(t) {
    const keys = ODD_KEYS.map((odd) => `${t.key}:${odd}`);
    for (const key of keys) await t.store.complete(await t.hold(LONG_MS, key), LONG_MS);
    for (const key of keys) assert.equal(await t.look(key), "done");
  },

  async "claimAll, if the store has it, answers for each event, and completes or releases all that it got"(
    t,
  ) {
    const { store } = t;
    if (!store.claimAll) return;
    const events = ODD_KEYS.map((odd, n) => ({
      key: `${t.key}:${odd}`,
      fingerprint: `1000000001000000${10 + n}`,
    }));
    const [done, busy, expired] = events.map(({ key }) => key) as [string, string, string];
    await store.complete(await t.hold(LONG_MS, done), LONG_MS);
    await store.complete(await t.hold(LONG_MS, expired), 1);
    await eventually("a marker expires", async () => (await t.look(expired)) === "claimed");
    const single = await t.hold(LONG_MS, busy);
    const statesOf = async (ticket: Ticket): Promise<string[]> =>
      (await store.claimAll!(t.keep(ticket), events)).map(({ state }) => state);
    const restAre = (state: string): string[] => [
      "done",
      "busy",
      ...events.slice(2).map(() => state),
    ];

    const [released, completed] = [t.ticket(), t.ticket()];
    for (let i = 0; i < 2; i++) assert.deepEqual(await statesOf(released), restAre("claimed"));
    assert.deepEqual(await statesOf(t.ticket()), restAre("busy"));
    assert.equal(await t.look(expired), "busy");
    await store.release(released);
    assert.deepEqual(await statesOf(completed), restAre("claimed"));
    assert.equal(await store.complete(completed, LONG_MS), "done");
    assert.deepEqual(await statesOf(t.ticket()), restAre("done"));
    await store.release(single);
    assert.deepEqual(await store.claim(t.ticket(LONG_MS, expired)), {
      state: "done",
      fingerprint: events[2]!.fingerprint,
    });
  },

  async "a note is kept by key and name, replaced and deleted"({ store: { notes }, key }) {
    const texts = { a: "", A: "1", "a:b": `"é🙂\n${"x".repeat(100_000)}`, "{a}": "null" };
    const read = (): Promise<unknown[]> =>
      Promise.all(Object.keys(texts).map((name) => notes.get(key, name)));
    await notes.set(key, "A", "old", LONG_MS);
    for (const [name, text] of Object.entries(texts)) await notes.set(key, name, text, LONG_MS);
    assert.equal(await notes.get(`${key}:a`, "b"), undefined);
    await notes.delete(key, []);
    assert.deepEqual(await read(), Object.values(texts));
    for (let i = 0; i < 2; i++) await notes.delete(key, ["a", "a:b", "never set"]);
    assert.deepEqual(await read(), [undefined, "1", undefined, "null"]);
  },

  async "a note outlives a lease, and expires"(t) {
    const { notes } = t.store;
    const ticket = await t.hold();
    await notes.set(t.key, "kept", "1", LONG_MS);
    await notes.set(t.key, "brief", "1", SHORT_MS);
    await t.store.release(ticket);
    await eventually("the note expires", async () => !(await notes.get(t.key, "brief")));
    assert.equal(await notes.get(t.key, "kept"), "1");
    assert.equal(await t.look(), "claimed");
  },

  async "a record, if the store has them, is swapped only from the text that it holds"({
    store: { records },
    key,
  }) {
    if (!records) return;
    const text = `"é🙂\n'${"x".repeat(10_000)}`;
    assert.equal(await records.swap(key, "a", "b", LONG_MS), false);
    assert.equal(await records.swap(key, undefined, text, LONG_MS), true);
    for (const other of [undefined, "a", text.toUpperCase()]) {
      assert.equal(await records.swap(key, other, "b", LONG_MS), false);
    }
    assert.equal((await records.read(key)).text, text);
    assert.equal((await records.read(`${key}-other`)).text, undefined);
    for (const from of [
      [key, text],
      [`${key}-new`, undefined],
    ] as const) {
      const swaps: Promise<boolean>[] = Array.from({ length: 8 }, (_, n) =>
        records.swap(from[0], from[1], `${n}`, LONG_MS),
      );
      const wins = await Promise.all(swaps);
      assert.equal(wins.filter(Boolean).length, 1, "of many swaps at once, one must win");
      assert.equal((await records.read(from[0])).text, `${wins.indexOf(true)}`);
    }
  },

  async "a record expires by the clock that it is read with"({ store: { records }, key }) {
    if (!records) return;
    const { now } = await records.read(key);
    await records.swap(key, undefined, "a", SHORT_MS);
    await eventually("the record expires", async () => !(await records.read(key)).text);
    const passedMs = (await records.read(key)).now - now;
    assert(passedMs >= SHORT_MS - 1 && passedMs < LONG_MS, `its clock moved ${passedMs} ms`);
    assert.equal(await records.swap(key, "a", "b", LONG_MS), false);
    assert.equal(await records.swap(key, undefined, "b", LONG_MS), true);
  },

  async "a sorted set, if the store has them, changes whole and only as expected"({
    store: { sets },
    key,
  }) {
    if (!sets) return;
    const member = (name: string, score: number, text = name): Member => ({ name, score, text });
    const all = [
      member("é'", 0, `"🙂\n\\`),
      member("b", 9),
      member("a", 10),
      member("B", 2 ** 53 - 1),
    ];
    const absent = { name: "a", text: undefined };
    assert.equal(
      await sets.change(key, { expected: absent, put: all.toReversed(), remove: [] }),
      true,
    );
    for (const expected of [absent, { name: "a", text: "A" }, { name: "c", text: "c" }]) {
      assert.equal(
        await sets.change(key, { expected, put: [member("c", 1)], remove: ["b"] }),
        false,
      );
    }
    assert.deepEqual(await sets.range(key, 0, 9), all);
    assert.deepEqual(await sets.range(key, 9, 2), all.slice(1, 3));
    assert.deepEqual(await sets.range(`${key}-other`, 0, 9), []);

    const replace = (_: unknown, n: number): Promise<boolean> =>
      sets.change(key, {
        expected: all[2]!,
        put: [member("a", 1, `${n}`)],
        remove: ["b", "B", "c"],
      });
    const wins = await Promise.all(Array.from({ length: 8 }, replace));
    assert.equal(wins.filter(Boolean).length, 1, "of many changes at once, one must win");
    assert.deepEqual(await sets.range(key, 1, 9), [member("a", 1, `${wins.indexOf(true)}`)]);
    await sets.change(key, { expected: all[0]!, put: [], remove: ["é'", "a"] });
    assert.deepEqual(await sets.range(key, 0, 9), []);
  },

  async "inspect, if the store has it, tells free from running from done"(t) {
    if (!t.store.inspect) return;
    const state = async (key = t.key): Promise<boolean[]> => {
      const { running, done } = await t.store.inspect!(key);
      return [running, done];
    };
    const ticket = await t.hold();
    assert.deepEqual(await state(), [true, false]);
    assert.deepEqual(await state(`${t.key}-other`), [false, false]);
    assert.equal(await t.store.complete(ticket, LONG_MS), "done");
    assert.deepEqual(await state(), [false, true]);
    const { doneForMs = LONG_MS } = await t.store.inspect(t.key);
    assert(doneForMs > LONG_MS - PATIENCE_MS && doneForMs <= LONG_MS, `done for ${doneForMs} ms`);

    const brief = await t.hold(LONG_MS, `${t.key}-brief`);
    await t.store.complete(brief, SHORT_MS);
    await eventually("the done marker expires", async () => !(await state(brief.key))[1]);
  },

  async "forget, if the store has it, removes one done marker and no lease"(t) {
    if (!t.store.forget) return;
    const [forgotten, kept] = [await t.hold(), await t.hold(LONG_MS, `${t.key}-kept`)];
    assert.equal(await t.store.forget(t.key), false);
    assert.equal(await t.look(), "busy");
    for (const ticket of [forgotten, kept]) await t.store.complete(ticket, LONG_MS);
    assert.deepEqual([await t.store.forget(t.key), await t.store.forget(t.key)], [true, false]);
    assert.deepEqual([await t.look(), await t.look(kept.key)], ["claimed", "done"]);
  },

  async "check resolves to a list of warnings, and disturbs no lease"(t) {
    const ticket = await t.hold();
    const warnings = (await Promise.all([t.store.check(), t.store.check()])).flat();
    for (const warning of warnings) assert.equal(typeof warning, "string");
    assert.equal(await t.store.renew(ticket), true);
  },
};
