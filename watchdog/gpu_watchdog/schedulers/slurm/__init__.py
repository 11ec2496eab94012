"""Slurm, through scontrol and squeue."""

from pathlib import Path
from typing import Literal

from pydantic import field_validator

from gpu_watchdog.config.problems import unknown
from gpu_watchdog.config.schedulers import SchedulerSettings
from gpu_watchdog.config.section import mistake
from gpu_watchdog.model.actions import Allocations, Scheduler
from gpu_watchdog.model.labels import LISTS, Patterns, is_picked
from gpu_watchdog.schedulers import Resource


class Settings(SchedulerSettings):
    connects_with = "slurm_conf and munge"
    reboots = True

    kind: Literal["slurm"]
    scontrol: Path = Path("scontrol")
    slurm_conf: Path | None = None
    requeue: bool = False

    @field_validator("node_labels")
    @classmethod
    def _labels_of_slurm(cls, patterns: Patterns) -> Patterns:
        for number, pattern in enumerate(patterns):
            if not any(is_picked((pattern,), name) for name in LISTS):
                raise mistake(unknown("label", pattern, LISTS, " for Slurm in node_labels"), number)
        return tuple(name for name in LISTS if is_picked(patterns, name))

    @property
    def requeues(self) -> bool:
        return self.requeue

    def open(self, fleet: str) -> Scheduler:
        from gpu_watchdog.schedulers.slurm.scheduler import Slurm

        return Slurm(self, fleet)

    def open_allocations(self, scheduler: Scheduler | None = None) -> Allocations:
        from gpu_watchdog.schedulers.slurm.allocations import SlurmAllocations

        return SlurmAllocations(self)


def describe_resource(name: str) -> Resource | None:
    """A GRES such as gpu:h100 names no vendor. It also matches gpu, and the vendor's usual name."""
    return None if "/" in name else Resource(aliases=(name.partition(":")[0], "{vendor}.com/gpu"))
