"""A NATS connection that is made on demand, and whose failures all become a BusError that names the cause.

The client's own reconnecting is off. It buffers publishes and sends them late, after the caller has given up, which
would reorder a node's events and let a former leader write.
"""

import asyncio
import os
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import nats.errors
import nats.js.errors
from nats.aio.client import Client, RawCredentials

from gpu_watchdog.bus.node_login import NodeLogin
from gpu_watchdog.bus.permissions import inbox_of
from gpu_watchdog.bus.port import BusError, ConflictError, DeniedError, TooLargeError, UnreachableError
from gpu_watchdog.config.bus import BusSettings, TlsSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.section import read_text
from gpu_watchdog.tls import lenient

TIMEOUT = 3.0
NOT_PREPARED = "the stream is not there; the engine creates it, on a server with JetStream enabled"
_WRONG_LAST_SEQUENCE = (10071, 10164)
_STREAM_NOT_FOUND, _MESSAGE_TOO_LARGE = 10059, 10054
_TIME_TO_CLOSE = 0.5
_NOT_ADMITTED = " (an engine with engine.join must be running, and its log says why it refuses a node)"

_CREDENTIALS = re.compile(r"(?s)BEGIN NATS USER JWT-+\n[\w.-]+\n.*BEGIN USER NKEY SEED-+\nSU[A-Z2-7]{56}\n", re.ASCII)


@asynccontextmanager
async def deadline() -> AsyncIterator[None]:
    """For each call to the client, which waits for ever on a full socket, and can swallow a cancellation.

    A daemon whose cancellation was swallowed would never stop.
    """
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    try:
        async with asyncio.timeout(TIMEOUT):
            yield
    finally:
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError


class _Client(Client):
    @property
    def ssl_context(self) -> ssl.SSLContext:
        """Also the one that the client makes itself, when a server asks for TLS and `bus.tls` is not set."""
        return lenient(super().ssl_context)


class Connection:
    def __init__(self, settings: BusSettings, node: str | None = None, login: NodeLogin | None = None) -> None:
        """A `login` takes the place of the one in the settings."""
        self._settings, self._node, self._login = settings, node, login
        self._urls = [url.get_secret_value() for url in settings.url]
        # A bad file stops the start. Later it is a failure to retry: the file may be in the middle of being renewed.
        if login:
            login.check()
        else:
            login_options(settings, self._urls[0])
        self._tls_options()
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        self._failed: BusError | None = None
        self._last_error: Exception | None = None

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        client = self._client if self._client and self._client.is_connected else await self._connect()
        try:
            yield client
        except (nats.errors.NoRespondersError, nats.js.errors.NoStreamResponseError):
            raise self.failure(NOT_PREPARED) from None
        except nats.js.errors.APIError as error:
            if error.err_code in _WRONG_LAST_SEQUENCE:
                raise ConflictError("a record was changed by someone else") from None
            if error.err_code == _MESSAGE_TOO_LARGE:
                raise self.failure(str(error.description), TooLargeError) from None
            missing = error.err_code in (None, _STREAM_NOT_FOUND)
            raise self.failure(NOT_PREPARED if missing else str(error.description)) from None
        except TimeoutError:
            # A refused publish gets no reply; the server's reason arrives separately.
            reason, self._last_error = self._last_error, None
            kind = DeniedError if "permissions violation" in str(reason).lower() else BusError
            raise self.failure(f"no answer ({reason})" if reason else "no answer", kind) from None
        except (nats.errors.Error, OSError) as error:
            kind = TooLargeError if isinstance(error, nats.errors.MaxPayloadError) else BusError
            raise self.failure(str(error), kind) from None

    def failure(self, reason: str, kind: type[BusError] = BusError) -> BusError:
        server = urlsplit(self._urls[0])
        return kind(f"NATS at {server.hostname}:{server.port or 4222}: {reason}")

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await _disconnect(client)

    async def _connect(self) -> Client:
        failed_before = self._failed
        async with self._connecting:
            if self._client and self._client.is_connected:
                return self._client
            # Callers that waited for an attempt share its failure, or the last would wait through one for each.
            if self._failed is failed_before:
                await self.close()
                failures = []
                for _ in self._urls:
                    # The next one first: the server that was just lost is the least likely to answer.
                    self._urls.append(self._urls.pop(0))
                    try:
                        self._client = await self._dial(self._urls[0])
                        return self._client
                    except (nats.errors.Error, OSError, ValueError, ConfigError) as error:
                        cause = _explain(self._last_error or error)
                        if self._login and (isinstance(error, TimeoutError | ConnectionResetError) or "Auth" in cause):
                            cause += _NOT_ADMITTED
                        failures.append(str(self.failure(f"cannot connect: {cause}")))
                    finally:
                        self._last_error = None
                self._failed = BusError("; ".join(failures))
            raise UnreachableError(str(self._failed))

    async def _dial(self, url: str) -> Client:
        client, node, self._last_error = _Client(), self._node, None
        try:
            async with deadline():
                await client.connect(
                    url,
                    name=f"gpu-watchdog {node or ''}".strip(),
                    inbox_prefix=inbox_of(self._settings.prefix, node) if node else "_INBOX",
                    error_cb=self._note_error,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=int(TIMEOUT),
                    ping_interval=3,
                    **(self._login.options() if self._login else login_options(self._settings, url)),
                    **self._tls_options(),
                )
            # The client reports success if the server closes the connection without a reason.
            if not client.is_connected:
                raise ConnectionResetError
        except BaseException:
            await _disconnect(client)
            raise
        return client

    def _tls_options(self) -> dict[str, Any]:
        return {"tls": _tls_context(self._settings.tls)} if self._settings.tls else {}

    async def _note_error(self, error: Exception) -> None:
        self._last_error = error


