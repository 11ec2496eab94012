"""Runs Slurm's client programs, with a timeout and a limit on their output."""

import os
import shutil
from pathlib import Path

from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.model.text import one_line
from gpu_watchdog.process import ProcessError, run_process
from gpu_watchdog.schedulers.slurm import Settings

TIMEOUT = 30.0
MAX_OUTPUT = 64 * 1024 * 1024


class RefusedError(ActionError):
    """The program ran, and ended with an error."""


class Commands:
    def __init__(self, settings: Settings) -> None:
        self._scontrol = _program(settings.scontrol)
        self._squeue = _program(self._scontrol.with_name("squeue"))
        # These would filter the answers, or send the commands to another cluster.
        unwanted = [name for name in os.environ if name.startswith(("SCONTROL_", "SQUEUE_", "SLURM_CLUSTERS"))]
        self._launcher = ["env", *(f"--unset={name}" for name in unwanted)] if unwanted else []
        self._env = {"SLURM_TIME_FORMAT": "standard"}
        if settings.slurm_conf:
            # Given a missing file, Slurm's programs retry for a minute.
            if not os.access(settings.slurm_conf, os.R_OK) or not settings.slurm_conf.is_file():
                raise ConfigError(f"{settings.slurm_conf}: the file for slurm_conf cannot be read")
            self._env["SLURM_CONF"] = str(settings.slurm_conf.absolute())

    async def scontrol(self, *arguments: str) -> str:
        return await self._run(self._scontrol, *arguments)

    async def squeue(self, *arguments: str) -> str:
        return await self._run(self._squeue, "--noheader", "--all", *arguments)

    async def _run(self, program: Path, *arguments: str) -> str:
        argv = [*self._launcher, str(program), *arguments]
        try:
            finished = await run_process(argv, timeout=TIMEOUT, env=self._env, limit=MAX_OUTPUT)
        except ProcessError as error:
            raise ActionError(str(error)) from None
        if finished.status != 0:
            problem = one_line(f"{finished.stdout[:400]} {finished.stderr}".strip(), 600)
            if "Invalid user id" in problem:
                problem += "; run the engine as root, SlurmUser or a Slurm administrator"
            raise RefusedError(f"{program.name} ended with status {finished.status}: {problem}")
        if len(finished.stdout.encode()) >= MAX_OUTPUT:
            raise ActionError(f"{program.name} printed more than the limit of {MAX_OUTPUT >> 20} MiB")
        return finished.stdout


def _program(path: Path) -> Path:
    if found := shutil.which(path):
        return Path(found).absolute()
    raise ConfigError(f"engine.scheduler: cannot find the program {path}; install Slurm's client, or set scontrol")
