"""Publishes the agent's heartbeat, events and report, and retries while the bus is unreachable."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from gpu_watchdog.agent.store import Store
from gpu_watchdog.bus.port import Bus, BusError, DeniedError, TooLargeError, publish
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.base import sender_of
from gpu_watchdog.model.records import Heartbeat, Report
from gpu_watchdog.model.subjects import escape
from gpu_watchdog.model.text import one_line
from gpu_watchdog.retry import Retry

_LONGEST_RETRY = 5.0


class Publisher:
    def __init__(self, settings: AgentSettings, bus: Bus, store: Store, alive: Callable[[], bool]) -> None:
        """Heartbeats stop when `alive` is false, so that an agent that no longer polls is seen as silent."""
        self._settings, self._bus, self._store, self._alive = settings, bus, store, alive
        self._key = escape(settings.node)
        self._watching = self._sent_watching = False
        self._heartbeat_due = 0.0
        self._refused: str | None = None
        self._report: Report | None = None
        self._work, self._new_report, self._reachable = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.heartbeat_sent = asyncio.Event()
        """Set at each heartbeat."""

    def wake(self) -> None:
        self._work.set()

    def watching(self, watching: bool) -> None:
        if watching != self._watching:
            self._watching = watching
            self.wake()

    def report(self, report: Report) -> None:
        self._report = report
        self._new_report.set()

    async def deliver_events(self) -> None:
        # While events are refused, heartbeats go out only with the retries.
        retry = Retry("cannot reach the bus; events wait", 0.1, min(_LONGEST_RETRY, self._settings.heartbeat))
        while True:
            self._work.clear()
            try:
                await self.flush()
            except BusError as error:
                self._reachable.clear()
                self._sent_watching = False
                await retry.failed(error, waiting=len(self._store.outbox))
                continue
            if retry.succeeded():
                log.info("reached the bus")
            with suppress(TimeoutError):
                async with asyncio.timeout(max(self._heartbeat_due - time.monotonic(), 0.05)):
                    await self._work.wait()

    async def deliver_reports(self) -> None:
        """Separate from the events, so that a report which the bus refuses does not block them."""
        retry = Retry("cannot store the report", 0.5, 60)
        while True:
            await self._new_report.wait()
            await self._reachable.wait()
            self._new_report.clear()
            assert self._report
            try:
                await self._bus.put("reports", self._key, self._report.model_dump_json(exclude_none=True).encode())
                retry.succeeded()
            except BusError as error:
                self._new_report.set()
                await retry.failed(error)

    async def flush(self) -> None:
        outbox = self._store.outbox
        while True:
            await self._send_heartbeat()
            if not (head := outbox.first()):
                return
            number, event = head
            try:
                await publish(self._bus, event)
            except TooLargeError as error:
                if event.type != "outbox.overflowed":
                    outbox.drop(number, str(error))
            except BusError as error:
                if not isinstance(error, DeniedError) or event.node == self._settings.node:
                    self._refused = one_line(str(error), 200)
                    raise
                # The node was renamed, or cloned from another. Those events would block its own for ever.
                outbox.drop_all_of(event.node, "the bus refuses events under this agent's earlier name")
            outbox.remove(number)
            self._store.save()

    async def _send_heartbeat(self) -> None:
        """After a failure this goes first, to prove that the stream exists. Else subscribers would see each retry."""
        # The engine takes `watching` as permission to release the node, so the poll's events must be sent first.
        watching = self._watching and (self._sent_watching or not len(self._store.outbox))
        due = time.monotonic() >= self._heartbeat_due and self._alive()
        if due or watching != self._sent_watching or not self._reachable.is_set():
            # If this fails too, the bus was away, and has refused nothing.
            state, refused, self._refused = self._store.state.node, self._refused, None
            heartbeat = Heartbeat(
                interval=self._settings.heartbeat,
                watching=watching,
                labels=self._settings.labels,
                sender=sender_of(state.agent_id, state.boot_id),
                agentseq=None if len(self._store.outbox) else state.sequence,
                refused=refused,
            )
            await self._bus.put("heartbeats", self._key, heartbeat.model_dump_json().encode())
            self._sent_watching, self._heartbeat_due = watching, time.monotonic() + self._settings.heartbeat
            self._reachable.set()
            self.heartbeat_sent.set()
