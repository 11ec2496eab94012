"""One row for each GPU, from the agents', the engine's and the scheduler's records."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.config.problems import unknown_node
from gpu_watchdog.fleet.rows import NodeRows, Row
from gpu_watchdog.fleet.selection import Wanted
from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.subjects import unescape
from gpu_watchdog.model.text import plural
from gpu_watchdog.store.records import Mirror, read_some
from gpu_watchdog.store.state_mirror import StateMirror
from gpu_watchdog.store.views import (
    DriverView,
    EngineView,
    SchedulerView,
    allocations_mirror,
    driver_views,
    labels_of,
    read_scheduler,
)

FEW = 256
"""Up to so many nodes are quicker to fetch one by one than the whole of a larger fleet."""

Source = Literal["all", "driver", "scheduler", "cuda", "nvidia", "tensorflow"]
"""The last two are MADlib's names. TensorFlow finds its GPUs through CUDA."""

_VIEWS: dict[Source, Callable[[NodeRows], list[Row]]] = {
    "all": NodeRows.combined,
    "driver": NodeRows.driver,
    "scheduler": NodeRows.scheduler,
    "cuda": NodeRows.cuda,
    "nvidia": NodeRows.nvidia,
    "tensorflow": NodeRows.cuda,
}


# asyncio.run takes the repr of its result, which for a large fleet costs a second.
@dataclass(frozen=True, repr=False)
class Inventory:
    drivers: dict[str, DriverView]
    scheduler: SchedulerView
    engine: EngineView
    unread: frozenset[str] = frozenset()
    """The nodes whose reports were not wanted."""

    def node(self, name: str) -> NodeRows:
        known = self.engine.state.nodes.get(name)
        return NodeRows(name, self.drivers.get(name), self.scheduler, known, bool(self.engine.leader))

    def labels(self, name: str, reported: dict[str, str]) -> dict[str, str]:
        return labels_of(self.engine.state.nodes.get(name), reported, self.scheduler.nodes.get(name))

    def names(self, source: Source = "all") -> list[str]:
        return sorted(self.drivers.keys() | (self.scheduler.nodes if source == "scheduler" else ()))

    def select(self, wanted: Wanted, source: Source = "all", names: Iterable[str] | None = None) -> Iterator[Row]:
        """Building rows is most of the work, so it builds none for a node that plainly has no such GPUs."""
        for name in self.names(source) if names is None else names:
            driver = self.drivers.get(name)
            if not wanted.suits_node(name, self.labels(name, driver.report.labels if driver else {})):
                continue
            # The scheduler's view may have other cards, and ignores what runs on them.
            if not driver or source == "scheduler" or wanted.may_suit(driver.report.gpus):
                yield from wanted.select(_VIEWS[source](self.node(name)))

    def with_drivers(self, drivers: dict[str, DriverView]) -> "Inventory":
        """The report of a node that has left the fleet, or changed its name, stays on the bus until it expires."""
        if (state := self.engine.state).memos:
            drivers = {name: view for name, view in drivers.items() if name in state.nodes or not view.doubt}
        return replace(self, drivers=drivers)

    def count(self, source: Source) -> int:
        """Of the GPUs that were read."""
        if source in ("all", "driver"):
            return sum(len(view.report.gpus) for view in self.drivers.values())
        return sum(1 for _ in self.select(Wanted(), source))

    def is_same(self, name: str, earlier: "Inventory") -> bool:
        """Whether nothing but their ages can differ in the node's rows."""
        return self._facts(name) == earlier._facts(name)

    def _facts(self, name: str) -> tuple[object, ...]:
        driver, scheduler = self.drivers.get(name), self.scheduler
        own = driver and (driver.report, driver.doubt), scheduler.nodes.get(name), self.engine.state.nodes.get(name)
        return own, scheduler.kind, scheduler.doubt, bool(self.engine.leader)

    def misspelt(self, nodes: Iterable[str]) -> str | None:
        """Says so if one of these is not in the fleet."""
        known = self.drivers.keys() | self.scheduler.nodes.keys() | self.unread
        if not (strangers := sorted(set(nodes) - known)):
            return None
        return unknown_node(strangers[0], known) + (f" (and {len(strangers) - 1:,} more)" if strangers[1:] else "")

    def caveat(self, source: Source = "all") -> str | None:
        """What a reader should know about the rows as a whole."""
        scheduler = self.scheduler
        if source == "scheduler" and scheduler.kind is None:
            return "No engine has reported a scheduler: see engine.scheduler."
        if source in ("all", "scheduler") and scheduler.doubt:
            cause = scheduler.problem or "is the engine running?"
            return f"No GPU counts as free, because {scheduler.doubt} ({cause}). Try --source driver."
        if _VIEWS[source] is NodeRows.cuda:
            views = [view.report.cuda for view in self.drivers.values()]
            failing = sum(bool(cuda and cuda.error) for cuda in views)
            unknown = sum(cuda is None or cuda.devices is None for cuda in views) - failing
            counts = {"fails to start": failing, "is absent or has not been asked": unknown}
            return " ".join(f"CUDA {what} on {plural(n, 'node')}." for what, n in counts.items() if n) or None
        return None


class InventoryReader:
    """Each reading after the first fetches only what has changed."""

    def __init__(self) -> None:
        self._beats, self._reports = Mirror("heartbeats", Heartbeat), Mirror("reports", NodeCards)
        self._allocations, self._state = allocations_mirror(), StateMirror()

    async def read(self, bus: Bus) -> Inventory:
        """The reports come first. They take longest, and a node may be cordoned meanwhile."""
        now = time.time()
        beats, reports = await self._beats.catch_up(bus), await self._reports.catch_up(bus)
        return (await self._without_drivers(bus, now)).with_drivers(driver_views(reports, beats, now))

    async def read_few(self, bus: Bus, wanted: Wanted) -> Inventory | None:
        """Only the nodes whose names and labels may fit. None if it is quicker to read all."""
        if not (wanted.nodes or wanted.labels) or len(keys := await bus.keys("reports")) <= FEW:
            return None
        now, names, labels = time.time(), frozenset(map(unescape, keys)), dict(wanted.labels)
        inventory = await self._without_drivers(bus, now)
        # A label that neither the engine nor the scheduler has may be in the report, so it is taken to fit.
        if len(few := [name for name in names if wanted.suits_node(name, inventory.labels(name, labels))]) > FEW:
            return None
        beats = await read_some(bus, "heartbeats", few, Heartbeat)
        reports = await read_some(bus, "reports", few, NodeCards)
        return replace(inventory, unread=names.difference(few)).with_drivers(driver_views(reports, beats, now))

    async def _without_drivers(self, bus: Bus, now: float) -> Inventory:
        return Inventory({}, await read_scheduler(bus, now, self._allocations), await self._state.read_engine(bus))


async def read_inventory(bus: Bus, wanted: Wanted | None = None) -> Inventory:
    """In a large fleet it may leave out the nodes that `wanted` rules out."""
    reader = InventoryReader()
    return (wanted and await reader.read_few(bus, wanted)) or await reader.read(bus)


async def list_gpus(bus: Bus, source: Source = "all", wanted: Wanted | None = None) -> list[Row]:
    return list((await read_inventory(bus, wanted)).select(wanted or Wanted(), source))
