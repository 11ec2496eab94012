"""Passes the stored state from the leader loop to the workers, and their outcomes back."""

import asyncio
from contextlib import suppress

from gpu_watchdog.engine.core.inputs import Input
from gpu_watchdog.engine.core.world import World

_GATHER_SECONDS = 0.05


class Inbox:
    """Outcomes that are not stored yet. It outlives a term, so a lost connection does not repeat what was done."""

    def __init__(self) -> None:
        self.items: list[Input] = []
        self.wake = asyncio.Event()
        self.is_due = False
        """Whether the items are worth a commit of their own by now."""
        self._gathering: asyncio.TimerHandle | None = None

    def post(self, item: Input) -> None:
        """Outcomes are batched briefly, so that under load one commit stores many. Events are never delayed."""
        self.items.append(item)
        if self._gathering is None:
            self._gathering = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._gathered)

    def _gathered(self) -> None:
        self._gathering, self.is_due = None, True
        self.wake.set()


class WorkerChannel:
    def __init__(self, world: World, inbox: Inbox) -> None:
        self._world = world
        self._inbox = inbox
        # The last term may have taken items that it could not store.
        inbox.is_due = True
        self._open = asyncio.Event()
        self._stored = asyncio.Event()
        self._next_round = asyncio.Event()
        self._this_round = asyncio.Event()
        self.may_read = asyncio.Event()
        """The log is not read before this. With new `node_labels`, a whole backlog would lack its labels."""
        if not (world.node_labels and world.has_new_node_labels):
            self.may_read.set()

    def begin(self, listed: dict[str, dict[str, str]]) -> None:
        """Lets the log be read, with the scheduler's labels at hand for each node that comes up in it."""
        self._world.listed = listed
        self.may_read.set()

    async def world(self) -> World:
        """The state, once it is both stored and current. That holds only until the caller next awaits."""
        while not self._open.is_set():
            await self._open.wait()
        return self._world

    async def report(self, outcome: Input) -> None:
        """Returns when the outcome is part of the stored state."""
        self._inbox.post(outcome)
        await self._next_round.wait()

    async def change(self, timeout: float | None = None) -> None:
        """Wait until the state has changed, or for `timeout`."""
        stored = self._stored
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await stored.wait()

    def close(self) -> None:
        self._open.clear()

    def take_outcomes(self) -> list[Input]:
        self._this_round, self._next_round = self._next_round, asyncio.Event()
        self._inbox.is_due = False
        return list(self._inbox.items)

    def open(self, outcomes_taken: int, changed: bool) -> None:
        del self._inbox.items[:outcomes_taken]
        self._open.set()
        self._this_round.set()
        if changed:
            self._stored.set()
            self._stored = asyncio.Event()
