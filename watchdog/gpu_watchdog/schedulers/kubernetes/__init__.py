"""Kubernetes. An agent may load these settings too, so the client is imported only when it is used."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gpu_watchdog.config.schedulers import SchedulerSettings
from gpu_watchdog.config.section import OneOrMore, Section, mistake
from gpu_watchdog.model.actions import Allocations, Scheduler
from gpu_watchdog.schedulers import Resource

VOLCANO_MEMORY, VOLCANO_NUMBER = "volcano.sh/gpu-memory", "volcano.sh/gpu-number"

_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"

_DOMAIN = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"


# The API server would refuse a bad label or taint, and with it the cordon, at the worst moment.
def _key(key: str) -> str:
    if len(key.rpartition("/")[0]) > 253 or not re.fullmatch(f"({_DOMAIN}/)?{_WORD}", key):
        raise ValueError(f'"{key}" is not a Kubernetes key, such as example.com/gpu-fault')
    return key


def _value(value: str) -> str:
    if not re.fullmatch(f"({_WORD})?", value):
        raise ValueError(f'"{value}" is not a Kubernetes label value: up to 63 letters and digits, with -_. inside')
    return value


_Key = Annotated[str, AfterValidator(_key)]

_Value = Annotated[str, AfterValidator(_value)]


class TaintSettings(Section):
    key: _Key
    value: _Value = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] = "NoSchedule"


class Settings(SchedulerSettings):
    connects_with = "the kubeconfig's server and credentials"

    kind: Literal["kubernetes"]
    kubeconfig: Path | None = None
    context: str | None = None
    taint: TaintSettings | None = None
    labels: dict[_Key, _Value] = Field(default_factory=dict)
    condition: bool = True
    events: bool = True
    gpu_resources: OneOrMore[str] = Field(default=["*gpu*", "nvidia.com/mig-*", "amd.com/?px_*", "habana.ai/*"])
    owner_annotation: _Key = "gpu-watchdog/owner"

    @model_validator(mode="after")
    def _context_of_a_file(self) -> Self:
        if self.context and not self.kubeconfig:
            raise mistake("context needs kubeconfig; no default kubeconfig is ever read", "context")
        return self

    def open(self, fleet: str) -> Scheduler:
        from gpu_watchdog.schedulers.kubernetes.scheduler import Kubernetes

        return Kubernetes(self, fleet)

    def open_allocations(self, scheduler: Scheduler | None = None) -> Allocations:
        from gpu_watchdog.schedulers.kubernetes.allocations import KubernetesAllocations
        from gpu_watchdog.schedulers.kubernetes.scheduler import Kubernetes

        return KubernetesAllocations(self, scheduler.free_nodes if isinstance(scheduler, Kubernetes) else None)


def describe_resource(name: str) -> Resource | None:
    if name.startswith("volcano.sh/"):
        return Resource("nvidia", priority=3, counts_memory=name == VOLCANO_MEMORY)
    whole = name.removesuffix(".shared")
    return Resource(name.partition(".")[0], whole, priority=1 if name == whole else 2) if "/" in name else None
