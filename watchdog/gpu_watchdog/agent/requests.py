"""Carries out what the engine asks of this node. A request only names a task; the node's settings define it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from gpu_watchdog.agent.recorder import Recorder
from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.model.events.base import EventData, sender_of
from gpu_watchdog.model.events.lifecycle import AgentRestated
from gpu_watchdog.model.records import Requests, Task
from gpu_watchdog.model.subjects import escape
from gpu_watchdog.retry import Retry
from gpu_watchdog.store.records import decode

MAX_REQUESTS = 64
_LONGEST_ID = 200
_REMEDIES = ("reset_gpu", "reboot")
# An answer is often followed by the next request, so for a while the record is read more often than at each heartbeat.
_EAGER_FOR, _EAGER_EVERY = 3.0, 0.25

Perform = Callable[[str, Task], Awaitable[list[EventData]]]
"""Given the request's id and its task, returns events. The last is the answer, and has that id as `request`."""


class Responder:
    """One task runs at a time, beside the loop that reads the requests: a long one must not hold up a restatement."""

    def __init__(
        self, node: str, bus: Bus, recorder: Recorder, heartbeat_sent: asyncio.Event, tasks: Mapping[str, Perform]
    ) -> None:
        """A request of a kind that is not in `tasks` is ignored, and times out in the engine."""
        self._node, self._bus, self._recorder, self._tasks = node, bus, recorder, tasks
        self._state, self._wake = recorder.state, heartbeat_sent
        self._eager_until = 0.0

    async def run(self) -> None:
        retry = Retry("cannot read the engine's requests")
        running: asyncio.Task[None] | None = None
        current: tuple[str, Task] | None = None
        async with asyncio.TaskGroup() as group:
            while True:
                # A remedy that the last agent began is answered even if its request has gone.
                if not running and (begun := self._state.begun):
                    current = begun.request, Task(kind=begun.kind, name=begun.kind)
                    running = group.create_task(self._perform(*current))
                with suppress(TimeoutError):
                    async with asyncio.timeout(_EAGER_EVERY if time.monotonic() < self._eager_until else None):
                        await self._wake.wait()
                self._wake.clear()
                free = running is None or running.done()
                try:
                    requests = await read_requests(self._bus, self._node)
                except BusError as error:
                    await retry.failed(error, pause=0)
                    continue
                retry.succeeded()
                if requests.restate and self._is_new(requests.restate):
                    self._answer(requests.restate, [AgentRestated(node=self._node)])
                asked = list(requests.all_tasks().items())[:MAX_REQUESTS]
                # Only this task may be dropped halfway, since all that it does is wait.
                if running and current and current[1].kind == "idle" and current not in asked:
                    running.cancel()
                    free = True
                if free and (current := next((each for each in asked if self._is_due(*each)), None)):
                    running = group.create_task(self._perform(*current))

    def _is_new(self, request: str) -> bool:
        known = request in self._state.answered or request in self._state.remedies
        return not known and len(request) <= _LONGEST_ID

    def _is_due(self, request: str, task: Task) -> bool:
        """A remedy for another sender is meant for a machine of the same name, or for an earlier boot."""
        node = self._state.node
        ours = task.kind not in _REMEDIES or task.sender == sender_of(node.agent_id, node.boot_id)
        return ours and task.kind in self._tasks and self._is_new(request)

    async def _perform(self, request: str, task: Task) -> None:
        self._answer(request, await self._tasks[task.kind](request, task))
        self._eager_until = time.monotonic() + _EAGER_FOR
        self._wake.set()

    def _answer(self, request: str, events: list[EventData]) -> None:
        self._state.answered = [*self._state.answered, request][-2 * MAX_REQUESTS :]
        self._recorder.record(events)


async def read_requests(bus: Bus, node: str) -> Requests:
    record = await bus.get("requests", escape(node))
    if (requests := decode(record, Requests) if record else Requests()) is None:
        raise BusError("the record is damaged, or from a newer gpu-watchdog")
    return requests
