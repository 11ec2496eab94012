"""What a reset and a reboot share: the reasons to refuse one, and the record that keeps it from running twice."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import ClassVar, Literal, TypeVar

from gpu_watchdog.agent.poller import Poller
from gpu_watchdog.agent.store import Begun
from gpu_watchdog.agent.tasks.check import MAX_OUTPUT
from gpu_watchdog.agent.tasks.idle import Idle
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.model.events.remedies import TaskCompleted, TaskStatus
from gpu_watchdog.model.records import Task
from gpu_watchdog.model.text import format_duration, one_line

T = TypeVar("T")

STOP_GRACE = 8.0
"""How long a command may go on once the agent is told to stop. systemd kills the agent after 20 s."""
_REMEMBERED = 32


class Remedy:
    kind: ClassVar[Literal["reset_gpu", "reboot"]]

    def __init__(self, settings: AgentSettings, poller: Poller, idle: Idle) -> None:
        self._settings, self._poller, self._idle = settings, poller, idle
        self._recorder, self._state = poller.recorder, poller.recorder.state

    async def perform(self, request: str, task: Task) -> list[EventData]:
        """It acts unless the request is the one in `state.begun`, which an earlier agent left unanswered."""
        if not (begun := self._state.begun):
            async with self._reserved() as obstacle:
                if refusal := await self._refusal(task) or obstacle:
                    return [self._answer(request, "refused", refusal)]
                begun = self._state.begun = Begun(request=request, kind=self.kind, gpus=task.gpus)
                self._state.remedies = [*self._state.remedies, request][-_REMEMBERED:]
                if not self._recorder.save():
                    self._state.begun = None
                    return [self._answer(request, "refused", "the agent cannot write to its state_dir")]
                await self._act(begun)
        await self._before_answer(begun)
        self._state.begun = None
        return [self._answer(request, "passed" if begun.passed else "failed", begun.output)]

    @asynccontextmanager
    async def _reserved(self) -> AsyncIterator[str | None]:
        """Held from before the last poll until the step has ended. Gives what is in the way, if it cannot be had."""
        yield None

    def _cannot(self, task: Task) -> str | None:
        """A reason of its own to refuse."""
        raise NotImplementedError

    async def _act(self, begun: Begun) -> None:
        """Do it, and call `_ended`."""
        raise NotImplementedError

    async def _before_answer(self, begun: Begun) -> None:
        pass

    def _ended(self, begun: Begun, passed: bool, output: str) -> None:
        begun.passed, begun.output = passed, output
        self._recorder.save()

    async def _refusal(self, task: Task) -> str | None:
        if self.kind not in self._settings.remedies.allowed:
            return f"this node's agent.remedies does not allow {self.kind}"
        use = await self._idle.look(self.kind, task.gpus if self.kind == "reset_gpu" else [])
        if task.expires is None:
            return "the request has no expiry time"
        if not time.time() < task.expires:
            late = format_duration(round(min(1e9, time.time() - task.expires)))
            return f"the request expired {late} ago; check that the clocks of the node and the engine agree"
        return self._cannot(task) or (use.obstacle and f"the node is busy: {use.obstacle}")

    def _answer(self, request: str, status: TaskStatus, output: str) -> TaskCompleted:
        output = one_line(output, 2 * MAX_OUTPUT)
        return TaskCompleted(node=self._settings.node, task=self.kind, request=request, status=status, output=output)


async def with_grace(work: Awaitable[T]) -> T:
    """If this is cancelled, the work gets a little longer, since a remedy is better finished than cut off."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task], timeout=STOP_GRACE)
        task.cancel()
        await asyncio.wait([task])
        raise
