"""Keeps one node from filling the bus's disk, by deleting that node's own old events once the engine has read them.

A NATS server can limit a subject, but not a node: it has a subject for each type, and may make types up. So the engine
counts what it reads, and measures a node's history only after that node has sent a lot.
"""

import asyncio
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from gpu_watchdog.bus.port import Bus, BusError, Entry
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.catalog import CATALOG
from gpu_watchdog.model.subjects import escape, unescape
from gpu_watchdog.retry import Retry

KEPT_BYTES = 64 * 1024 * 1024
"""An agent's full outbox counts as 26 MiB at most."""
KEPT_UNKNOWN_TYPES = 64
"""Room for a newer agent's types."""
SMALLEST_ENTRY = 1024
"""Each entry counts as at least this many bytes, which also limits their number."""

_SLACK = 4
"""A node is measured each time it has sent one part in this many of either limit."""
_MEASURED_AT_ONCE = 200_000
_PAUSE = 1.0


@dataclass(slots=True)
class _Sent:
    size: int = 0
    unknown_types: set[str] = field(default_factory=set)


class Quota:
    def __init__(self, bus: Bus, committed: Callable[[], int]) -> None:
        """`committed` gives the stored read position. Nothing after it is deleted, since a new leader reads it."""
        self._bus, self._committed = bus, committed
        self._sent: defaultdict[str, _Sent] = defaultdict(_Sent)
        self._due: dict[str, int] = {}
        """For each node, as escaped in subjects, the position up to which it has yet to be measured."""

    def saw(self, entry: Entry) -> None:
        """Call it for every entry that is read, even one that is skipped."""
        channel, _, rest = entry.subject.partition(".")
        if channel != "events":
            return
        token, _, kind = rest.partition(".")
        sent = self._sent[token]
        sent.size += _cost(entry)
        if kind not in CATALOG:
            sent.unknown_types.add(kind)
        if sent.size * _SLACK >= KEPT_BYTES or len(sent.unknown_types) * _SLACK >= KEPT_UNKNOWN_TYPES:
            del self._sent[token]
            # Any other token is no node's, and might be a wildcard.
            if escape(unescape(token)) == token:
                self._due[token] = entry.position

    async def run(self) -> None:
        """A failure here, such as a right that the engine lacks, does not end the term."""
        retry = Retry("cannot delete a node's excess events; see 'Disk space' in docs/how-to/nats.md", 1, 300)
        while True:
            try:
                await self.enforce()
            except BusError as error:
                await retry.failed(error)
            else:
                retry.succeeded()
                await asyncio.sleep(_PAUSE)

    async def enforce(self) -> None:
        for token in list(self._due):
            entries, through = await self._measure(node := unescape(token))
            if excess := _excess(entries):
                await self._bus.delete(excess)
                log.warning("deleted old events of a node that is over its quota", node=node[:253], events=len(excess))
            if self._due[token] <= through:
                del self._due[token]

    async def _measure(self, node: str) -> tuple[list[Entry], int]:
        """The node's oldest events, without their payloads, and the position up to which none is left out."""
        entries: list[Entry] = []
        through = self._committed()
        async with aclosing(self._bus.read(node=node, payloads=False)) as batches:
            async for batch in batches:
                entries += (each for each in batch.entries if each.position <= through and _is_from_node(each))
                if batch.at_end or (batch.entries and batch.entries[-1].position >= through):
                    break
                if len(entries) >= _MEASURED_AT_ONCE:
                    return entries, entries[-1].position
        return entries, through


def _is_from_node(entry: Entry) -> bool:
    return entry.subject.startswith("events.")


def _cost(entry: Entry) -> int:
    return max(len(entry.subject) + len(entry.payload) + entry.other_bytes, SMALLEST_ENTRY)


def _excess(entries: Sequence[Entry]) -> list[int]:
    """The unknown types that were used longest ago go whole. Then the largest type loses its oldest entry, and so on.

    So a storm wipes out its own history, and not the node's rare events.
    """
    by_type: defaultdict[str, deque[Entry]] = defaultdict(deque)
    for entry in entries:
        by_type[entry.subject.split(".", 2)[-1]].append(entry)
    unknown = sorted(by_type.keys() - CATALOG.keys(), key=lambda kind: by_type[kind][-1].position)
    excess = [entry.position for kind in unknown[:-KEPT_UNKNOWN_TYPES] for entry in by_type.pop(kind)]
    # Negative, so that the heap gives the largest.
    sizes = sorted((-sum(map(_cost, each)), kind) for kind, each in by_type.items())
    total = -sum(size for size, _ in sizes)
    while total > KEPT_BYTES:
        size, kind = sizes[0]
        oldest = by_type[kind].popleft()
        heapq.heapreplace(sizes, (size + _cost(oldest), kind))
        total -= _cost(oldest)
        excess.append(oldest.position)
    return sorted(excess)
