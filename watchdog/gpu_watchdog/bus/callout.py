"""Answers a NATS server's auth callout: the server passes on each login that it has no user for, and we decide.

Requests and answers are JWTs. The server accepts only answers that the issuer in its configuration has signed.
"""

import asyncio
import hashlib
import json
import random
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import nats.errors
import nkeys
from nats.aio.msg import Msg

from gpu_watchdog.bus.connection import TIMEOUT, Connection, deadline
from gpu_watchdog.bus.permissions import AUTHENTICATOR, CALLOUT, JOINED, joined_rights
from gpu_watchdog.bus.port import BusError
from gpu_watchdog.config.bus import BusSettings
from gpu_watchdog.config.engine import AuthenticatorSettings
from gpu_watchdog.logs import log
from gpu_watchdog.retry import Retry

_AT_ONCE = 16
_MOST_WAITING = 2000
_LONGEST_WAIT = TIMEOUT / 2
"""A login that has waited longer is dropped, as its node would give up before the answer. The node tries again."""
LOGIN_SECONDS = 86_400.0
"""Then the server closes the connection, so that a key or token that has ended is of no more use."""


class RefusedError(Exception):
    """The text is for the logs. The server does not pass it on to the node."""


class Issuer:
    """Its key follows from the authenticator's password, so there is no second secret to hand out.

    Whoever has that password sees every login that is passed on, and must be trusted anyway.
    """

    def __init__(self, password: str) -> None:
        seed = hashlib.sha256(f"gpu-watchdog issuer:{password}".encode()).digest()
        self._keys = nkeys.from_seed(nkeys.encode_seed(seed, nkeys.PREFIX_BYTE_ACCOUNT))
        self.public_key: str = self._keys.public_key.decode()

    def sign(self, kind: str, details: dict[str, Any], **claims: object) -> str:
        claims |= {"iss": self.public_key, "iat": int(time.time()), "nats": details | {"type": kind, "version": 2}}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, claims)
        signed = ".".join(_encode(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{_encode(self._keys.sign(signed.encode()))}"


def _encode(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


class Callout:
    def __init__(
        self, bus: BusSettings, login: AuthenticatorSettings, identify: Callable[[str, str], Awaitable[str]]
    ) -> None:
        """`identify` turns a user and password into the node that they prove, or raises RefusedError."""
        own = {"user": AUTHENTICATOR, "password": login.password, "password_file": login.password_file}
        others = dict.fromkeys(("token", "token_file", "credentials_file"))
        self._connection = Connection(bus.model_copy(update=own | others))
        self._identify, self._prefix = identify, bus.prefix
        self._waiting: asyncio.Queue[tuple[float, Msg]] = asyncio.Queue(_MOST_WAITING)

    async def check(self) -> None:
        """Raises BusError unless the server accepts the authenticator."""
        try:
            async with self._connection.use():
                pass
        finally:
            await self._connection.close()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for work in (self._listen, *[self._answer_each] * _AT_ONCE):
                    group.create_task(work())
        finally:
            await self._connection.close()

    async def _listen(self) -> None:
        retry = Retry("cannot answer nodes' logins; trying again", longest=2)
        while True:
            try:
                async with self._connection.use() as client:
                    # The password may have changed since the last connection.
                    self._issuer = Issuer(client.options["password"])
                    async with deadline():
                        await client.subscribe(CALLOUT, queue=AUTHENTICATOR, cb=self._take)
                    retry.succeeded()
                    log.info("answering nodes' logins")
                    while client.is_connected:
                        await asyncio.sleep(0.5)
            except BusError as error:
                await self._connection.close()
                await retry.failed(error)

    async def _take(self, message: Msg) -> None:
        with suppress(asyncio.QueueFull):
            self._waiting.put_nowait((time.monotonic(), message))

    async def _answer_each(self) -> None:
        while True:
            came, message = await self._waiting.get()
            if time.monotonic() - came < _LONGEST_WAIT:
                answer = await self._answer(message.data)
                with suppress(nats.errors.Error, OSError):
                    async with deadline():
                        await message.respond(answer.encode())

    async def _answer(self, asked: bytes) -> str:
        """Only the server can publish a request, so its signature is not checked."""
        try:
            request = json.loads(urlsafe_b64decode(asked.split(b".")[1] + b"=="))["nats"]
            user, server, login = request["user_nkey"], request["server_id"]["id"], request["connect_opts"]
        except (ValueError, LookupError, TypeError):
            log.warning("cannot read a login that NATS passed on; remove xkey from its auth_callout")
            return ""
        try:
            node = await self._identify(login.get("user", ""), login.get("pass", ""))
        except RefusedError as error:
            return self._issuer.sign("authorization_response", {"error": str(error)}, sub=user, aud=server)
        # With jitter, so that nodes which came together do not all come back together.
        expires = int(time.time() + LOGIN_SECONDS * random.uniform(0.75, 1)) + 1
        granted = self._issuer.sign("user", joined_rights(self._prefix, node), sub=user, aud=JOINED, exp=expires)
        return self._issuer.sign("authorization_response", {"jwt": granted}, sub=user, aud=server)
