"""The engine daemon: become leader, lead, and start again if the lease or the bus is lost."""

import asyncio
import gc
import os
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping

from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.engine.authenticator import Authenticator
from gpu_watchdog.engine.core.judge import Meter
from gpu_watchdog.engine.core.step import Core
from gpu_watchdog.engine.cpu_clock import CpuClock
from gpu_watchdog.engine.leader_loop import LeaderLoop
from gpu_watchdog.engine.leadership import BusClock, become_leader, resign
from gpu_watchdog.engine.worker_channel import Inbox
from gpu_watchdog.engine.workers import census
from gpu_watchdog.engine.workers.command_runner import CommandRunner
from gpu_watchdog.engine.workers.fault_recorder import FaultRecorder
from gpu_watchdog.engine.workers.liveness import Liveness
from gpu_watchdog.engine.workers.node_requests import NodeRequests
from gpu_watchdog.engine.workers.notifier import Notifier
from gpu_watchdog.engine.workers.owners import find_owners
from gpu_watchdog.engine.workers.scheduler import SchedulerWorker
from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import Receiver
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.catalog import CATALOG
from gpu_watchdog.retry import Retry
from gpu_watchdog.rules.loading import rules_in_force

# The state is many objects with no cycles. At Python's default, a growing one is searched for them again and again.
_OBJECTS_PER_COLLECTION = 20_000
STEADY_AFTER = 2.0
"""A term that ends within so many seconds counts as a failed attempt, so the pause before the next one grows."""


class Engine:
    def __init__(
        self,
        settings: Settings,
        bus: Bus,
        *,
        receivers: Mapping[str, Receiver] | None = None,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises ConfigError for bad rules or settings. `receivers` replace the configured ones of those names."""
        self._settings = engine = settings.engine
        self._bus = bus
        self._progress = progress
        self._name = f"{socket.gethostname()}/{os.getpid()}/{uuid.uuid4().hex[:8]}"
        self._rules = rules_in_force(engine)
        self.rules_refused = self.has_bus = False
        self.authenticator = Authenticator(settings, bus) if engine.join else None
        self._scheduler = engine.scheduler.open(settings.bus.prefix) if engine.scheduler else None
        self._receivers = {
            name: (receivers or {}).get(name) or section.open() for name, section in engine.destinations.items()
        }
        self.notifiers = {
            name: Notifier(name, self._receivers[name], each) for name, each in engine.destinations.items()
        }
        self._meter = Meter(CpuClock().read)
        self._inbox = Inbox()
        self._commands = CommandRunner(engine.commands, self._inbox)
        self.core: Core | None = None
        self.loop: LeaderLoop | None = None
        self.liveness: Liveness | None = None
        """These are None unless this engine leads."""
        self._retry = Retry("cannot use the bus; trying again", longest=2)

    def reload(self) -> None:
        try:
            self._rules = rules_in_force(self._settings)
        except ConfigError as error:
            self.rules_refused = True
            log.error("the new rules are refused; the old ones stay in force", problems=error.problems)
            return
        self.rules_refused = False
        self._meter.strikes.clear()
        if self.core:
            self.core.use_rules(self._rules)
        self._inbox.wake.set()
        log.info("rules reloaded", rules=len(self._rules))

    async def run(self) -> None:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        _build_models(Model)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._lead_or_stand_by())
            if self.authenticator:
                group.create_task(self.authenticator.run())

    async def _lead_or_stand_by(self) -> None:
        engine = self._settings
        scheduler = engine.scheduler.kind if engine.scheduler else "none: cordons are only recorded"
        log.info("engine started", rules=len(self._rules), scheduler=scheduler, dry_run=engine.dry_run)
        try:
            while True:
                self._progress()
                try:
                    await self._lead()
                except* BusError as errors:
                    error = errors.exceptions[0]
                self.core = self.loop = self.liveness = None
                self.has_bus = False
                # A task group that is failing anyway swallows the request to stop.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError
                await self._retry.failed(error)
        finally:
            await self._commands.stop()
            await resign(self._bus, self._name)
            for part in (*self._receivers.values(), self._scheduler):
                if part:
                    await part.close()

    async def _lead(self) -> None:
        bus, engine = self._bus, self._settings
        await bus.prepare()
        self.has_bus = True
        store = await become_leader(bus, self._name, engine.lease, self._progress)
        info = await bus.info()
        position = store.head.position if info.identity == store.head.log else 0
        state = await store.load()
        types = zlib.crc32(" ".join(sorted(CATALOG)).encode())
        # An old log may have held events that were never read, and an older engine has skipped types that are new.
        if (info.identity, types) != (store.head.log, store.head.types):
            for name in [name for name, node in state.nodes.items() if node.stated]:
                state.nodes.edit(name).stated = False
        clock, started = BusClock(bus), time.monotonic()
        await store.commit(state, log=info.identity, types=types, position=min(position, info.last))
        await clock.follow(started)
        self.core = core = Core(state, engine, self._rules, seed=uuid.uuid4().hex, meter=self._meter)
        core.world.budget.awaits_roster = not core.world.pretends
        self._commands.fail_interrupted(state)
        log.info("leading", nodes=len(state.nodes), incidents=len(state.incidents), backlog=info.last - position)

        self.loop = loop = LeaderLoop(bus, store, core, self._inbox, clock)
        channel, requests = loop.channel, NodeRequests(bus)
        self.liveness = liveness = Liveness(bus, channel)
        workers = [liveness.listen(requests, engine.silent_after), liveness.finish_probations(), requests.run(channel)]
        workers += [notifier.run(channel, bus) for notifier in self.notifiers.values()]
        workers.append(census.take_census(bus, channel, engine, self._scheduler))
        workers.append(FaultRecorder(bus, channel, lambda: loop.lag > 0).run())
        if engine.owners:
            workers.append(find_owners(channel, bus, engine, None if engine.dry_run else self._scheduler))
        scheduling = None
        if self._scheduler and engine.scheduler and not engine.dry_run:
            scheduling = SchedulerWorker(self._scheduler, engine.scheduler.node_names, channel, loop.spawn)
            workers.append(scheduling.reconcile(engine.reconcile_interval))

        def on_nodes(nodes: Iterable[str]) -> None:
            self._commands.sync_nodes(state, nodes)
            requests.sync_nodes(state, nodes)
            if scheduling:
                scheduling.sync_nodes(core.world, nodes)

        try:
            await loop.run(started, workers, on_nodes, self._progress)
        finally:
            if time.monotonic() - started >= STEADY_AFTER:
                self._retry.succeeded()


def _build_models(base: type[Model]) -> None:
    """Each is otherwise built on first use, which would delay the first cordon."""
    for model in base.__subclasses__():
        model.model_rebuild(raise_errors=False)
        _build_models(model)
