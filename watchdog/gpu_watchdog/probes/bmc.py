"""Reads the fans and power supplies from the node's BMC, with one run of ipmitool at a time.

The BMC's list of sensors, its SDR, takes far longer to read than the sensors do. The agent keeps a copy in state_dir.
"""

import asyncio
import math
import os
import shutil
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.logs import log
from gpu_watchdog.model.snapshot import Component
from gpu_watchdog.model.text import one_line
from gpu_watchdog.probes.bmc_listing import SCRIPT, parse
from gpu_watchdog.probes.sysfs import list_folder, read_text
from gpu_watchdog.process import Finished, ProcessError, in_background, run_process
from gpu_watchdog.signals.sensors import BmcSensor

TIMEOUT = 120.0
REFRESH, REFRESH_SOON = 60, 5
"""In readings: between copies of the SDR, and at the least if the copy is in doubt."""
_OLDEST_COPY = 2 * 3600
_DYING = 2.0
_KILLED = 1 << (signal.SIGKILL - 1)
# The three that ipmitool opens, and the kernel's entry for them, which a container sees without the host's /dev.
_DEVICES = ("dev/ipmi0", "dev/ipmi/0", "dev/ipmidev/0", "sys/class/ipmi/ipmi0")


def has_bmc(host_root: Path) -> bool:
    return any(os.access(host_root / each, os.F_OK) for each in _DEVICES)


class Bmc:
    every = 60

    def __init__(self, settings: Settings, once: bool) -> None:
        self._root, self._once = settings.agent.host_root, once
        self._copy, self._script = settings.state_dir / "bmc.sdr", settings.state_dir / "bmc.commands"
        self._age, self._in_doubt = math.inf, False
        self._verdicts: object = None
        self._exited: asyncio.Event | None = None
        """Of the last ipmitool that it started."""
        self.problem: str | None = None
        """Why the last reading failed."""

    async def read(self, watched: Sequence[Component]) -> list[BmcSensor]:
        sensors, problem = [], None
        if has_bmc(self._root) and shutil.which("ipmitool"):
            try:
                sensors = await self._read(watched)
            except ProcessError as error:
                problem = one_line(str(error), 300)
        if problem and not self.problem and not self._once:
            log.warning("fans and power supplies cannot be read", problem=problem)
        self.problem, listed = problem, {each.component.slot for each in sensors}
        state = "the BMC does not answer" if problem else "no reading"
        rest = (each for each in watched if each.slot not in listed)
        return [*sensors, *(BmcSensor(component=each, state=state, gone=not problem, listed=False) for each in rest)]

    async def _read(self, watched: Sequence[Component]) -> list[BmcSensor]:
        self._age += 1
        if not self._once and self._age >= (REFRESH_SOON if self._in_doubt else REFRESH):
            await self._refresh()
        options: list[str | Path] = []
        with suppress(OSError):
            options = ["-S", self._copy] if time.time() - self._copy.stat().st_mtime < _OLDEST_COPY else []
        # Starting ipmitool costs more than the reading, hence a script. Some builds take one only from a plain file.
        script = self._script if read_text(self._script) == SCRIPT.strip() else "/dev/stdin"
        done = await self._run(*options, "exec", script)
        sensors = parse(done.stdout, watched)
        # With a copy, ipmitool succeeds even if no request is answered.
        if sensors is None or done.status or "Unable to open SDR" in done.stderr:
            self._in_doubt = True
            raise ProcessError(done.stderr.strip().partition("\n")[0] or "no sensor has a reading")
        # New firmware may have given the sensors other numbers. The next reading, which confirms a fault, will know.
        verdicts = [(each.component, each.reason) for each in sensors if each.working is not None]
        self._in_doubt |= self._verdicts not in (None, verdicts)
        self._verdicts = verdicts
        return sensors

    async def _refresh(self) -> None:
        self._age, self._in_doubt = 0, True
        new = self._copy.with_suffix(".new")
        # With no room for the files, readings are only slower.
        with suppress(OSError):
            self._script.write_text(SCRIPT)
            done = await self._run("sdr", "dump", new)
            if not done.status:
                new.replace(self._copy)
                # It also succeeds if the BMC stops answering halfway.
                self._in_doubt = "Get SDR" in done.stderr

    async def _run(self, *words: str | Path) -> Finished:
        if await self._is_stuck():
            raise ProcessError("an earlier ipmitool is stuck, and cannot be killed")
        argv = ["ipmitool", *words]
        return await run_process(argv, timeout=TIMEOUT, stdin=SCRIPT.encode(), started=self._started)

    def _started(self, exited: asyncio.Event) -> None:
        self._exited = exited

    async def _is_stuck(self) -> bool:
        if not self._exited:
            return await in_background(self._finds_a_stuck_one)
        with suppress(TimeoutError):
            async with asyncio.timeout(_DYING):
                await self._exited.wait()
        return not self._exited.is_set()

    def _finds_a_stuck_one(self) -> bool:
        """Whether one that an earlier agent or `check` has killed is still there."""
        for pid in filter(str.isdigit, list_folder(self._root / "proc")):
            if read_text(f"{self._root}/proc/{pid}/comm") == "ipmitool":
                lines = (read_text(f"{self._root}/proc/{pid}/status") or "").splitlines()
                status = dict(line.partition(":\t")[::2] for line in lines)
                if status.get("State", "").startswith("D") and int(status.get("ShdPnd", "0"), 16) & _KILLED:
                    return True
        return False
