import type { Buffer } from "node:buffer";
import { describeError } from "../../application/error-text.ts";
import { PermanentError } from "../../application/errors.ts";
import type { OutgoingMessage } from "../../application/ports/broker.ts";
import { ByteWriter } from "../rabbitmq/wire/bytes.ts";
import { readTable, writeFields } from "../rabbitmq/wire/field-table.ts";
import type { Row } from "./database.ts";
import { bytesLiteral, textLiteral } from "./sql.ts";

// A message as a row of the outbox, and back. Headers are kept as an AMQP table, so that their
// values keep their types.

const scratch = new ByteWriter();

export function insertIntoOutbox(schema: string, messages: readonly OutgoingMessage[]): string {
  const rows = messages.map((message) => {
    const { messageId, exchange, routingKey, type, contentType, correlationId, body } = message;
    const texts = [messageId, exchange, routingKey, type, contentType, correlationId];
    return `(${[...texts.map(textLiteral), ...[headerBytes(message), body].map(bytesLiteral)].join()})`;
  });
  return `INSERT INTO ${schema}.outbox
    (event_id, exchange, routing_key, type, content_type, correlation_id, headers, body)
    VALUES ${rows.join()}`;
}

function headerBytes({ headers }: OutgoingMessage): Buffer {
  try {
    const start = scratch.reset().beginSized();
    writeFields(scratch, headers);
    return scratch.endSized(start).take();
  } catch (cause) {
    throw new PermanentError(`the headers cannot be sent: ${describeError(cause).message}`);
  }
}

export function messageOf(row: Row): OutgoingMessage {
  const optional = (column: string): string | undefined => (row[column] as string) ?? undefined;
  return {
    messageId: row.event_id as string,
    exchange: row.exchange as string,
    routingKey: row.routing_key as string,
    type: optional("type"),
    contentType: optional("content_type"),
    correlationId: optional("correlation_id"),
    headers: readTable(row.headers as Buffer, 0),
    body: row.body as Buffer,
    timestamp: new Date(Number(row.created_ms)),
  };
}
