"""What the engine remembers of its efforts to mend a node. The models are part of its stored state."""

from typing import Literal

from pydantic import Field

from gpu_watchdog.model.base import Model
from gpu_watchdog.model.snapshot import Gpu, Owner

Remedy = Literal["reset_gpu", "reboot", "none"]
"""The least step that can cure a fault. `none` calls for a person."""
ANY_COMMAND = "run *"
"""Among the steps that a node allows: each of the engine's commands."""
EXPIRES_AFTER = 300.0
"""An agent starts no remedy that was sent longer ago than this."""
SELFTEST = "selftest"
"""The name of the built-in check."""


def allows(allowed: list[str], step: str) -> bool:
    return step in allowed or (step.startswith("run ") and ANY_COMMAND in allowed)


class Attempt(Model):
    """One rung of the ladder."""

    step: str = Field(description="`reset_gpu`, `reboot`, or `run` and a command's name")
    gpus: list[Gpu] = Field([], description="Those to reset")
    began: float
    acted: float | None = Field(None, description="When it was sent. Until then it has only drained")
    drained: str = Field("", description="The pods or jobs that were asked to leave")
    outcome: Literal["verified", "failed"] | None = None
    detail: str = Field("", description="Why it failed, or what the self-test said")

    @property
    def slots(self) -> list[str]:
        return [gpu.pci or gpu.uuid or "" for gpu in self.gpus]

    def in_words(self) -> str:
        return step_in_words(self.step, self.gpus)


def step_in_words(step: str, gpus: list[Gpu]) -> str:
    """It follows "to": `reset GPU 3`, `reboot the node`, or `run power-cycle`."""
    if step == "reset_gpu":
        numbers = ", ".join(str(gpu.pci if gpu.index is None else gpu.index) for gpu in gpus)
        return f"reset GPU{'s' * (len(gpus) > 1)} {numbers}" if gpus else "reset the GPU"
    return "reboot the node" if step == "reboot" else step


class Request(Model):
    """What a person gave to `remediate`."""

    by: str
    step: str | None = None
    gpus: list[Gpu] = []


class GpuWork(Model, frozen=True):
    """What is known of the jobs on the GPUs that are to be reset."""

    indices: tuple[int, ...] = Field((), description="The GPUs, in the driver's order")
    owners: tuple[Owner, ...] = Field((), description="The processes that are on them, or were when the fault came")
    elsewhere: tuple[Owner, ...] = Field((), description="The processes on the node's other GPUs")
