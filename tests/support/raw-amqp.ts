import { Buffer } from "node:buffer";
import { once } from "node:events";
import { connect } from "node:net";
import { until } from "./until.ts";

// Another producer's view of the broker, in bytes. It shares no code with the adapter, so that the
// two cannot agree on a mistake.

export const hex = (digits) => Buffer.from(digits.replaceAll(" ", ""), "hex");
const uint = (size, value) => hex(value.toString(16).padStart(2 * size, "0"));
const prefixed = (size, data) => Buffer.concat([uint(size, data.length), data]);
export const short = (text) => prefixed(1, Buffer.from(text));
export const long = (data) => prefixed(4, Buffer.from(data));

/** A header's value: its type letter, then its bytes. */
export const typed = (type, bytes) => Buffer.concat([Buffer.from(type), bytes]);
export const text = (value) => typed("S", long(value));
export const field = (name, value) => Buffer.concat([short(name), value]);
export const table = (fields) =>
  long(Buffer.concat(Object.entries(fields).map(([name, value]) => field(name, value))));

/** In the order of their flags, each with its size or the size of its length prefix. */
const PROPERTIES: [string, { fixed?: number; prefix?: number }][] = Object.entries({
  ...{ contentType: { prefix: 1 }, contentEncoding: { prefix: 1 }, headers: { prefix: 4 } },
  ...{ deliveryMode: { fixed: 1 }, priority: { fixed: 1 }, correlationId: { prefix: 1 } },
  ...{ replyTo: { prefix: 1 }, expiration: { prefix: 1 }, messageId: { prefix: 1 } },
  ...{ timestamp: { fixed: 8 }, type: { prefix: 1 }, userId: { prefix: 1 }, appId: { prefix: 1 } },
});

/** Joins properties that are each given as their bytes. */
export function joinProperties(properties) {
  const flag = (sum, [name], index) => (properties[name] ? sum | (0x8000 >> index) : sum);
  const parts = PROPERTIES.flatMap(([name]) => properties[name] ?? []);
  return Buffer.concat([uint(2, PROPERTIES.reduce(flag, 0)), ...parts]);
}

export function splitProperties(bytes) {
  const properties: any = {};
  let at = 2;
  PROPERTIES.forEach(([name, { fixed, prefix = 0 }], index) => {
    if (!(bytes.readUInt16BE(0) & (0x8000 >> index))) return;
    properties[name] = bytes.subarray(at, (at += fixed ?? prefix + bytes.readUIntBE(at, prefix)));
  });
  return properties;
}

/** One connection with one confirm channel. Make one call at a time. */
async function connectRaw(url) {
  const { hostname, port, username, password } = new URL(url);
  const socket = connect(Number(port), hostname).setNoDelay(true);
  await once(socket, "connect");
  let unread = Buffer.alloc(0);
  socket.on("data", (chunk: Buffer) => (unread = Buffer.concat([unread, chunk])));

  function write(type, channel, ...parts) {
    const payload = long(Buffer.concat(parts));
    socket.write(Buffer.concat([uint(1, type), uint(2, channel), payload, hex("ce")]));
  }

  async function read() {
    const size = () => unread.readUInt32BE(3) + 8;
    await until("the broker answers", () => unread.length >= 8 && unread.length >= size());
    const payload = unread.subarray(7, size() - 1);
    unread = unread.subarray(size());
    return payload;
  }

  async function reply() {
    const payload = await read();
    const closed = ["000a0032", "00140028"].includes(payload.toString("hex", 0, 4));
    if (closed) throw new Error(payload.toString("utf8", 7, 7 + payload[6]!));
    return payload;
  }

  function call(channel, ...parts) {
    write(1, channel, ...parts);
    return reply();
  }

  socket.write("AMQP\x00\x00\x09\x01");
  await reply();
  const login = [short("PLAIN"), long(`\0${username}\0${password}`), short("en_US")];
  await call(0, hex("000a 000b"), table({}), ...login);
  write(1, 0, hex("000a 001f 0001 00020000 0000")); // tune-ok: 128 KiB frames, no heartbeats
  await call(0, hex("000a 0028"), short("/"), hex("00 00")); // connection.open
  await call(1, hex("0014 000a 00")); // channel.open
  await call(1, hex("0055 000a 00")); // confirm.select

  const declare = (queue, bits, args) =>
    call(1, hex("0032 000a 0000"), short(queue), hex(bits), table(args));

  return {
    declare: (queue, args = {}) => declare(queue, "02", args),

    /** How many messages wait in a queue. */
    async count(queue) {
      const answer = await declare(queue, "01", {});
      return answer.readUInt32BE(answer.length - 8);
    },

    /** Sends a body of one frame through the default exchange, and waits for its confirm. */
    async publish(queue, body, properties = {}) {
      const bytes = Buffer.from(body);
      write(1, 1, hex("003c 0028 0000 00"), short(queue), hex("00"));
      write(2, 1, hex("003c 0000"), uint(8, bytes.length), joinProperties(properties));
      write(3, 1, bytes);
      await reply();
    },

    /** Waits for a message and removes it. */
    take: (queue) =>
      until(`${queue} gives a message`, async () => {
        const answer = await call(1, hex("003c 0046 0000"), short(queue), hex("01"));
        if (answer.readUInt16BE(2) !== 0x47) return undefined;
        const properties = splitProperties((await read()).subarray(12));
        return { properties, body: await read() };
      }),

    async close() {
      await call(0, hex("000a 0032 00c8 00 0000 0000")).finally(() => socket.destroy());
    },
  };
}

export async function withRaw(url, body) {
  const raw = await connectRaw(url);
  try {
    return await body(raw);
  } finally {
    await raw.close();
  }
}
