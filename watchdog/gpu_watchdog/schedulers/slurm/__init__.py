"""Slurm, through scontrol and squeue."""

from pathlib import Path
from typing import Literal

from gpu_watchdog.config.schedulers import SchedulerSettings
from gpu_watchdog.model.actions import Allocations, Scheduler
from gpu_watchdog.schedulers import Resource


class Settings(SchedulerSettings):
    connects_with = "slurm_conf and munge"
    reboots = True

    kind: Literal["slurm"]
    scontrol: Path = Path("scontrol")
    slurm_conf: Path | None = None
    requeue: bool = False

    @property
    def requeues(self) -> bool:
        return self.requeue

    def open(self, fleet: str) -> Scheduler:
        from gpu_watchdog.schedulers.slurm.scheduler import Slurm

        return Slurm(self, fleet)

    def open_allocations(self) -> Allocations:
        from gpu_watchdog.schedulers.slurm.allocations import SlurmAllocations

        return SlurmAllocations(self)


def describe_resource(name: str) -> Resource | None:
    """A GRES such as gpu:h100 names no vendor. It also matches gpu, and the vendor's usual name."""
    return None if "/" in name else Resource(aliases=(name.partition(":")[0], "{vendor}.com/gpu"))
