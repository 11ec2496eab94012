"""The page's HTTP server: access control, routes, and listening until cancelled."""

import asyncio
import gzip
import hmac
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path

import uvicorn
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.config.servers import WebSettings
from gpu_watchdog.logs import log
from gpu_watchdog.web.cache import Cache
from gpu_watchdog.web.reports import Reports, parse_period

STATIC = Path(__file__).with_name("static")
_MOST_CONNECTIONS = 1000
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Data must not be kept, and a page from before an upgrade must not meet scripts from after it.
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Access:
    """The page's own files hold nothing about the fleet, so they need no token: they are what asks for it."""

    def __init__(self, app: ASGIApp, token: str | None, loopback_name: str | None) -> None:
        """With a `loopback_name`, only that and other names for loopback are answered.

        Otherwise any site could point a name of its own at 127.0.0.1, and read the fleet through a visitor's browser.
        """
        self._app, self._token, self._loopback_name = app, token, loopback_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(scope["path"], Headers(scope=scope)) or self._app)(scope, receive, with_headers)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        host = headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._loopback_name and name != self._loopback_name.lower() and not is_loopback(name):
            return JSONResponse({"error": "this server listens on loopback, and answers only to localhost"}, 421)
        is_public = path == "/" or path.startswith("/static/")
        if self._token and not is_public and not hmac.compare_digest(_given_token(headers), self._token.encode()):
            error = "send web.token as `Authorization: Bearer TOKEN`"
            return JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})
        return None


def _given_token(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    return value.encode("latin-1") if scheme.lower() == "bearer" else b""


def build_app(cache: Cache, reports: Reports) -> Starlette:
    async def page(request: Request) -> Response:
        return FileResponse(STATIC / "index.html")

    async def fleet(request: Request) -> Response:
        if not (picture := await cache.picture()):
            return JSONResponse({"error": cache.error}, 503)
        headers = {"Age": _age(picture.time), "Vary": "Accept-Encoding"}
        if "gzip" in request.headers.get("accept-encoding", ""):
            return Response(cache.packed, 200, headers | {"Content-Encoding": "gzip"}, "application/json")
        return Response(gzip.decompress(cache.packed), 200, headers, "application/json")

    async def node(request: Request) -> Response:
        # The name is not part of the path, where browsers and proxies would act on its slashes and dots.
        if not (name := request.query_params.get("name")):
            return JSONResponse({"error": "say which node: api/node?name=NODE"}, 400)
        if not (picture := await cache.picture()):
            return JSONResponse({"error": cache.error}, 503)
        if (name := picture.current_name(name)) not in picture.nodes:
            return JSONResponse({"error": f"No node is named {name[:253]}."}, 404)
        document = await cache.node(picture, name)
        return Response(to_json(document, inf_nan_mode="null"), 200, {"Age": _age(picture.time)}, "application/json")

    async def report(request: Request) -> Response:
        try:
            seconds = parse_period(request.query_params.get("since", "7d"))
        except ValueError as error:
            return JSONResponse({"error": str(error)}, 400)
        kept = await reports.of(seconds)
        if kept.document is None:
            return JSONResponse({"error": kept.error}, 503)
        document = to_json(kept.document | {"error": kept.error}, inf_nan_mode="null")
        return Response(document, 200, {"Age": _age(kept.time)}, "application/json")

    routes = [Route("/", page), Route("/api/fleet", fleet), Route("/api/node", node), Route("/api/report", report)]
    return Starlette(routes=[*routes, Mount("/static", StaticFiles(directory=STATIC))])


def _age(since: float) -> str:
    return str(max(int(time.time() - since), 0))


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the command, which may have more than this server to stop."""
        yield


class _Failures(logging.Handler):
    """Libraries' logs are silenced, but a request that ends in an exception must leave a trace."""

    def emit(self, record: logging.LogRecord) -> None:
        log.error("a request failed", exc_info=record.exc_info)


logging.getLogger("uvicorn.error").addHandler(_Failures(logging.ERROR))


class WebServer:
    def __init__(self, settings: WebSettings) -> None:
        """Takes the port at once, so that a busy one is a ConfigError before anything else has started."""
        self._token, address = settings.access_token(), settings.listen
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise address.refused(error, "--listen or web.listen") from None
        bound, port = self._socket.getsockname()[:2]
        self._loopback_name = address.host if is_loopback(bound) else None
        self.url = f"http://{address._replace(port=port)}/"
        if not (self._loopback_name or self._token):
            log.warning("anyone who can reach this address can read the fleet; set web.token_file", url=self.url)

    async def serve(self, bus: Bus) -> None:
        cache, reports = Cache(bus), Reports(bus)
        config = uvicorn.Config(
            Access(build_app(cache, reports), self._token, self._loopback_name),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        server = _Uvicorn(config)
        serving = asyncio.create_task(server.serve([self._socket]))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving
            await cache.close()
