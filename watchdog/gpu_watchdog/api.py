"""The Python API: the fleet's GPUs, its events, and a node's health. It only reads."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import cast, get_args

from gpu_watchdog.bus.port import BusError, open_bus
from gpu_watchdog.config.problems import ConfigError, unknown
from gpu_watchdog.config.settings import Settings, load_settings, settings_for_url
from gpu_watchdog.fleet.health_cache import HealthCache
from gpu_watchdog.fleet.holders import GpuHolder
from gpu_watchdog.fleet.inventory import Source, list_gpus
from gpu_watchdog.fleet.node_health import NodeHealth
from gpu_watchdog.fleet.rows import GpuInfo, GpuShare
from gpu_watchdog.fleet.selection import Wanted, any_of, parse_memory, sold_as
from gpu_watchdog.model.events.base import Common
from gpu_watchdog.model.events.catalog import describe, typed
from gpu_watchdog.model.hostlist import expand
from gpu_watchdog.model.tolerant import read_tolerantly
from gpu_watchdog.store.history import read_events

__all__ = ["BusError", "ConfigError", "FleetEvent", "GpuInfo", "GpuShare", "events", "gpu_configuration", "node_health"]

ConfigPath = str | os.PathLike[str] | None
"""A configuration file, or the URL of a NATS server."""


@dataclass(frozen=True, slots=True)
class FleetEvent:
    id: str
    type: str
    time: datetime
    node: str
    summary: str
    data: Common
    """The model of its type. For a type that this version does not know, only the fields that all events have."""


def gpu_configuration(
    config: ConfigPath = None,
    *,
    free: bool = False,
    sku: str | Iterable[str] | None = None,
    vendor: str | None = None,
    min_memory: str | None = None,
    count: int = 1,
    labels: Mapping[str, str] | None = None,
    devices: Mapping[str, int] | None = None,
    source: Source = "all",
    node: str | Iterable[str] | None = None,
    user: str | Iterable[str] | None = None,
) -> list[GpuInfo]:
    """The fleet's GPUs, filtered as by `gpu-watchdog gpus`. It blocks, and works inside a notebook's event loop too."""
    if (view := str(source).strip().lower()) not in get_args(Source):
        raise ValueError(unknown("source", source, get_args(Source)))
    memory = None if min_memory is None else parse_memory(str(min_memory))
    host_lists = [node] if isinstance(node, str) else () if node is None else node
    nodes = frozenset(name for each in host_lists for name in expand(each.strip()))
    wanted = Wanted(any_of(sku), vendor, memory, free, count, labels or {}, devices or {}, nodes, any_of(user))

    async def read() -> list[GpuInfo]:
        bus = open_bus(_settings(config))
        try:
            rows = await list_gpus(bus, cast(Source, view), wanted)
        finally:
            await bus.close()
        for row in rows:
            size = row["memory_bytes"] and f"{sold_as(row['memory_bytes']) / 2**30:.0f} GB"
            row["description"] = ", ".join(filter(None, (row["sku"] or "GPU", size)))
            row["hostname"], row["shares"] = row.pop("node"), [GpuShare(**share) for share in row["shares"]]
            row["holders"] = [GpuHolder(**holder) for holder in row["holders"]]
        return [GpuInfo(**row) for row in rows]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, read()).result()


async def events(
    config: ConfigPath = None, *, node: str | None = None, history: bool = False, follow: bool = True
) -> AsyncGenerator[FleetEvent]:
    """The events from the first iteration on, after all earlier ones if `history`. Following survives outages."""
    bus = open_bus(_settings(config))
    try:
        after = 0 if history else (await bus.info()).last
        async with aclosing(read_events(bus, node=node, follow=follow, after=after)) as stream:
            async for event in stream:
                data = typed(event) or read_tolerantly(Common, event.data)[0]
                yield FleetEvent(event.id, event.type, event.time, event.node, describe(event), data)
    finally:
        await bus.close()


def node_health(node: str | None = None) -> NodeHealth:
    """A node's health, by default this machine's, and whether to checkpoint now. Call it at every step.

    Only the first call for a node waits, for 2 s at most. It raises nothing: what cannot be read is `unknown`.
    """
    global _cache, _cached_for
    if (fleet := (os.environ.get("GPU_WATCHDOG_CONFIG"), os.environ.get("GPU_WATCHDOG_BUS__URL"))) != _cached_for:
        earlier, _cache, _cached_for = _cache, HealthCache(_settings), fleet
        earlier.close()
    return _cache.get("" if node is None else str(node).strip())


def _after_fork() -> None:
    global _cache
    _cache = HealthCache(_settings, parent=_cache)


def _settings(config: ConfigPath = None) -> Settings:
    if isinstance(config, str) and "://" in config:
        return settings_for_url(config.strip())
    path = config or os.environ.get("GPU_WATCHDOG_CONFIG")
    return load_settings(Path(path) if path else None)


_cache = HealthCache(_settings)
_cached_for: object = None
os.register_at_fork(after_in_child=_after_fork)
