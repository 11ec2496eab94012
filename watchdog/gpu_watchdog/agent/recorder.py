"""Stores each of the agent's events with the state that it came from, then passes it to the publisher."""

import time
from collections.abc import Iterable

from gpu_watchdog.agent.diff import NodeDiff
from gpu_watchdog.agent.publisher import Publisher
from gpu_watchdog.agent.report import Reporter
from gpu_watchdog.agent.store import Store
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.lifecycle import OutboxOverflowed
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.snapshot import Snapshot

_WARNINGS = ("driver.unavailable", "log.unreadable", "maintenance.overdue")


class Recorder:
    """No method awaits, so a caller that changes `state` and then calls one has both stored in one transaction."""

    def __init__(self, settings: AgentSettings, store: Store, publisher: Publisher) -> None:
        self.state = store.state
        self._node, self._store, self._publisher = settings.node, store, publisher
        self.diff = NodeDiff(settings, store.state.node)
        self._reporter = Reporter(settings, self.diff)
        self._reporting = False

    def boot(self, boot_id: str | None) -> None:
        self.state.begun, self.state.persistence_off = None, []
        self._commit(self.diff.boot(boot_id, time.time()))

    def saw(self, snapshot: Snapshot, then: Iterable[EventData]) -> None:
        now, outbox = time.time(), self._store.outbox
        events = self.diff.poll(snapshot, now) + self.diff.record(then, now)
        if outbox.dropped and not len(outbox):
            events += self.diff.record([OutboxOverflowed(node=self._node, dropped=outbox.dropped)], now)
            outbox.dropped = 0
        self._reporter.saw(snapshot, now)
        self._reporting = True
        if events or self.diff.state_changed or self._store.is_due:
            self._commit(events)
        else:
            self._offer_report()
        self._publisher.watching(snapshot.driver is None)

    def stop_watching(self) -> None:
        self.diff.stop_watching()
        self._reporter.stop_watching()
        self._publisher.watching(False)

    def record(self, changes: Iterable[EventData]) -> None:
        self._commit(self.diff.record(changes, time.time()))

    def save(self) -> bool:
        """Store `state` now. Returns whether it is on disk."""
        return self._store.save()

    def save_soon(self) -> None:
        """Store `state` with the next event or poll."""
        self._store.touched = True

    def report(self) -> Report | None:
        return self._reporter.current(time.time()) if self._reporting else None

    def _commit(self, events: list[Event]) -> None:
        for event in events:
            self._store.outbox.add(event)
        self._store.save()
        for event in events:
            write = log.warning if event.type in _WARNINGS else log.info
            detail = {"detail": event.data["detail"]} if "detail" in event.data else {}
            write(describe(event), node=self._node, type=event.type, **detail)
            self._publisher.wake()
        self._offer_report()

    def _offer_report(self) -> None:
        if self._reporting and (report := self._reporter.due(time.time())):
            self._publisher.report(report)
