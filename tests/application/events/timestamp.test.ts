import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";
import fc from "fast-check";
import { readEvent } from "../../../src/application/events/read-event.ts";
import { importantMessageEvent } from "../../../src/consumers/important-messages.ts";
import { parseTimestamp } from "../../../src/index.ts";

// Far from UTC, so that a time read in the machine's zone would show.
process.env.TZ = "Pacific/Auckland";

const spellings = {
  "2027-01-02T09:30:00.123456+00:00": "2027-01-02T09:30:00.123Z",
  "2027-01-02T09:30:00+02": "2027-01-02T07:30:00.000Z",
  "2027-01-02 09:30:00-0530": "2027-01-02T15:00:00.000Z",
  "2027-01-02 09:30:00": "2027-01-02T09:30:00.000Z",
  "2027-01-02T09:30:00.5": "2027-01-02T09:30:00.500Z",
  "2027-01-02t09:30z": "2027-01-02T09:30:00.000Z",
  "2027-01-02 09:30:00,25 UTC": "2027-01-02T09:30:00.250Z",
  "2027-01-02 09:30:00 +0100 CET": "2027-01-02T08:30:00.000Z",
  "2027-01-02T09:30:00+01:00[Europe/Paris]": "2027-01-02T08:30:00.000Z",
  "20270102T093000Z": "2027-01-02T09:30:00.000Z",
  " 2027-01-02 ": "2027-01-02T00:00:00.000Z",
  "Sat, 02 Jan 2027 09:30:00 GMT": "2027-01-02T09:30:00.000Z",
};

test("each spelling of a time is the same instant, in the envelope and in the example's payload", async () => {
  const event = importantMessageEvent({ consumer: { queue: "q" }, limits: {} });
  for (const [created_at, instant] of Object.entries(spellings)) {
    const payload = { text: "", author: "", created_at };
    const body = Buffer.from(JSON.stringify({ event_id: "a", created_at, payload }));
    const read = await readEvent(event, { body, exchange: "", routingKey: "q", headers: {} });
    assert.equal(read.createdAt.toISOString(), instant, created_at);
    assert.equal(read.payload.created_at.toISOString(), instant, created_at);
  }
});

test("Unix seconds and milliseconds are told apart", () => {
  assert.equal(parseTimestamp(1798882200.25).toISOString(), "2027-01-02T09:30:00.250Z");
  assert.equal(parseTimestamp(1798882200250).toISOString(), "2027-01-02T09:30:00.250Z");
});

test("what is ambiguous or impossible is not guessed at", () => {
  const refused = [
    "01/02/2027",
    "2027-02-30",
    "2027-13-01",
    "2027-01-02T24:00",
    "2027-01-02 09:30 EST",
  ];
  for (const value of [...refused, "yesterday", "", 20270102, 1798882200250000, null, {}]) {
    assert.equal(parseTimestamp(value), undefined, JSON.stringify(value));
  }
});

test("any instant is read back from any offset", () => {
  const dates = fc.date({
    min: new Date("0001-01-02"),
    max: new Date("9999-12-30"),
    noInvalidDate: true,
  });
  const property = fc.property(dates, fc.integer({ min: -839, max: 839 }), (date, minutes) => {
    const local = new Date(date.getTime() + minutes * 60_000).toISOString().slice(0, -1);
    const offset = new Date(Math.abs(minutes) * 60_000).toISOString().slice(11, 16);
    assert.deepEqual(parseTimestamp(`${local}${minutes < 0 ? "-" : "+"}${offset}`), date);
  });
  fc.assert(property, { seed: 20270102, numRuns: 1000 });
});
