"""Polls the GPUs at the interval or when a task asks, and releases the driver for a pause or a reset."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import version

from gpu_watchdog.agent.log_watch import LogWatch
from gpu_watchdog.agent.own_processes import OwnProcesses
from gpu_watchdog.agent.pause import Maintenance, Pause, Request
from gpu_watchdog.agent.recorder import Recorder
from gpu_watchdog.agent.tasks.check import Checks
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.model.events.lifecycle import AgentPaused, AgentResumed, AgentStarted
from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.probes.port import FULL_READ, Probe

# Progress is reported at least this often, whatever the interval and however slow the driver is.
_TICK = 1.0


@dataclass
class Poller:
    settings: AgentSettings
    probe: Probe
    pause: Pause
    recorder: Recorder
    log: LogWatch
    checks: Checks
    active: asyncio.Event
    """Clear during a pause."""
    progress: Callable[[], None]
    own: OwnProcesses = field(default_factory=OwnProcesses)
    latest: Snapshot = field(default_factory=Snapshot)
    _started: bool = False
    _announced: datetime | None = None
    _due: float = 0.0
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    _wake: asyncio.Event = field(default_factory=asyncio.Event)
    _askers: list[asyncio.Future[Snapshot | None]] = field(default_factory=list)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            async with self._turn:
                self._wake.clear()
                askers, self._askers, snapshot = self._askers, [], None
                self.pause.hold()
                if pause := self.pause.in_force(time.time()):
                    await self._stay_paused(pause)
                elif askers or self._announced or time.monotonic() >= self._due:
                    snapshot = await self._poll(FULL_READ if askers else 1)
                for asker in askers:
                    if not asker.cancelled():
                        asker.set_result(snapshot)
            self.progress()
            timer = loop.call_at(min(self._due, loop.time() + _TICK), self._wake.set)
            await self._wake.wait()
            timer.cancel()

    def wake(self) -> None:
        """Have a pause begin or end now, and not at the next tick."""
        self._wake.set()

    def paused_until(self) -> datetime | None:
        return self.pause.until(time.time())

    async def look(self) -> Snapshot | None:
        """A poll that begins after this call and lists the processes anew. Its events are recorded. None in a pause."""
        asker: asyncio.Future[Snapshot | None] = asyncio.Future()
        self._askers.append(asker)
        self._wake.set()
        return await asker

    async def look_after_pause(self) -> Snapshot:
        while not (snapshot := await self.look()):
            await self.active.wait()
        return snapshot

    @asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """No poll or check runs meanwhile. The kernel log is still read, and a new pause waits for the end."""
        async with self._turn:
            self.pause.hold()
            with self._ticking():
                self.recorder.stop_watching()
                self.log.pause()
                await self._let_go()
                yield

    async def _poll(self, reads: int) -> Snapshot:
        resumed, self._announced = self._announced, None
        self._due = time.monotonic() + self.settings.interval
        self.active.set()
        self.checks.allow()
        with self._ticking():
            snapshot = await self.probe.read()
            for _ in range(reads - 1):
                if not snapshot.driver:
                    self.own.hide(snapshot)  # A child is known only while it lives.
                    earlier, snapshot = snapshot, await self.probe.read()
                    snapshot.xids = earlier.xids + snapshot.xids
                    snapshot.components = earlier.components | snapshot.components
        self.latest, devices = self.own.hide(snapshot), getattr(self.probe, "devices", None) or ()
        then: list[EventData] = [AgentResumed(node=self.settings.node)] if resumed else self._started_event()
        await self.log.record_poll(self.latest, {device.pci: device.bridges for device in devices}, then)
        return snapshot

    @contextmanager
    def _ticking(self) -> Iterator[None]:
        """A timer reports progress meanwhile. It costs less than a task for each poll, and seldom fires."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer
            timer = loop.call_later(_TICK, tick)
            self.progress()

        timer = loop.call_later(_TICK, tick)
        try:
            yield
        finally:
            timer.cancel()

    async def _stay_paused(self, pause: Request | Maintenance) -> None:
        if pause.until != self._announced:
            self._announced, reason = pause.until, pause.reason if isinstance(pause, Maintenance) else None
            self.active.clear()
            self.recorder.stop_watching()
            self.log.pause()
            paused = AgentPaused(node=self.settings.node, until=pause.until, reason=reason)
            self.recorder.record([*self._started_event(), paused])
        await self._let_go()
        self.pause.release()
        self._due = time.monotonic() + self.settings.interval

    async def _let_go(self) -> None:
        await self.checks.interrupt()
        await self.probe.close()

    def _started_event(self) -> list[EventData]:
        """`agent.started`, the first time."""
        started, self._started = self._started, True
        return [] if started else [AgentStarted(node=self.settings.node, version=version("gpu-health-watchdog"))]
