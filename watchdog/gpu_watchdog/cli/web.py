"""`web` and `demo`, which can both serve the page."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Annotated, Any

import typer

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.cli.options import Config, on_bus
from gpu_watchdog.config.servers import WebSettings, parse_address
from gpu_watchdog.config.settings import load_settings
from gpu_watchdog.logs import configure_logging, log

ListenOption = Annotated[
    str | None, typer.Option("--listen", metavar="HOST:PORT", help="Where to serve the page, in place of web.listen.")
]


def web(listen: ListenOption = None, config: Config = None) -> None:
    """Serve a read-only, live page about the fleet, and the same data as JSON. By default on 127.0.0.1:8470."""
    from gpu_watchdog.web.server import WebServer

    settings = load_settings(config)
    server = WebServer(listening_on(listen, settings.web))

    async def serve(bus: Bus) -> None:
        log.info("serving the page", url=server.url)
        await server.serve(bus)

    on_bus(settings, lambda bus: until_interrupted(serve(bus)))


def listening_on(listen: str | None, settings: WebSettings) -> WebSettings:
    try:
        return settings if listen is None else settings.model_copy(update={"listen": parse_address(listen)})
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--listen") from None


async def until_interrupted(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def demo(
    bus: Annotated[
        str | None, typer.Option(metavar="URL", help="A NATS server to play it on, under a prefix of its own.")
    ] = None,
    web: Annotated[bool, typer.Option("--web", help="Show a larger fleet on the web page, until interrupted.")] = False,
    listen: ListenOption = None,
    config: Config = None,
) -> None:
    """Play scripted faults on a simulated fleet, through the real agent, bus and engine. It needs no GPU.

    Of the configuration only the bus's credentials are used, with --bus, and the `web` section, with --web.
    """
    from gpu_watchdog.demo.stage import bus_for_demo, play, play_on

    configure_logging(logging.WARNING)
    if listen and not web:
        raise typer.BadParameter("it goes with --web", param_hint="--listen")
    bus_settings = bus_for_demo(bus, load_settings(config).bus if bus else None)
    if web:
        from gpu_watchdog.web.server import WebServer

        server = WebServer(listening_on(listen, load_settings(config).web))
        asyncio.run(until_interrupted(play_on(bus_settings, server.url, server.serve)))
    else:
        asyncio.run(play(bus_settings))
