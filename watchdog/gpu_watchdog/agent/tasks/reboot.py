"""Reboots the node with its own `agent.remedies.reboot.argv`."""

import asyncio
import signal

from gpu_watchdog.agent.store import Begun
from gpu_watchdog.agent.tasks.remedy import Remedy, with_grace
from gpu_watchdog.model.records import Task
from gpu_watchdog.process import ProcessError, run_process

TIMEOUT = 120.0
# A shell gives 128 plus the signal that ended its child.
_BY_SHUTDOWN = {status for each in (signal.SIGTERM, signal.SIGKILL, signal.SIGHUP) for status in (-each, 128 + each)}


class Reboot(Remedy):
    kind = "reboot"

    def _cannot(self, task: Task) -> str | None:
        return None

    async def _act(self, begun: Begun) -> None:
        try:
            self._ended(begun, *await with_grace(self._run()))
        except asyncio.CancelledError:
            self._ended(begun, True, "the agent was stopped meanwhile, as in a shutdown")
            raise

    async def _run(self) -> tuple[bool, str]:
        reboot = self._settings.remedies.reboot
        assert reboot
        try:
            finished = await run_process(reboot.argv, timeout=TIMEOUT)
        except ProcessError as error:
            return False, str(error)
        if finished.status in _BY_SHUTDOWN:
            return True, "it was ended by a signal, as in a shutdown"
        said = " ".join((finished.stderr.strip() or finished.stdout).split())
        if finished.status:
            return False, f"{reboot.argv[0]} ended with status {finished.status}{': ' * bool(said)}{said}"
        return True, ""


class SimulatedReboot(Reboot):
    def _cannot(self, task: Task) -> str:
        return "the node is simulated"
