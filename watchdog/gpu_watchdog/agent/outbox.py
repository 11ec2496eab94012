"""Events that wait for the bus, in order and within a bound. `Store` keeps a copy of them on disk."""

from collections import OrderedDict

from gpu_watchdog.logs import log
from gpu_watchdog.model.events.base import MAX_EVENT_BYTES, Event, Priority
from gpu_watchdog.model.events.catalog import typed

MAX_EVENTS = 10_000
MAX_BYTES = 16 * 1024 * 1024


def importance(event: Event) -> Priority:
    return data.importance() if (data := typed(event)) else Priority.FAULT


class Outbox:
    def __init__(self, stored: dict[int, bytes], dropped: int = 0) -> None:
        self.dropped = dropped
        self.unsaved: dict[int, bytes | None] = {}
        """What the copy on disk lacks: a payload to add, or None for one to delete."""
        self._ranks: list[OrderedDict[int, bytes]] = [OrderedDict() for _ in Priority]
        self._bytes = sum(map(len, stored.values()))
        self._last = max(stored, default=0)
        for number, payload in stored.items():
            self._ranks[importance(Event.model_validate_json(payload))][number] = payload

    def __len__(self) -> int:
        return sum(map(len, self._ranks))

    def add(self, event: Event) -> None:
        payload = event.model_dump_json().encode()
        if len(payload) > MAX_EVENT_BYTES:
            self._count_dropped(payload, "it is too large")
            return
        self._last += 1
        self._ranks[importance(event)][self._last] = self.unsaved[self._last] = payload
        self._bytes += len(payload)
        while len(self) > MAX_EVENTS or self._bytes > MAX_BYTES:
            self.drop(next(iter(next(filter(None, self._ranks)))), "the outbox is full")

    def first(self) -> tuple[int, Event] | None:
        heads = [next(iter(rank.items())) for rank in self._ranks if rank]
        if not heads:
            return None
        number, payload = min(heads)
        return number, Event.model_validate_json(payload)

    def remove(self, number: int) -> bytes | None:
        """The event may have been dropped while it was being sent."""
        for rank in self._ranks:
            if payload := rank.pop(number, None):
                self._bytes -= len(payload)
                if not self.unsaved.pop(number, None):
                    self.unsaved[number] = None
                return payload
        return None

    def drop(self, number: int, why: str) -> None:
        if payload := self.remove(number):
            self._count_dropped(payload, why)

    def drop_all_of(self, node: str, why: str) -> None:
        for number, payload in [each for rank in self._ranks for each in rank.items()]:
            if Event.model_validate_json(payload).node == node:
                self.drop(number, why)

    def _count_dropped(self, payload: bytes, why: str) -> None:
        self.dropped += 1
        log.warning("dropped an event", why=why, dropped=payload[:2000].decode(errors="replace"))
