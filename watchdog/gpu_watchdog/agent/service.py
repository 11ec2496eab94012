"""The agent daemon: starts the poller, the kernel log, the checks and the publisher, and stops them cleanly."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from gpu_watchdog.agent.gpu_operator import GpuOperator
from gpu_watchdog.agent.log_watch import LogWatch
from gpu_watchdog.agent.pause import Pause
from gpu_watchdog.agent.poller import Poller
from gpu_watchdog.agent.publisher import Publisher
from gpu_watchdog.agent.recorder import Recorder
from gpu_watchdog.agent.requests import Perform, Responder
from gpu_watchdog.agent.store import Store
from gpu_watchdog.agent.tasks.check import Checks
from gpu_watchdog.agent.tasks.gpu_reset import GpuReset, SimulatedReset
from gpu_watchdog.agent.tasks.idle import Idle
from gpu_watchdog.agent.tasks.reboot import Reboot, SimulatedReboot
from gpu_watchdog.agent.tasks.selftest import Selftest
from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.lifecycle import AgentStopped
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.snapshot import ComponentReading
from gpu_watchdog.probes.components import ComponentProbe
from gpu_watchdog.probes.host import HostProbe, read_boot_id
from gpu_watchdog.probes.port import Probe

_STALLED = 30.0
_LAST_FLUSH = 2.0


class Agent:
    def __init__(
        self, settings: Settings, bus: Bus, *, probe: Probe | None = None, progress: Callable[[], None] = lambda: None
    ) -> None:
        """With a `probe`, nothing of the host is read, and no task reaches its GPUs or reboots it."""
        self._simulated = probe is not None
        self._settings, self._node, self._bus, self._progress = settings.agent, settings.agent.node, bus, progress
        self._state_dir, self._store = settings.state_dir, Store(settings.state_dir)
        self._boot_id = None if probe else read_boot_id(settings.agent.host_root)
        self._pause = Pause(settings.state_dir, self._boot_id)
        self._probe = probe or HostProbe(
            settings.agent,
            self._pause.lock_path,
            had_nvidia=self._had_nvidia,
            components=ComponentProbe(settings, self._store.state.node),
        )
        self._ticked_at = time.monotonic()
        self._publisher = Publisher(
            settings.agent, bus, self._store, lambda: time.monotonic() < self._ticked_at + _STALLED
        )
        self._recorder = Recorder(settings.agent, self._store, self._publisher)
        self._active = asyncio.Event()
        self._log = LogWatch(settings.agent, self._recorder, self._active)
        self._checks = Checks(settings.agent, self._recorder)

    def report(self) -> Report | None:
        """As of the latest poll, which may be newer than the report on the bus. None before the first."""
        return self._recorder.report()

    def components(self) -> dict[str, list[ComponentReading]]:
        """The latest reading of each topic that has components."""
        return self._recorder.diff.components

    @property
    def events_waiting(self) -> int:
        return len(self._store.outbox)

    def reload(self) -> None:
        log.info("the agent's settings are read at start only; restart it to change them")

    async def run(self) -> None:
        poller = Poller(
            self._settings, self._probe, self._pause, self._recorder, self._log, self._checks, self._active, self._tick
        )
        idle = Idle(self._settings, poller, None if self._simulated else self._settings.host_root)
        reset = (SimulatedReset if self._simulated else GpuReset)(self._settings, poller, idle, self._state_dir)
        reboot = (SimulatedReboot if self._simulated else Reboot)(self._settings, poller, idle)
        selftest = Selftest(self._settings, poller, self._simulated)
        tasks: dict[str, Perform] = {
            "check": selftest.perform_check,
            "selftest": selftest.perform,
            "idle": idle.perform,
            "reset_gpu": reset.perform,
            "reboot": reboot.perform,
        }
        responder = Responder(self._node, self._bus, self._recorder, self._publisher.heartbeat_sent, tasks)
        try:
            if self._boot_id and self._boot_id != self._recorder.state.node.boot_id:
                self._log.end_boot()
                self._recorder.boot(self._boot_id)
            self._checks.retire()
            async with asyncio.TaskGroup() as group:
                if not self._simulated:
                    await GpuOperator(self._settings, poller).start(group)
                group.create_task(poller.run())
                group.create_task(self._publisher.deliver_events())
                group.create_task(self._publisher.deliver_reports())
                group.create_task(self._log.send_counts())
                if isinstance(self._probe, HostProbe):
                    group.create_task(self._log.follow(self._boot_id))
                group.create_task(responder.run())
                group.create_task(reset.keep_restoring())
                for name in self._checks.scheduled:
                    group.create_task(self._checks.repeat(name))
        except asyncio.CancelledError:
            self._recorder.record([AgentStopped(node=self._node)])
            self._publisher.watching(False)
            with suppress(BusError, TimeoutError):
                async with asyncio.timeout(_LAST_FLUSH):
                    await self._publisher.flush()
            raise
        finally:
            self._store.close()
            self._pause.release()
            await self._probe.close()

    def _had_nvidia(self) -> bool:
        return any(slot.gpu.vendor == "nvidia" for slot in self._store.state.node.slots.values())

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()
        self._progress()
