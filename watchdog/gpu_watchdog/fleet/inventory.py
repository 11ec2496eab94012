"""One row for each GPU, from the agents', the engine's and the scheduler's records."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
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

    def names(self, source: Source = "all") -> list[str]:
        return sorted(self.drivers.keys() | (self.scheduler.nodes if source == "scheduler" else ()))

    def select(self, wanted: Wanted, source: Source = "all", names: Iterable[str] | None = None) -> Iterator[Row]:
        """Building rows is most of the work, so it builds none for a node that plainly has no such GPUs."""
        for name in self.names(source) if names is None else names:
            driver = self.drivers.get(name)
            # The scheduler's view may have other cards, and ignores what runs on them.
            if name in self.unread or (driver and source != "scheduler" and not wanted.may_suit(driver.report.gpus)):
                continue
            if wanted.suits_node(name, (node := self.node(name)).labels):
                yield from wanted.select(_VIEWS[source](node))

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

    async def read(self, bus: Bus, wanted: Wanted | None = None) -> Inventory:
        """In a large fleet it may leave out the nodes that `wanted` rules out. That suits a single reading."""
        now = time.time()
        few, unread = await self._narrow(bus, wanted, now)
        if unread:
            beats = await read_some(bus, "heartbeats", few, Heartbeat)
            reports = await read_some(bus, "reports", few, NodeCards)
        else:
            beats, reports = await self._beats.catch_up(bus), await self._reports.catch_up(bus)
        drivers = driver_views(reports, beats, now)
        scheduler, engine = await read_scheduler(bus, now, self._allocations), await self._state.read_engine(bus)
        # The report of a node that has left the fleet, or changed its name, stays on the bus until it expires.
        if engine.state.memos:
            drivers = {name: view for name, view in drivers.items() if name in engine.state.nodes or not view.doubt}
        return Inventory(drivers, scheduler, engine, unread)

    async def _narrow(self, bus: Bus, wanted: Wanted | None, now: float) -> tuple[list[str], frozenset[str]]:
        """The few nodes whose names and labels may fit, and the others. Both are empty if it is best to read all."""
        if not (wanted and (wanted.nodes or wanted.labels)) or len(keys := await bus.keys("reports")) <= FEW:
            return [], frozenset()
        known = (await self._state.read_engine(bus)).state.nodes
        listed = (await read_scheduler(bus, now, self._allocations)).nodes
        names = frozenset(map(unescape, keys))
        # A label that neither of these has may be in the report, so it is taken to fit.
        labeled = ((name, labels_of(known.get(name), dict(wanted.labels), listed.get(name))) for name in names)
        few = [name for name, labels in labeled if wanted.suits_node(name, labels)]
        return (few, names.difference(few)) if len(few) <= FEW else ([], frozenset())


async def read_inventory(bus: Bus, wanted: Wanted | None = None) -> Inventory:
    return await InventoryReader().read(bus, wanted)


async def list_gpus(bus: Bus, source: Source = "all", wanted: Wanted | None = None) -> list[Row]:
    return list((await read_inventory(bus, wanted)).select(wanted or Wanted(), source))
