"""Reads a JetStream stream through throw-away consumers. The caller remembers its position, so nothing is acknowledged.

The client's own `fetch` cannot distinguish an idle stream from a lost server, and an engine must.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from gpu_watchdog.bus.connection import deadline
from gpu_watchdog.bus.jetstream_api import NANO, api
from gpu_watchdog.bus.port import Batch, BusError, Entry
from gpu_watchdog.bus.pulls import Pulls

_NO_MORE = ("404", "408")
_THROW_AWAY = {"ack_policy": "none", "mem_storage": True, "num_replicas": 1, "inactive_threshold": 30 * NANO}


async def consume(
    client: Client, stream: str, prefix: str, after: int, config: dict[str, Any], failure: Callable[[str], BusError]
) -> AsyncGenerator[Batch]:
    """The server's count of pending messages can be too high: 2.9 keeps one in it that is removed before its delivery.

    So past the number that was there at first, requests ask the server to say when it runs dry. If a request brings
    nothing though more is pending, then the count is wrong, the server was too slow, or a purge has moved the consumer
    to the end. A new consumer mends all three.
    """
    latest = 0
    while True:
        start = {"deliver_policy": "by_start_sequence", "opt_start_seq": (latest or after) + 1}
        consumer = await _create(client, stream, config | start)
        pulls = Pulls(client, f"{stream}.{consumer['name']}")
        delivered, pending = 0, consumer["num_pending"]
        try:
            # Past the last message, 2.9 may count one as pending.
            if latest and pending and (await api(client, f"STREAM.INFO.{stream}"))["state"]["last_seq"] == latest:
                pending = 0
            if not pending:
                yield Batch([], at_end=True)
            is_stuck = False
            while not is_stuck:
                async with deadline():
                    messages = await pulls.next(no_wait=pending > 0 and delivered >= consumer["num_pending"])
                entries = []
                for message in messages:
                    if not message.reply:
                        if (status := (message.headers or {}).get("Status")) not in _NO_MORE:
                            raise failure(f"reading was interrupted (status {status})")
                        pending = 0 if pulls.ran_dry(message) else pending
                        is_stuck = pending > 0 and len(messages) == 1
                        continue
                    position, number, stored, pending = _receipt(message)
                    delivered += 1
                    if number != delivered:
                        raise failure("a message went missing in transit")
                    # On a replica that lags, a new consumer starts earlier than asked.
                    if position <= latest:
                        continue
                    latest, other = position, _other_bytes(message) if message.headers else 0
                    entries.append(Entry(position, message.subject[len(prefix) :], message.data, stored / NANO, other))
                yield Batch(entries, at_end=not pending)
        finally:
            with suppress(nats.errors.Error, OSError):
                async with deadline():
                    await pulls.close()


async def position_before(client: Client, stream: str, moment: float) -> int:
    start = {"deliver_policy": "by_start_time", "opt_start_time": datetime.fromtimestamp(moment, UTC).isoformat()}
    consumer = await _create(client, stream, start)
    await api(client, f"CONSUMER.DELETE.{stream}.{consumer['name']}")
    return int(consumer["delivered"]["stream_seq"])


async def _create(client: Client, stream: str, config: dict[str, Any]) -> dict[str, Any]:
    return await api(client, f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config | _THROW_AWAY})


def _receipt(message: Msg) -> tuple[int, int, int, int]:
    """Stream position, delivery number, time and messages left, from either form of the reply subject."""
    tokens = message.reply.split(".")
    position, number, stored, pending = tokens[5:9] if len(tokens) == 9 else tokens[7:11]
    return int(position), int(number), int(stored), int(pending)


def _other_bytes(message: Msg) -> int:
    """The server gives the size of a payload that it leaves out. A publisher may have set that header to anything."""
    headers = message.headers or {}
    left_out = headers.get("Nats-Msg-Size", "")
    is_size = not message.data and left_out.isdecimal() and len(left_out) < 10
    return sum(map(len, (*headers, *headers.values()))) + (int(left_out) if is_size else 0)
