"""Keeps the scheduler's view on the bus, for people who have no rights to the scheduler, and notices disagreements.

Cordons matter more than any of this, so no failure here ends the engine's term. A dry run reads the scheduler too, but
does not act on its list of nodes: that would retire nodes, and end the incidents and real cordons of an earlier engine.
It does take their labels.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from itertools import islice

import msgspec

from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.concurrent_calls import call_for_each
from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.schedulers import NodeNames
from gpu_watchdog.engine.core.inputs import Noticed, Roster
from gpu_watchdog.engine.core.labels import LONGEST_WAIT
from gpu_watchdog.engine.worker_channel import WorkerChannel
from gpu_watchdog.engine.workers.disagreements import Disagreements, Finding
from gpu_watchdog.engine.workers.labels import LabelWatch, in_parts
from gpu_watchdog.engine.workers.roster import RosterWatch
from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import ActionError, Allocations, Scheduler
from gpu_watchdog.model.allocations import FORMAT, Allocation, Survey
from gpu_watchdog.model.subjects import FLEET, escape
from gpu_watchdog.model.text import one_line
from gpu_watchdog.retry import Retry
from gpu_watchdog.store.views import SURVEY, read_drivers, read_scheduler

PAUSE = 2.0
GOOD_FOR = 15.0
LASTING_ROUNDS = 4
ROSTER_DEADLINE = 30.0
"""If the scheduler has not listed its nodes by then, the budget goes by the agents alone."""
# Records expire with `bus.retention`, so even an unchanged one is written again now and then.
_REWRITE = 1800.0
_WRITES_AT_ONCE = 32


async def take_census(bus: Bus, channel: WorkerChannel, settings: EngineSettings, scheduler: Scheduler | None) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(_survey(bus, channel, settings, scheduler))
        group.create_task(_compare(bus, channel, settings.reconcile_interval))
        # Not `wait_for`, which on Python 3.11 can swallow the cancellation that ends the term.
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_WAIT):
                await channel.may_read.wait()
        channel.may_read.set()
        # The scheduler's list counts only once the backlog has been read.
        await channel.world()
        await asyncio.sleep(ROSTER_DEADLINE)
        if (await channel.world()).budget.awaits_roster:
            await channel.report(Roster())


class AllocationWriter:
    """Writes the nodes that changed, then the survey that confirms all of them."""

    def __init__(self, bus: Bus, scheduler: str | None) -> None:
        self._bus, self._scheduler = bus, scheduler
        self._stored: dict[str, tuple[Allocation | None, float]] | None = None
        """By key. None stands for a record whose content is not known."""
        self._read_at: float | None = None
        self._good_for = GOOD_FOR

    async def store(self, nodes: Mapping[str, Allocation], read_at: float, good_for: float = GOOD_FOR) -> None:
        if self._stored is None:
            records = await self._bus.records("allocations")
            self._stored = {key: (None, 0) for key, record in records.items() if record.value and key != SURVEY}
        stored, wanted = self._stored, {escape(name): allocation for name, allocation in nodes.items()}
        changed = [
            key
            for key, allocation in wanted.items()
            if key not in stored or stored[key][0] != allocation or read_at - stored[key][1] > _REWRITE
        ]

        async def write(key: str) -> None:
            stored[key] = None, 0
            await self._bus.put("allocations", key, msgspec.json.encode(wanted[key]) if key in wanted else b"")
            if key in wanted:
                stored[key] = wanted[key], read_at
            else:
                del stored[key]

        await call_for_each([*changed, *(stored.keys() - wanted.keys())], write, _WRITES_AT_ONCE)
        self._read_at, self._good_for = read_at, good_for
        await self.confirm()

    async def announce(self) -> None:
        """Until readers know that there is a scheduler, they count every idle GPU as free."""
        if (await read_scheduler(self._bus, time.time())).kind != self._scheduler:
            await self.confirm()

    async def confirm(self, problem: str | None = None) -> None:
        age = None if self._read_at is None else time.monotonic() - self._read_at
        survey = Survey(FORMAT, self._scheduler, age, self._good_for, problem)
        await self._bus.put("allocations", SURVEY, msgspec.json.encode(survey))


async def _survey(bus: Bus, channel: WorkerChannel, settings: EngineSettings, scheduler: Scheduler | None) -> None:
    section = settings.scheduler
    writer = AllocationWriter(bus, section.kind if section else None)
    retry = Retry("cannot keep the scheduler's view on the bus")
    source: Allocations | None = None
    roster = None if settings.dry_run else RosterWatch()
    labels = LabelWatch(section.node_labels if section else ())
    async with AsyncExitStack() as stack:
        while True:
            pause, problem = PAUSE, None
            try:
                if section:
                    try:
                        if source is None:
                            await writer.announce()
                            stack.push_async_callback((source := section.open_allocations(scheduler)).close)
                        if not channel.may_read.is_set():
                            await _read_labels_first(source, labels, channel)
                        pause = await _copy(source, section.node_names, roster, labels, writer, channel)
                    except (ActionError, ConfigError) as error:
                        channel.may_read.set()
                        pause = min(max(getattr(error, "retry_after", None) or 0, PAUSE), 300)
                        await writer.confirm(problem := one_line(str(error), 300))
                else:
                    await writer.confirm()
                    pause = _REWRITE
            except BusError as error:
                problem = str(error)
            if problem:
                await retry.failed(problem, pause)
            else:
                retry.succeeded()
                await asyncio.sleep(pause)


async def _read_labels_first(source: Allocations, labels: LabelWatch, channel: WorkerChannel) -> None:
    nodes = await source.read()
    # If the wait for this is over, the next reading is reported like any other.
    if not channel.may_read.is_set():
        channel.begin({name: each for name, each in labels.changes(nodes).items() if each is not None})


async def _copy(
    source: Allocations,
    names: NodeNames,
    roster: RosterWatch | None,
    labels: LabelWatch,
    writer: AllocationWriter,
    channel: WorkerChannel,
) -> float:
    """Returns how long to pause. A scheduler that is slow to answer is asked less often."""
    waiting = list((await channel.world()).state.deferred)
    started = time.monotonic()
    nodes = await source.read()
    took = time.monotonic() - started
    pause = min(max(PAUSE, took), 30)
    for part in in_parts(labels.changes(nodes), [name for name in waiting if names.of(name) not in nodes]):
        await channel.report(part)
    world = await channel.world()
    if roster and ((changes := roster.changes(nodes, world, started)) != Roster() or world.budget.awaits_roster):
        await channel.report(changes)
    known = (await channel.world()).state.nodes.keys() - {FLEET}
    await writer.store(by_our_names(nodes, known, names), started, max(GOOD_FOR, 3 * (took + pause)))
    return pause


def by_our_names(nodes: Mapping[str, Allocation], known: Iterable[str], names: NodeNames) -> dict[str, Allocation]:
    """A node with GPUs that no agent reports keeps the name that the scheduler has for it."""
    theirs = {name: names.of(name) for name in known}
    reported = {*theirs, *theirs.values()}
    found = {name: nodes[their] for name, their in theirs.items() if their in nodes}
    return found | {name: node for name, node in nodes.items() if name not in reported and node.pools}


async def _compare(bus: Bus, channel: WorkerChannel, interval: float) -> None:
    disagreements, pause = Disagreements(LASTING_ROUNDS * interval), interval
    while True:
        await asyncio.sleep(pause)
        started, now = time.monotonic(), time.time()
        try:
            drivers, scheduler = await read_drivers(bus, now), await read_scheduler(bus, now)
        except BusError as error:
            log.warning("cannot compare the driver's view with the others", error=str(error))
            continue
        disagreements.start_round()
        findings: list[Finding] = []
        views = iter(drivers.items())
        while some := list(islice(views, 200)):
            nodes = (await channel.world()).state.nodes
            for name, driver in some:
                # The device plugin may be away for a reset.
                if name in nodes and not nodes[name].clients_stopped:
                    findings += disagreements.judge(name, driver, scheduler, nodes[name].conditions, started)
            await asyncio.sleep(0)
        # Reading every report of a large fleet takes seconds, and must stay a small part of the engine's time.
        pause = max(interval, min(20 * (time.monotonic() - started), 10 * interval))
        await asyncio.gather(*(channel.report(Noticed(finding)) for finding in findings))
