"""One reading of the bus, shared by all viewers, and refreshed only while there are any."""

import asyncio
import gzip
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from gpu_watchdog.bus.port import Bus, BusError, LogInfo
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.fleet.inventory import InventoryReader
from gpu_watchdog.fleet.rows import Row
from gpu_watchdog.logs import log
from gpu_watchdog.web.details import Details, Timeline
from gpu_watchdog.web.picture import Picture

SHORTEST_REST = 0.5
# A viewer waits this long for a newer reading, unless the last is from before a period with no viewers.
_TIMEOUT, _IDLE = 0.5, 20.0
FLEET_EVENTS, _MOST_NODES = 30, 256
AWAIT_NODES = 600.0
"""When the bus comes back empty, the nodes that it had are unknown until they report, for at most this long."""


class Cache:
    def __init__(self, bus: Bus, clock: Callable[[], float] = time.monotonic) -> None:
        self.error: str | None = None
        """Why the last reading failed. The one before it is still served."""
        self.packed = b""
        """The fleet's document, as gzipped JSON."""
        self._bus, self._clock = bus, clock
        self._reader = InventoryReader()
        self._picture: Picture | None = None
        self._log = LogInfo("", 0)
        self._reading: asyncio.Task[None] | None = None
        self._due = float("-inf")
        self._latest = Timeline(None, FLEET_EVENTS)
        self._awaited: dict[str, Row] = {}
        self._emptied = float("-inf")
        self._details: OrderedDict[str, Details] = OrderedDict()

    async def picture(self) -> Picture | None:
        """None if the bus has never been read."""
        overdue = self._clock() - self._due
        if overdue >= 0 and (self._reading is None or self._reading.done()):
            self._reading = asyncio.create_task(self._read())
        if reading := self._reading:
            await asyncio.wait([reading], timeout=_TIMEOUT if self._picture and overdue < _IDLE else None)
            if reading.done():
                reading.result()
        return self._picture

    async def node(self, picture: Picture, name: str) -> dict[str, Any]:
        details = self._details.setdefault(name, Details(name))
        self._details.move_to_end(name)
        if len(self._details) > _MOST_NODES:
            self._details.popitem(last=False)
        error = self.error
        if not error:
            try:
                await details.catch_up(self._bus, self._log, picture.time)
            except BusError as failure:
                error = str(failure)
        return details.added_to(picture.node(name, details.heard), picture.health(name)) | {"error": error}

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.wait([self._reading])

    async def _read(self) -> None:
        started = self._clock()
        try:
            now = time.time()
            picture = await Picture.take(await self._reader.read(self._bus), now, self._picture)
            info = await self._bus.info()
            await self._latest.catch_up(self._bus, info)
            if self._picture and info.identity != self._log.identity:
                self._awaited, self._emptied = self._picture.nodes, started
            self._awaited = picture.await_nodes(self._awaited if started - self._emptied < AWAIT_NODES else {})
            self._picture, self._log, self.error = picture, info, None
        except (BusError, ConfigError) as error:
            if self.error != str(error):
                log.warning("cannot read the bus", error=str(error))
            self.error = str(error)
        if self._picture:
            document = self._picture.fleet() | {"error": self.error, "events": self._latest.events}
            self.packed = gzip.compress(to_json(document), compresslevel=3)
        # However large the fleet, the bus is left alone for half of the time.
        now = self._clock()
        self._due = now + (SHORTEST_REST if self.error else max(SHORTEST_REST, now - started))
