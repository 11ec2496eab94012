"""Records kernel log faults as they arrive, independently of the poll loop."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import aclosing, suppress

from gpu_watchdog.agent.log_merger import LogMerger
from gpu_watchdog.agent.recorder import Recorder
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.model.events.logged import XidLogged
from gpu_watchdog.model.snapshot import Component, Gpu, Snapshot
from gpu_watchdog.probes.kernel_log.follower import follow
from gpu_watchdog.probes.owners import Owners

# In a storm, counts are stored this often rather than for each batch. A crash reads the lines since then again.
_SAVE_EVERY = 1.0
_FIRST_POLL = 3.0
_QUIET, _LONGEST_CATCH_UP = 0.25, 1.0


class LogWatch:
    def __init__(self, settings: AgentSettings, recorder: Recorder, active: asyncio.Event) -> None:
        """While `active` is clear, reading the log is paused."""
        self._settings, self._recorder, self._active = settings, recorder, active
        self._merger = LogMerger(settings.node, settings.labels, recorder.state.log, self._ports)
        self._owners = Owners(settings.host_root)
        self._polled, self._wake = asyncio.Event(), asyncio.Event()
        self._batches = 0
        self._bridges: Mapping[str, Iterable[str]] = {}
        self._merger.know(slot.gpu for slot in recorder.state.node.slots.values())

    def end_boot(self) -> None:
        """Send the last boot's unsent counts."""
        self._recorder.record(self._merger.drain())

    async def record_poll(
        self, snapshot: Snapshot, bridges: Mapping[str, Iterable[str]], then: list[EventData]
    ) -> None:
        """Record a snapshot, and `then`, in the right order with the log's events for the same GPUs."""
        recorder, merger = self._recorder, self._merger
        for pci, code in snapshot.xids:
            merger.add_xid(pci or None, code, time.time())
        at_rest = recorder.diff.is_at_rest(snapshot)
        reset = [] if at_rest else recorder.diff.resets(snapshot)
        if reset or (not at_rest and recorder.diff.has_new_errors(snapshot)):
            self._update_gpus(bridges, [reading.gpu for reading in snapshot.gpus if not reading.lost])
            await self._catch_up()
            recorder.record(merger.before_reset(reset))
        snapshot.contained = merger.contained()
        # A driver that is still starting may have been reloaded, and the poll that shows it is yet to come.
        if not snapshot.driver or snapshot.driver.reason == "hung" or reset:
            then = [*merger.after_poll(reset), *then]
        recorder.saw(snapshot, then)
        if not at_rest or bridges != self._bridges:
            self._update_gpus(bridges)
        if snapshot.xids:
            self._wake.set()

    def pause(self) -> None:
        """A GPU cannot be reset while the agent holds it, so whatever was logged so far came before any reset."""
        self._merger.after_poll([])

    def _ports(self) -> list[Component]:
        topic = self._recorder.state.node.topics.get("ports")
        return [part.component for part in topic.parts.values()] if topic else []

    def _update_gpus(self, bridges: Mapping[str, Iterable[str]], newer: Iterable[Gpu] = ()) -> None:
        self._merger.know([*(slot.gpu for slot in self._recorder.state.node.slots.values()), *newer], bridges)
        self._bridges = bridges
        self._polled.set()

    async def _catch_up(self) -> None:
        """Wait until the log has been quiet for a moment."""
        deadline, batches = time.monotonic() + _LONGEST_CATCH_UP, None
        while batches != (batches := self._batches) and time.monotonic() < deadline:
            await asyncio.sleep(_QUIET)

    async def follow(self, boot_id: str | None) -> None:
        # The first poll maps addresses to GPUs, but a hung driver must not block the log.
        asyncio.get_running_loop().call_later(_FIRST_POLL, self._polled.set)
        state, merger, save_at = self._recorder.state, self._merger, 0.0
        async with aclosing(follow(self._settings.kernel_log, boot_id or "", state.cursor)) as batches:
            async for batch in batches:
                if batch.records:
                    await self._polled.wait()
                    await self._active.wait()
                now = time.time()
                self._batches += 1
                merger.add(batch.records, now)
                state.cursor = batch.cursor
                changes = [*merger.readability(batch.problem, state.node.conditions), *self._flush(now)]
                if changes or time.monotonic() >= save_at:
                    self._recorder.record(changes)
                    save_at = time.monotonic() + _SAVE_EVERY
                self._wake.set()

    async def send_counts(self) -> None:
        while True:
            self._wake.clear()
            due = self._merger.due
            with suppress(TimeoutError):
                async with asyncio.timeout(due and min(max(due - time.time(), 0.01), 60)):
                    await self._wake.wait()
            await self._active.wait()
            if changes := self._flush(time.time()):
                self._recorder.record(changes)

    def _flush(self, now: float) -> list[EventData]:
        self._recorder.save_soon()
        events: list[EventData] = [*self._merger.flush(now)] if self._active.is_set() else []
        for event in events:
            if isinstance(event, XidLogged) and event.pid and event.gpu:
                self._set_owners(event, event.pid)
        return events

    def _set_owners(self, event: XidLogged, pid: int) -> None:
        """A job's own fault does not concern the GPU's other jobs. Its process may be too new for any poll."""
        slot = self._recorder.state.node.slots.get(event.pci)
        known = slot.owners if slot else []
        named = next((owner for owner in known if owner.pid == pid), None)
        # The name guards against a pid that has since gone to another process.
        if not named and event.process and (found := self._owners.of(pid)).process == event.process:
            named, known = found, [found, *known]
        event.owners = [named] if named and event.category == "application" else known