async def _disconnect(client: Client) -> None:
    """The client's own `close` waits until all is sent, so the socket of a frozen server has to be aborted."""

    async def close() -> None:
        with suppress(nats.errors.Error, OSError):
            await client.close()

    closing = asyncio.create_task(close())
    try:
        await asyncio.wait([closing], timeout=_TIME_TO_CLOSE)
    finally:
        if writer := getattr(client._transport, "_bare_io_writer", None):
            writer.transport.abort()
    await asyncio.wait([closing], timeout=_TIME_TO_CLOSE)


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionResetError | BrokenPipeError):
        return "the server closed the connection, as it does on wrong credentials or a missing client certificate"
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return str(error) or type(error).__name__


def login_options(settings: BusSettings, url: str) -> dict[str, Any]:
    options = {"user": settings.user, "password": settings.secret("password"), "token": settings.secret("token")}
    # The client would take these from the URL too, but without undoing the escapes.
    if not any(options.values()) and (name := (parts := urlsplit(url)).username):
        if parts.password is None:
            options["token"] = unquote(name)
        else:
            options |= {"user": unquote(name), "password": unquote(parts.password)}
    files: dict[str, Any] = {}
    if path := settings.credentials_file:
        # Checked here, since the client loops for ever on a file that lacks the JWT.
        text = read_text(path).replace("\r\n", "\n")
        if not _CREDENTIALS.search(text):
            raise ConfigError(f"{path}: not a NATS credentials file, which holds a user JWT and an NKey seed")
        files["user_credentials"] = RawCredentials(text)
    return options | files


def _tls_context(tls: TlsSettings) -> ssl.SSLContext:
    if tls.key_file and not tls.cert_file:
        raise ConfigError("bus.tls: key_file needs cert_file")
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        files = ", ".join(str(path) for path in (tls.ca_file, tls.cert_file, tls.key_file) if path)
        raise ConfigError(f"bus.tls: cannot load {files}: {error.strerror}") from None
    return context
