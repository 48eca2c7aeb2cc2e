"""A Python service that knows only the wire format. It places an order twice, and prints the reply."""

import asyncio
import json
import sys
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID, uuid4

import aio_pika
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Order(Strict):
    customer: str
    total: Decimal
    account: int
    due: datetime


class Invoice(Strict):
    customer: str
    cents: int
    due: AwareDatetime


class Event[Payload](Strict):
    event_id: UUID = Field(default_factory=uuid4)
    created_at: AwareDatetime
    payload: Payload


async def main(url: str, name: str) -> None:
    async with await aio_pika.connect(url) as connection:
        channel = await connection.channel()
        exchange = await channel.declare_exchange(name, "topic", durable=True)
        invoices = await channel.declare_queue(exclusive=True)
        await invoices.bind(exchange, "invoice.sent")

        due = datetime(2027, 2, 1, 9, 30, 0, 123456)
        order = Order(customer="Zoë 🙂", total=Decimal("12.50"), account=2**63 - 1, due=due)
        event = Event[Order](created_at=datetime.now(UTC), payload=order)
        for _ in range(2):
            message = aio_pika.Message(
                event.model_dump_json().encode(),
                correlation_id="request-1",
                headers={"tenant": "acme", "shard": 3_000_000_000},
            )
            await exchange.publish(message, "order.placed")

        async with invoices.iterator(no_ack=True, timeout=30) as replies:
            reply = await anext(replies)

    invoice = Event[Invoice].model_validate_json(reply.body)
    assert invoice.event_id == UUID(reply.message_id)
    assert reply.delivery_mode == aio_pika.DeliveryMode.PERSISTENT
    seen = {
        "sent": event.model_dump(mode="json", exclude={"payload"}),
        "invoice": invoice.payload.model_dump(mode="json"),
        "properties": [reply.type, reply.content_type, reply.correlation_id],
        "headers": reply.headers,
    }
    print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
