"""Resets GPUs through nvidia-smi, with the agent off the driver and persistence mode set aside."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from gpu_watchdog.agent import reset_lock
from gpu_watchdog.agent.poller import Poller
from gpu_watchdog.agent.store import Begun
from gpu_watchdog.agent.tasks.idle import Idle
from gpu_watchdog.agent.tasks.remedy import Remedy, with_grace
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.logs import log
from gpu_watchdog.model.records import Task
from gpu_watchdog.model.text import one_line
from gpu_watchdog.probes.driver_files import find_smi
from gpu_watchdog.probes.port import SimulatedProbe
from gpu_watchdog.process import ProcessError, in_background, run_process
from gpu_watchdog.signals.resets import note_reset

RESTORE_EVERY = 60.0
WAIT_FOR_COMMANDS = 60.0
"""Longer than `check` takes at most, by default."""
_SHORT_CALL, _WHILE_STOPPING = 60.0, 8.0
_STATUSES = {
    2: "nvidia-smi does not know these arguments",
    3: "this GPU or virtual machine does not support it",
    4: "the agent lacks the privileges",
    6: "the driver does not find the GPU",
    8: "the GPU's power cables are not properly attached",
    9: "the driver is not loaded",
    10: "the GPU has an interrupt problem",
    12: "nvidia-smi cannot load NVML",
    13: "the driver is too old for it",
    14: "the GPU's infoROM is corrupted",
    15: "the GPU has fallen off the bus",
}
_IN_USE = "another program has the GPU open, such as DCGM, a device plugin or an X server"
_OURS = "the node is busy: `gpu-watchdog check`, `selftest` or `doctor` is still using the driver"


class SmiError(Exception):
    pass


async def nvidia_smi(host_root: Path, *arguments: str, timeout: float) -> str:
    try:
        async with asyncio.timeout(timeout):
            smi = await in_background(lambda: find_smi(host_root))
        if not smi:
            raise SmiError(f"cannot start nvidia-smi: it is neither on the PATH nor with a driver below {host_root}")
        finished = await run_process([*smi.argv, *arguments], timeout=timeout, env=smi.env)
    except TimeoutError:
        raise SmiError(f"the search for nvidia-smi below {host_root} did not finish") from None
    except ProcessError as error:
        raise SmiError(str(error)) from None
    if not finished.status:
        return finished.stdout.strip()
    said = one_line(" ".join(f"{finished.stdout} {finished.stderr}".split()), 400)
    cause = _IN_USE if "in use by another" in said.lower() else _STATUSES.get(finished.status)
    detail = f"nvidia-smi ended with status {finished.status}{': ' * bool(said)}{said}"
    raise SmiError(f"{cause} ({detail})" if cause else detail)


class GpuReset(Remedy):
    kind = "reset_gpu"

    def __init__(self, settings: AgentSettings, poller: Poller, idle: Idle, state_dir: Path) -> None:
        super().__init__(settings, poller, idle)
        self._persistence, self._state_dir = asyncio.Lock(), state_dir
        self._smi = partial(nvidia_smi, settings.host_root)
        if settings.remedies.reset_gpu:
            reset_lock.create(state_dir)

    async def keep_restoring(self) -> None:
        """Put back the persistence mode that a crash, or a failure of nvidia-smi, has left off."""
        while True:
            async with self._persistence:
                if not self._poller.paused_until():
                    await self._restore(_SHORT_CALL)
            await asyncio.sleep(RESTORE_EVERY)

    @asynccontextmanager
    async def _reserved(self) -> AsyncIterator[str | None]:
        async with reset_lock.resetting(self._state_dir, WAIT_FOR_COMMANDS) as is_ours:
            yield None if is_ours else _OURS

    def _cannot(self, task: Task) -> str | None:
        ours = {slot.gpu.uuid for slot in self._state.node.slots.values() if slot.gpu.vendor == "nvidia"}
        if strange := [uuid for uuid in task.gpus if uuid not in ours]:
            return f"this node has no NVIDIA GPU with the UUID {one_line(strange[0], 64)}"
        return None if task.gpus else "the request names no GPU"

    async def _act(self, begun: Begun) -> None:
        async with self._poller.released(), self._persistence:
            try:
                await with_grace(self._attempt(begun))
            except asyncio.CancelledError:
                await self._restore(_WHILE_STOPPING)
                raise
            if problem := await with_grace(self._restore(_SHORT_CALL)):
                note = f"persistence mode is still off, and the agent keeps trying to turn it on: {problem}"
                self._ended(begun, begun.passed, "; ".join(filter(None, (begun.output, note))))

    async def _attempt(self, begun: Begun) -> None:
        try:
            await self._reset(list(dict.fromkeys(begun.gpus)))
        except SmiError as error:
            self._ended(begun, False, str(error))
            return
        for slot in self._state.node.slots.values():
            if slot.gpu.uuid in begun.gpus:
                note_reset(slot)
        self._ended(begun, True, "")

    async def _reset(self, uuids: Sequence[str]) -> None:
        allowed = self._settings.remedies.reset_gpu
        assert allowed
        # A GPU that needs a reset may fail these calls. If that matters, the reset itself says so.
        with suppress(SmiError):
            for uuid in uuids:
                await self._turn_persistence_off(uuid)
        await self._smi("--gpu-reset", "-i", ",".join(uuids), timeout=allowed.timeout)

    async def _turn_persistence_off(self, uuid: str) -> None:
        query = "--query-gpu=persistence_mode", "--format=csv,noheader"
        if await self._smi(*query, "-i", uuid, timeout=_SHORT_CALL) == "Enabled":
            self._state.persistence_off = sorted({*self._state.persistence_off, uuid})
            if self._recorder.save():
                await self._smi("-pm", "0", "-i", uuid, timeout=_SHORT_CALL)

    async def _restore(self, timeout: float) -> str | None:
        """Returns why it failed, if it did."""
        problem = None
        for uuid in list(self._state.persistence_off):
            try:
                await self._smi("-pm", "1", "-i", uuid, timeout=timeout)
            except SmiError as error:
                log.warning("cannot turn persistence mode back on", gpu=uuid, error=(problem := str(error)))
            else:
                self._state.persistence_off.remove(uuid)
                self._recorder.save()
        return problem

    async def _before_answer(self, begun: Begun) -> None:
        """Poll, so that `device.reset` or the lasting fault comes first. A GPU may need a moment to answer again."""
        deadline = time.monotonic() + 3 * self._settings.timeout
        while True:
            answering = {each.gpu.uuid for each in (await self._poller.look_after_pause()).gpus if not each.lost}
            if not begun.passed or answering.issuperset(begun.gpus) or time.monotonic() >= deadline:
                return
            await asyncio.sleep(1)


class SimulatedReset(GpuReset):
    """For an agent that was given a probe. It has no way to nvidia-smi."""

    async def _reset(self, uuids: Sequence[str]) -> None:
        if not isinstance(probe := self._poller.probe, SimulatedProbe):
            raise SmiError("the node is simulated")
        probe.reset(uuids)

    async def _restore(self, timeout: float) -> None:
        pass
