import { Buffer } from "node:buffer";
import { ByteWriter } from "./bytes.ts";

// A frame is a type byte, a channel word, a four-byte size, the payload and an end byte.

export const FRAME = { method: 1, header: 2, body: 3, heartbeat: 8 } as const;
export const PAYLOAD_AT = 7;
const FRAME_END = 0xce;
const FRAME_OVERHEAD = 8;

/** Methods of the basic class, as the first four bytes of a method frame's payload. */
export const BASIC = {
  cancel: 0x3c001e,
  publish: 0x3c0028,
  return: 0x3c0032,
  deliver: 0x3c003c,
  ack: 0x3c0050,
  nack: 0x3c0078,
} as const;

/** A header frame's payload is the class, a zero word, the body's size, then the properties. */
export const BODY_SIZE_AT = 4;
export const PROPERTIES_AT = 12;

export const HEARTBEAT: Uint8Array = Uint8Array.of(FRAME.heartbeat, 0, 0, 0, 0, 0, 0, FRAME_END);
const END: Uint8Array = Uint8Array.of(FRAME_END);

/** Receives the frame at `start..end` of `bytes`, which nothing will overwrite. */
export type FrameListener = (bytes: Buffer, start: number, end: number) => void;

/**
 * Cuts a socket's chunks into frames, of any size: the broker delivers header frames larger than
 * the negotiated maximum. Throws if the peer does not speak AMQP.
 */
export function frameReader(onFrame: FrameListener): (chunk: Buffer) => void {
  let partial: Buffer[] = [];
  let have = 0;
  let need = 0;

  return (chunk) => {
    let bytes = chunk;
    if (have > 0) {
      partial.push(chunk);
      have += chunk.length;
      if (have < need) return;
      bytes = Buffer.concat(partial);
    }
    let start = 0;
    while (true) {
      need = PAYLOAD_AT;
      if (bytes.length - start < need) break;
      if (bytes[start]! > FRAME.heartbeat) throw new Error("the server does not speak AMQP 0-9-1");
      need = bytes.readUInt32BE(start + 3) + FRAME_OVERHEAD;
      if (bytes.length - start < need) break;
      if (bytes[start + need - 1] !== FRAME_END) throw new Error("the server sent a broken frame");
      onFrame(bytes, start, start + need);
      start += need;
    }
    have = bytes.length - start;
    partial = have > 0 ? [bytes.subarray(start)] : [];
  };
}

export interface Content {
  readonly exchange: string;
  readonly routingKey: string;
  readonly properties: Buffer;
  readonly body: Uint8Array;
}

/** Properties cannot be split, so they must fit one frame. */
export function maxPropertiesBytes(frameMax: number): number {
  return frameMax - FRAME_OVERHEAD - PROPERTIES_AT;
}

const scratch = new ByteWriter();
const MANDATORY = 1;

/** Writes a mandatory publish. The body is handed on in slices, not copied. */
export function writePublish(
  channel: number,
  { exchange, routingKey, properties, body }: Content,
  frameMax: number,
  write: (bytes: Uint8Array) => void,
): void {
  const out = scratch.reset();
  let start = out.u8(FRAME.method).u16(channel).beginSized();
  out.u32(BASIC.publish).u16(0).shortText(exchange).shortText(routingKey).u8(MANDATORY);
  out.endSized(start).u8(FRAME_END);

  start = out.u8(FRAME.header).u16(channel).beginSized();
  out
    .u16(BASIC.publish >> 16)
    .u16(0)
    .u64(body.length)
    .bytes(properties);
  out.endSized(start).u8(FRAME_END);

  const sliceBytes = frameMax - FRAME_OVERHEAD;
  for (let at = 0; at < body.length; at += sliceBytes) {
    const slice = body.length <= sliceBytes ? body : body.subarray(at, at + sliceBytes);
    write(out.u8(FRAME.body).u16(channel).u32(slice.length).take());
    write(slice);
    write(END);
  }
  if (out.length > 0) write(out.take());
}

/** Encodes an ack for each of `singles`, after one for everything up to `through` unless it is 0. */
export function encodeAcks(channel: number, through: number, singles: readonly number[]): Buffer {
  const out = scratch.reset();
  const ack = (tag: number, multiple: number): void => {
    const start = out.u8(FRAME.method).u16(channel).beginSized();
    out.u32(BASIC.ack).u64(tag).u8(multiple).endSized(start).u8(FRAME_END);
  };
  if (through > 0) ack(through, 1);
  for (const tag of singles) ack(tag, 0);
  return out.take();
}
