"""Requests to JetStream."""

import json
from typing import Any

from nats.aio.client import Client
from nats.js.errors import APIError

from gpu_watchdog.bus.connection import TIMEOUT, deadline

NANO = 1_000_000_000


async def api(client: Client, call: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    return await request(client, f"$JS.API.{call}", json.dumps(body).encode() if body else b"")


async def request(client: Client, subject: str, body: bytes, headers: dict[str, str] | None = None) -> dict[str, Any]:
    async with deadline():
        reply: dict[str, Any] = json.loads((await client.request(subject, body, TIMEOUT, headers=headers)).data)
    if "error" in reply:
        APIError.from_error(reply["error"])
    return reply
