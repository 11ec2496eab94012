"""One term as leader: read, decide, store, and only then let the workers act.

A failure to read or store ends the term, and the next starts from what is stored. So a crash, a lost connection and a
lost lease all take one path. A failure to publish a decision does not: a full stream must not stop the workers.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import aclosing, suppress
from itertools import islice
from typing import Any

from gpu_watchdog.bus.port import Batch, Bus, BusError, TooLargeError, publish
from gpu_watchdog.engine.core.inputs import Input, Noticed, Published, Tick
from gpu_watchdog.engine.core.limits import RATE
from gpu_watchdog.engine.core.step import Core
from gpu_watchdog.engine.cpu_clock import CpuClock
from gpu_watchdog.engine.leadership import ACT_FOR, RENEW_AFTER, BusClock
from gpu_watchdog.engine.rate_limit import RateLimit
from gpu_watchdog.engine.worker_channel import Inbox, WorkerChannel
from gpu_watchdog.engine.workers.quota import Quota
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.decisions import NodeFlooding
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import one_line
from gpu_watchdog.retry import Retry
from gpu_watchdog.store.history import event_in
from gpu_watchdog.store.state_store import StateStore

Work = Coroutine[Any, Any, None]

# After this long without a batch, the engine or the bus was stalled and there may be a backlog.
_STALLED = 1.5
ROUND_SECONDS = 0.25
"""After this long, or a tenth of the lease, a round stores what it has done and leaves the rest for the next."""
CATCH_UP_SECONDS = 1.0
"""While a backlog is read, the state is stored this often, or every tenth of the lease."""
CANNOT_PUBLISH = "cannot publish decisions; they are kept, and still carried out"


class LeaderLoop:
    def __init__(self, bus: Bus, store: StateStore, core: Core, inbox: Inbox, clock: BusClock) -> None:
        self.channel = WorkerChannel(core.world, inbox)
        self._bus = bus
        self._store = store
        self._core = core
        self._inbox = inbox
        self._clock = clock
        self._group = asyncio.TaskGroup()
        self._workers: set[asyncio.Task[None]] = set()
        self._expiry: asyncio.TimerHandle | None = None
        self._renewed = 0.0
        self._batches: asyncio.Queue[Batch] = asyncio.Queue(2)
        self._unfinished: Batch | None = None
        self._expired = False
        self._position = store.head.position
        self._backlog_ends = 0
        self._quiet_batches = 0
        self._behind_at: float | None = None
        self._decisions: list[Event] = []
        self._unlogged: dict[str, Event] = {}
        """Stored by this term and not yet published. The bus may never take them, so a failure logs them too."""
        self._logged_early: set[str] = set()
        self._cpu = CpuClock()
        self._rate_limit = RateLimit()
        self._quota = Quota(bus, lambda: store.head.position)

    def spawn(self, work: Work) -> None:
        task = self._group.create_task(work)
        self._workers.add(task)
        task.add_done_callback(self._workers.discard)

    async def run(
        self,
        since: float,
        workers: Iterable[Work],
        on_nodes: Callable[[Iterable[str]], None],
        progress: Callable[[], None],
    ) -> None:
        """`on_nodes` is called with the nodes whose records have changed."""
        try:
            async with self._group:
                self._renew(since)
                for work in (*workers, self._read(), self._publish(), self._quota.run()):
                    self.spawn(work)
                await self._decide(on_nodes, progress)
        finally:
            if self._expiry:
                self._expiry.cancel()
            self._log_unpublished()

    async def _decide(self, on_nodes: Callable[[Iterable[str]], None], progress: Callable[[], None]) -> None:
        state, lease = self._core.world.state, self._store.head.lease
        touched, heard, changed = set(state.nodes), float("-inf"), True
        while True:
            progress()
            self._inbox.wake.clear()
            self.channel.close()
            self._check_lease()
            if time.monotonic() - heard > _STALLED:
                self._backlog_ends, self._quiet_batches = (await self._bus.info()).last, 0
                heard = time.monotonic()
            deadline = time.monotonic() + min(ROUND_SECONDS, lease / 10)
            while self._has_unread and time.monotonic() < deadline:
                self._unfinished = self._take(self._unfinished or self._batches.get_nowait(), deadline)
                heard = time.monotonic()
            takes_outcomes = self._is_current and (self._inbox.is_due or state.changed)
            outcomes = self.channel.take_outcomes() if takes_outcomes else []
            for given in (*outcomes, Tick()) if self._is_current else ():
                self._step(given, self._behind_at or self._clock.now())
            changed |= state.changed
            touched.update(state.nodes.changed)
            # While it catches up no worker waits for the changes, and most of them are soon changed again.
            wait = 0 if self._is_current else min(CATCH_UP_SECONDS, lease / 10)
            if time.monotonic() >= self._renewed + (wait if state.changed else lease * RENEW_AFTER):
                await self._commit()
            self._check_lease()
            if self._is_current:
                self.channel.open(len(outcomes), changed)
                on_nodes(touched)
                touched, changed = set(), False
            await self._wait_for_work(lease)

    @property
    def lag(self) -> float:
        """How many seconds the latest entry read had waited, while more are waiting."""
        return self._clock.now() - self._behind_at if self._behind_at else 0.0

    @property
    def _is_current(self) -> bool:
        # The backlog's last entry may have expired, and one empty batch may date from before the stall.
        return self.channel.may_read.is_set() and (self._position >= self._backlog_ends or self._quiet_batches > 1)

    @property
    def _has_unread(self) -> bool:
        return self._unfinished is not None or not self._batches.empty()

    async def _wait_for_work(self, lease: float) -> None:
        due = self._core.world.timers.next_due
        longest = min(lease * RENEW_AFTER, 1.0)
        # The workers get their turn even if there is more to read.
        await asyncio.sleep(0)
        if self._has_unread or (self._core.judge.is_adopting and self._is_current):
            return
        with suppress(TimeoutError):
            live = due is not None and self._is_current and self._behind_at is None
            async with asyncio.timeout(min(longest, (due or 0) - self._clock.now()) if live else longest):
                await self._inbox.wake.wait()

    def _take(self, batch: Batch, deadline: float) -> Batch | None:
        """A backlog is replayed at the times its entries were stored, so `for` sees how long conditions lasted.

        Returns what is left of the batch at the deadline.
        """
        live = batch.at_end and self._is_current
        now, rest = self._clock.now(), None
        for number, entry in enumerate(batch.entries):
            if number and time.monotonic() > deadline:
                rest = Batch(batch.entries[number:], batch.at_end)
                break
            now = self._clock.now() if live else min(entry.time, self._clock.now())
            self._position = entry.position
            self._quota.saw(entry)
            is_input = not entry.subject.startswith("decisions.")
            if is_input and self._rate_limit.admits(entry) and (event := event_in(entry)):
                started = self._cpu.read()
                self._step(event, now)
                self._rate_limit.charge(entry, self._cpu.read() - started)
        for sender in self._rate_limit.take_floods():
            node = sender if sender in self._core.world.state.nodes else FLEET
            self._step(Noticed(NodeFlooding(node=node, sender=one_line(sender, 253), per_second=RATE)), now)
        self._behind_at = None if batch.at_end and not rest else now
        self._quiet_batches += batch.at_end and not batch.entries
        return rest

    def _step(self, given: Input, now: float) -> None:
        self._step_once(given, now)
        while released := self._core.world.released:
            self._step_once(released.popleft(), now)

    def _step_once(self, given: Input, now: float) -> None:
        try:
            self._decisions += self._core.step(given, now)
        except Exception:
            if not isinstance(given, Event):
                raise
            # It would be read again after a restart, and so would stop every engine for good.
            log.exception("skipped an event that could not be handled", id=given.id, node=given.node)

    async def _commit(self) -> None:
        started = time.monotonic()
        await self._store.commit(self._core.world.state, position=self._position)
        self._unlogged |= {event.id: event for event in self._decisions}
        self._decisions.clear()
        self._renew(started)
        await self._clock.follow(started)

    def _renew(self, since: float) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._renewed = since
        left = since + self._store.head.lease * ACT_FOR - time.monotonic()
        self._expiry = asyncio.get_running_loop().call_later(left, self._expire)

    def _expire(self) -> None:
        """A timer runs before any waiting task, so a leader that wakes up late takes no further step.

        A commit that is under way may finish. If another engine has taken over it fails, and if not, its work is kept.
        """
        self._expired = True
        self.channel.close()
        for worker in self._workers:
            worker.cancel()
        self._inbox.wake.set()

    def _check_lease(self) -> None:
        if self._expired:
            raise BusError("the lease ran out before it could be renewed")

    async def _read(self) -> None:
        await self.channel.may_read.wait()
        async with aclosing(self._bus.read(self._position)) as batches:
            async for batch in batches:
                await self._batches.put(batch)
                self._inbox.wake.set()

    async def _publish(self) -> None:
        retry = Retry(CANNOT_PUBLISH, longest=5)
        while True:
            unpublished = (await self.channel.world()).state.unpublished
            if not (events := list(islice(unpublished.values(), 200))):
                await self.channel.change()
                continue
            published, problem = [], None
            try:
                for event in events:
                    await self._publish_one(event)
                    published.append(event.id)
            except BusError as error:
                problem = error
            if published:
                await self.channel.report(Published(published))
            if problem:
                self._log_unpublished()
                await retry.failed(problem)
            else:
                retry.succeeded()

    async def _publish_one(self, event: Event) -> None:
        try:
            await publish(self._bus, event)
        except TooLargeError:
            log.warning("a decision is too large to publish", type=event.type, node=event.node)
        self._unlogged.pop(event.id, None)
        if event.id in self._logged_early:
            self._logged_early.remove(event.id)
        else:
            _log_decision(event)

    def _log_unpublished(self) -> None:
        for event in self._unlogged.values():
            _log_decision(event)
        self._logged_early.update(self._unlogged)
        self._unlogged.clear()


def _log_decision(event: Event) -> None:
    log.info(event.type, node=event.node, detail=describe(event))
