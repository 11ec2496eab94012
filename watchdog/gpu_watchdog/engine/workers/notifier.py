"""The one path from the stored queue to a receiver: wait, group, fold, send, retry. One worker for each."""

import asyncio
import time
from collections import defaultdict, deque
from contextlib import suppress

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.config.engine import OWNER
from gpu_watchdog.config.receivers import CANNOT_RESOLVE, HOW_TO_RESOLVE, ReceiverSettings
from gpu_watchdog.engine.core import messages, notices, updates
from gpu_watchdog.engine.core.inputs import Undeliverable
from gpu_watchdog.engine.core.messages import MAX_THREADS, Message
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.engine.worker_channel import WorkerChannel
from gpu_watchdog.engine.workers.cards import with_cards
from gpu_watchdog.engine.workers.owners import with_pod_names
from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import ActionError, Notification, Receiver
from gpu_watchdog.retry import Retry

SHORTEST_GAP = 1.0
_GAP_PER_NOTICE = 0.25
_WINDOW = 60.0
_WAIT_FOR_CORDON = 3.0
_FAILURES_TO_REPORT = 3


class Pace:
    """The first message is sent at once. The more were sent in the last minute, the longer the next is batched."""

    def __init__(self, longest_gap: float) -> None:
        self.ready_at = 0.0
        self._longest_gap = longest_gap
        self._recent: deque[tuple[float, int]] = deque()
        self._retry = Retry(first=1.0, longest=60.0)

    def sent(self, notices: int, now: float) -> None:
        self._recent.append((now, notices))
        while self._recent[0][0] < now - _WINDOW:
            self._recent.popleft()
        gap = _GAP_PER_NOTICE * sum(count for _, count in self._recent)
        self.ready_at = now + min(max(gap, SHORTEST_GAP), self._longest_gap)
        self._retry.succeeded()

    def failed(self, now: float) -> None:
        self.ready_at = now + self._retry.delay()

    def is_idle(self, now: float) -> bool:
        return now > self.ready_at + _WINDOW


class Notifier:
    def __init__(self, name: str, receiver: Receiver, settings: ReceiverSettings) -> None:
        self._name = name
        self._receiver = receiver
        self._settings = settings
        self._paces: defaultdict[str | None, Pace] = defaultdict(lambda: Pace(settings.group_interval))
        self._blocked_until = 0.0
        self._repeated = 0.0
        self._failures = 0
        self.failed_attempts = 0
        if "resolved" in settings.left_out and name != OWNER:
            log.warning(CANNOT_RESOLVE, receiver=name, fix=HOW_TO_RESOLVE)

    async def run(self, channel: WorkerChannel, bus: Bus) -> None:
        repeat = self._settings.repeat if self._name != OWNER else None
        while True:
            await asyncio.sleep(self._blocked_until - time.monotonic())
            world, now = await channel.world(), time.monotonic()
            waiting = messages.due(world, self._name)
            ready = [to for to in waiting if self._paces[to].ready_at <= now]
            if ready:
                await self._wait_for_cordon(channel, world.state.notices[waiting[ready[0]][0]].notification.node)
                if await self._deliver(channel, bus, ready[0]):
                    continue
            if waiting and not ready:
                await asyncio.sleep(min(min(self._paces[to].ready_at for to in waiting) - now, 1))
            elif repeat and now >= self._repeated + repeat:
                await self._repeat(await channel.world(), bus)
            elif ready:
                # They wait for more of their kind. Planning a storm's messages must stay a small part of the time.
                await asyncio.sleep(min(max(10 * (time.monotonic() - now), 0.2), 1))
            else:
                for to in [to for to, pace in self._paces.items() if pace.is_idle(now)]:
                    del self._paces[to]
                await channel.change(repeat and max(self._repeated + repeat - now, 0.1))

    async def _deliver(self, channel: WorkerChannel, bus: Bus, to: str | None) -> bool:
        """Returns whether there was anything to do."""
        world = await channel.world()
        planned, pace = messages.plan(world, self._name, to), self._paces[to]
        for number, message in enumerate(planned.messages):
            await asyncio.sleep(SHORTEST_GAP if number else 0)
            batch = await self._filled(bus, world, message.batch)
            try:
                outcomes = message.outcomes(await self._receiver.send(batch, to=to, thread=message.thread))
                self._failures = 0
            except ActionError as error:
                await self._failed(channel, error)
                if not error.permanent:
                    pace.failed(time.monotonic())
                    return True
                outcomes = message.outcomes(refused=True)
            pace.sent(len(batch), time.monotonic())
            for outcome in outcomes:
                await channel.report(outcome)
        await self._edit(bus, world, planned.folded)
        for outcome in (*planned.folded.outcomes(folded=True), *planned.left_out.outcomes(refused=True)):
            await channel.report(outcome)
        return bool(planned)

    async def _filled(self, bus: Bus, world: World, batch: list[Notification]) -> list[Notification]:
        """With what is on the bus and not in the state. A card's record is not for a job's owner."""
        batch = await with_pod_names(bus, batch)
        return batch if self._name == OWNER else await with_cards(bus, world, batch)

    async def _wait_for_cordon(self, channel: WorkerChannel, node: str) -> None:
        """A moment's wait lets the message say that the node is cordoned, not that it may be."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_CORDON):
                while self._awaits_scheduler(await channel.world(), node):
                    await channel.change()

    def _awaits_scheduler(self, world: World, node: str) -> bool:
        queued = (key for key in world.queues[self._name] if world.state.notices[key].notification.node == node)
        return any(notices.awaits_scheduler(world, key) for key in queued)

    async def _edit(self, bus: Bus, world: World, folded: Message) -> None:
        """An edit is tried once: what it would add is no news."""
        for number, update in enumerate([each for each in folded.updates if each.how == "edit"]):
            update.how = "none"
            if number < MAX_THREADS and update.thread:
                try:
                    await self._receiver.edit((await self._filled(bus, world, [update.notification]))[0], update.thread)
                    update.how = "edit"
                except ActionError as error:
                    log.warning("cannot edit a message", receiver=self._name, error=str(error))
                self._paces[None].sent(0, time.monotonic())

    async def _failed(self, channel: WorkerChannel, error: ActionError) -> None:
        self.failed_attempts += 1
        log.warning("notification failed", receiver=self._name, error=str(error), retrying=not error.permanent)
        if error.retry_after is not None:
            self._blocked_until = time.monotonic() + min(error.retry_after, 3600)
            return
        # Once for a run of failures: the report is itself a notification, and may fail too.
        before, self._failures = self._failures, self._failures + (_FAILURES_TO_REPORT if error.permanent else 1)
        if before < _FAILURES_TO_REPORT <= self._failures:
            await channel.report(Undeliverable(self._name, str(error), retrying=not error.permanent))

    async def _repeat(self, world: World, bus: Bus) -> None:
        self._repeated, size = time.monotonic(), self._settings.largest_batch
        reminders = await self._filled(bus, world, updates.reminders(world, self._name))
        try:
            for start in range(0, len(reminders), size):
                await self._receiver.send(reminders[start : start + size], to=None, thread=None)
        except ActionError as error:
            log.warning("reminder failed", receiver=self._name, error=str(error))
