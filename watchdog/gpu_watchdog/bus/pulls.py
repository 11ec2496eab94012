"""Keeps one pull request open on a JetStream consumer."""

import asyncio
import json
from contextlib import suppress

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from gpu_watchdog.bus import port

# A 2.9 server that finds a request expired just as a message arrives may drop it silently.
_OVERDUE = 1.1
# A server disconnects a client for which it holds 64 MiB.
_BATCH_BYTES = 8 * 1024 * 1024
_ASK_AGAIN = ("Message Size Exceeds MaxBytes", "Batch Completed", "Requests Pending")
_NO_RESPONDERS = "503"
_SPREAD_SECONDS = 0.01


class Pulls:
    def __init__(self, client: Client, consumer: str) -> None:
        self._client = client
        self._consumer = consumer
        self._inbox = client.new_inbox()
        self._arrived: list[Msg] = []
        self._has_arrived = asyncio.Event()
        self._subscription: Subscription | None = None
        self._requests = self._pending = 0
        self._expires = self._overdue = 0.0
        self._answered = False

    async def next(self, no_wait: bool) -> list[Msg]:
        """All that has come, and at least one: messages, and statuses, which have no reply subject.

        With `no_wait`, a new request that has got messages ends as soon as the server has no more.
        """
        messages: list[Msg] = []
        while not messages:
            if not self._arrived and (self._pending <= 0 or asyncio.get_running_loop().time() >= self._overdue):
                await self._ask(no_wait)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._overdue):
                    await self._has_arrived.wait()
            self._has_arrived.clear()
            messages, self._arrived = [message for message in self._arrived if self._take(message)], []
        self._answered = True
        return messages

    def ran_dry(self, status: Msg) -> bool:
        """A request ends before it expires only if the server has no more."""
        return status.subject == self._reply_subject and asyncio.get_running_loop().time() < self._expires

    async def close(self) -> None:
        if self._subscription:
            await self._subscription.unsubscribe()
        await self._client.publish(f"$JS.API.CONSUMER.DELETE.{self._consumer}", reply=self._reply_subject)

    @property
    def _reply_subject(self) -> str:
        """Each request has its own, so that the late end of one is not taken for the end of the next."""
        return f"{self._inbox}.{self._requests}"

    async def _receive(self, message: Msg) -> None:
        self._arrived.append(message)
        self._has_arrived.set()

    def _take(self, message: Msg) -> bool:
        """False for a status that only means that we must ask again."""
        if message.reply:
            self._pending -= 1
            return True
        status = message.headers or {}
        if status.get("Status") == _NO_RESPONDERS and not self._answered:
            # In a cluster, our server may confirm a new consumer before it knows the route to it.
            self._overdue = asyncio.get_running_loop().time() + _SPREAD_SECONDS
            return False
        if message.subject == self._reply_subject:
            self._pending = 0
        return status.get("Description") not in _ASK_AGAIN

    async def _ask(self, no_wait: bool) -> None:
        if not self._subscription:
            replies = f"{self._inbox}.*"
            self._subscription = await self._client.subscribe(replies, cb=self._receive, pending_bytes_limit=2**30)
        self._requests, self._pending = self._requests + 1, port.BATCH
        now = asyncio.get_running_loop().time()
        self._expires, self._overdue = now + port.IDLE_SECONDS, now + port.IDLE_SECONDS * _OVERDUE
        limits = {"batch": port.BATCH, "max_bytes": _BATCH_BYTES, "expires": int(port.IDLE_SECONDS * 1e9)}
        request = json.dumps(limits | {"no_wait": no_wait}).encode()
        await self._client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer}", request, self._reply_subject)
