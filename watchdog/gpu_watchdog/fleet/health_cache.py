"""Keeps some nodes' health current from a thread of its own, so that asking for it costs a look in a dictionary.

It lives in someone else's program: it touches neither their event loop nor their signals, and no failure reaches them.
"""

import asyncio
import logging
import os
import random
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

# Imported now, by the caller. A fork during an import by the thread would leave the module locked in the child.
import gpu_watchdog.bus.jetstream
import gpu_watchdog.bus.sqlite  # noqa: F401
from gpu_watchdog.bus.port import Bus, BusError, open_bus
from gpu_watchdog.concurrent_calls import call_for_each
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.fleet.node_health import NodeHealth, NoSuchNodeError, read_node_health
from gpu_watchdog.store.state_mirror import StateMirror

INTERVAL = 5.0
FIRST_WAIT = 2.0
OLDEST = 30.0
_MOST_INTERVALS = 4
_READS_AT_ONCE = 10
_LONGEST_NAME = 253
_LATE = "the bus has not answered in time"
# The caller's own generator must give the same numbers, whether or not it asks.
_random = random.SystemRandom()


@dataclass(slots=True)
class _Entry:
    health: NodeHealth
    time: float = -OLDEST
    """When it was last read, or found unreadable."""
    problem: str | None = None
    """Why it could not be read."""
    answered: threading.Event = field(default_factory=threading.Event)


class HealthCache:
    """Nodes are asked for by name, and this machine as the empty name."""

    def __init__(self, load: Callable[[], Settings], parent: "HealthCache | None" = None) -> None:
        """`parent` is the cache that a fork has left without its thread. Its answers serve until there are newer."""
        self._load, self._parent = load, parent
        self._entries: dict[str, _Entry] = {}
        # Taking it from a list needs no lock, which a signal handler or a fork could find held.
        self._unstarted = [threading.Thread(target=self._run, name="gpu-watchdog", daemon=True)]
        self._wake = threading.Event()
        self._is_closed = self._is_failing = False
        self._said: set[str] = set(parent._said) if parent else set()
        self._bus: Bus | None = None
        self._settings: Settings | None = None
        self._states = StateMirror()

    def get(self, node: str) -> NodeHealth:
        entry = self._entries.get(node) or self._add(node)
        if entry.problem and entry.problem not in self._said:
            self._said.add(entry.problem)
            logging.getLogger("gpu_watchdog").warning("gpu-watchdog cannot read a node's health: %s", entry.problem)
        if time.monotonic() - entry.time < OLDEST:
            return entry.health
        return entry.health.in_doubt(_LATE)

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _add(self, node: str) -> _Entry:
        """The only call that waits, and not for a bus that is known to be failing."""
        entry = _Entry(NodeHealth.unknown(node or socket.gethostname(), _LATE))
        if len(node) > _LONGEST_NAME or not node.isprintable():
            return _Entry(NodeHealth.unknown(node, "no node can have this name"), time.monotonic())
        if old := self._parent and self._parent._entries.get(node):
            entry.health, entry.time = old.health, old.time
        entry = self._entries.setdefault(node, entry)
        self._wake.set()
        # It has been started already, or the process may have no more threads.
        with suppress(IndexError, RuntimeError):
            self._unstarted.pop().start()
        if time.monotonic() - entry.time >= OLDEST and not self._is_failing and not entry.answered.wait(FIRST_WAIT):
            self._is_failing = True
        return entry

    def _run(self) -> None:
        due, pause = 0.0, INTERVAL
        with asyncio.Runner() as runner:
            while not self._is_closed:
                self._wake.clear()
                entries = self._entries.copy()
                if time.monotonic() < due:
                    entries = {node: entry for node, entry in entries.items() if not entry.answered.is_set()}
                else:
                    # A job's ranks start together. They must drift apart, and give a server in trouble some rest.
                    pause = min(2 * pause, _MOST_INTERVALS * INTERVAL) if self._is_failing else INTERVAL
                    due = time.monotonic() + pause * _random.uniform(0.8, 1)
                runner.run(self._refresh(entries))
                self._wake.wait(due - time.monotonic())
            runner.run(self._disconnect())

    async def _refresh(self, entries: dict[str, _Entry]) -> None:
        try:
            # After a failure the settings are read again, since they may have been the cause.
            if not (self._bus and self._settings):
                self._settings = self._load()
                self._bus = open_bus(self._settings)
            bus, settings = self._bus, self._settings
            await self._states.catch_up(bus)
            self._is_failing = False
            await call_for_each(
                list(entries), lambda node: self._read(bus, settings, node, entries[node]), _READS_AT_ONCE
            )
            # SQLite must not be open across a fork.
            if not settings.bus.url:
                await bus.close()
        except Exception as error:
            self._is_failing = True
            for entry in entries.values():
                _fail(entry, str(error) if isinstance(error, BusError | ConfigError) else repr(error))
            await self._disconnect()

    async def _read(self, bus: Bus, settings: Settings, node: str, entry: _Entry) -> None:
        names = [node] if node else _own_names(settings)
        for name in names:
            with suppress(NoSuchNodeError):
                entry.health = await read_node_health(bus, self._states, name)
                entry.time, entry.problem = time.monotonic(), None
                entry.answered.set()
                return
        cure = "" if node else "; pass the node's name, or set NODE_NAME"
        _fail(entry, f"the fleet has no node called {' or '.join(names)}{cure}")

    async def _disconnect(self) -> None:
        bus, self._bus = self._bus, None
        # An interpreter that is ending refuses work for other threads.
        with suppress(RuntimeError):
            if bus:
                await bus.close()


def _fail(entry: _Entry, problem: str) -> None:
    entry.health, entry.time, entry.problem = entry.health.in_doubt(problem), time.monotonic(), problem
    entry.answered.set()


def _own_names(settings: Settings) -> list[str]:
    """What this machine may be called in the fleet. The host name is first: launchers copy variables between nodes."""
    if "node" in settings.agent.model_fields_set:
        return [settings.agent.node]
    given = (settings.agent.node, os.environ.get("SLURMD_NODENAME"), os.environ.get("NODE_NAME"))
    return list(dict.fromkeys(filter(None, given)))
