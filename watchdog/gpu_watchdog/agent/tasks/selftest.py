"""Runs the self-test for the engine: after a remedy, or as the built-in check."""

from collections.abc import Sequence

from gpu_watchdog.agent.poller import Poller
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.model.events.checks import CheckCompleted
from gpu_watchdog.model.events.remedies import TaskCompleted, TaskStatus
from gpu_watchdog.model.records import Task
from gpu_watchdog.model.remedies import SELFTEST

_STATUSES: dict[str, TaskStatus] = {"ok": "passed", "skipped": "skipped", "warning": "failed", "critical": "failed"}


class Selftest:
    def __init__(self, settings: AgentSettings, poller: Poller, simulated: bool) -> None:
        self._settings, self._poller, self._simulated = settings, poller, simulated

    async def perform(self, request: str, task: Task) -> list[EventData]:
        status, output = await self._run(task.gpus)
        verdict = _STATUSES.get(status, "unknown")
        return [
            TaskCompleted(node=self._settings.node, task="selftest", request=request, status=verdict, output=output)
        ]

    async def perform_check(self, request: str, task: Task) -> list[EventData]:
        """Any check. The operator's own comes first, whatever its name."""
        if task.name != SELFTEST or SELFTEST in self._settings.checks:
            return await self._poller.checks.perform(request, task.name)
        status, output = await self._run(task.gpus)
        answer = {"name": SELFTEST, "request": request, "passed": status in ("ok", "skipped"), "status": status}
        return [CheckCompleted.model_validate({"node": self._settings.node, "output": output} | answer)]

    async def _run(self, uuids: Sequence[str]) -> tuple[str, str]:
        if self._simulated:
            return "skipped", "the GPUs are simulated"
        from gpu_watchdog.probes.selftest import run_selftest

        poller, root, width = self._poller, self._settings.host_root, self._settings.expected.pcie_width
        widest = {name: slot.pcie.widest for name, slot in poller.recorder.state.node.slots.items()}
        with poller.own.expected():
            result = await poller.checks.interruptible(
                lambda: run_selftest(
                    poller.look_after_pause,
                    root,
                    gpus=uuids,
                    lock=poller.pause.lock_path,
                    pcie_width=width,
                    widest=widest,
                )
            )
            # A fault that the load brought out is reported before the answer.
            await poller.look()
        return result.status, result.output.removeprefix("skipped: ")
