"""Reads the parts of a node other than its GPUs. Each source has its own pace, and no poll waits for one."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.model.snapshot import Component, ComponentReading
from gpu_watchdog.probes.bmc import Bmc
from gpu_watchdog.probes.rdma import Rdma
from gpu_watchdog.signals.state import DiffState

ONCE_SECONDS = 3.0
"""How long a command that polls once waits for the sources."""


class Source(Protocol):
    every: int
    """Seconds between readings, or as many polls if that is sooner."""

    async def read(self, watched: Sequence[Component]) -> Sequence[ComponentReading]:
        """New objects: one for each component that it finds, and one for each of `watched` that it does not.

        It returns in bounded time whatever hangs, and reports trouble in the readings, not by raising.
        """


SOURCES: dict[str, Callable[[Settings, bool], Source]] = {"ports": Rdma, "sensors": Bmc}
"""By the topic of its signal. The flag is true for a command that reads once, and writes nothing."""


class ComponentProbe:
    def __init__(self, settings: Settings, state: DiffState, once: bool = False) -> None:
        self._sources = {topic: source(settings, once) for topic, source in SOURCES.items()}
        self._state, self._pace = state, min(settings.agent.interval, 1)
        self._reading: dict[str, asyncio.Task[Sequence[ComponentReading]]] = {}
        self._due: dict[str, float] = {}

    def start_due(self) -> None:
        now = time.monotonic()
        for topic, source in self._sources.items():
            if topic not in self._reading and now >= self._due.get(topic, now):
                parts = self._state.topics[topic].parts.values() if topic in self._state.topics else ()
                self._reading[topic] = asyncio.create_task(source.read([part.component for part in parts]))
                # Half a poll early, or every reading would slip to the poll after.
                self._due[topic] = now + (source.every - 0.5) * self._pace

    def take(self) -> dict[str, list[ComponentReading]]:
        """The readings that have ended since the last call."""
        done = [topic for topic, task in self._reading.items() if task.done()]
        return {topic: list(self._reading.pop(topic).result()) for topic in done}

    async def read_once(self) -> dict[str, list[ComponentReading]]:
        """A topic whose source is too slow is left out."""
        self.start_due()
        try:
            await asyncio.wait(self._reading.values(), timeout=ONCE_SECONDS)
            return self.take()
        finally:
            await self.close()

    async def close(self) -> None:
        tasks, self._reading, self._due = list(self._reading.values()), {}, {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
