"""One engine leads. The lease is the store's head: each commit renews it, and taking it over fences the old leader.

No clocks are compared. A standby waits until it has seen the same revision for a whole lease, and a leader stops acting
a little sooner than that after the start of its last commit.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from gpu_watchdog.bus.port import Bus, BusError, ConflictError
from gpu_watchdog.logs import log
from gpu_watchdog.store.state_store import HEAD, StateStore, parse_head

RENEW_AFTER = 0.2
ACT_FOR = 0.9
"""Shares of the lease."""

_TOLERANCE = 1.0
_CHECK_EVERY = 30.0


async def become_leader(bus: Bus, me: str, lease: float, progress: Callable[[], None]) -> StateStore:
    seen, since, waiting_for = -1, 0.0, None
    while True:
        progress()
        record = await bus.get("engine", HEAD)
        head, now = parse_head(record), time.monotonic()
        if (revision := record.revision if record else 0) != seen:
            seen, since = revision, now
        if head.holder in (None, me) or now - since > head.lease:
            store = StateStore(bus, head, revision)
            with suppress(ConflictError):
                await store.commit(holder=me, lease=lease)
                return store
        elif head.holder != waiting_for:
            waiting_for = head.holder
            log.info("standing by", leader=head.holder)
        await asyncio.sleep(min(lease / 20, 1))


async def resign(bus: Bus, me: str) -> None:
    """Let a standby take over at once. If that fails, the lease runs out instead."""
    with suppress(BusError, TimeoutError):
        async with asyncio.timeout(2):
            record = await bus.get("engine", HEAD)
            if record and (head := parse_head(record)).holder == me:
                await StateStore(bus, head, record.revision).commit(holder=None)


class BusClock:
    """It runs on the monotonic clock, so setting this machine's time neither ends a wait nor prolongs it."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._origin = time.time() - time.monotonic()
        self._check_at = 0.0

    def now(self) -> float:
        return self._origin + time.monotonic()

    async def follow(self, started: float) -> None:
        """Call it after a commit that began at this monotonic time: the head's timestamp is later."""
        ended = time.monotonic()
        if ended >= self._check_at and (head := await self._bus.get("engine", HEAD)):
            if not head.time - ended - _TOLERANCE < self._origin < head.time - started + _TOLERANCE:
                self._origin = head.time - ended
            self._check_at = ended + _CHECK_EVERY
