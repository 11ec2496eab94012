"""The keyed records that agents and the engine keep on the bus. Each is stored under the escaped node name."""

from typing import Self

from pydantic import AwareDatetime, Field

from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.base import OpenCondition
from gpu_watchdog.model.snapshot import ComponentReading, CudaView, GpuReading, Sensor


class Report(Model):
    """A node's latest readings, in the `reports` bucket. Lost GPUs stay listed, with `lost` set."""

    format: int = 1
    node: str
    labels: dict[str, str] = {}
    time: AwareDatetime = Field(description="When the GPUs were last read")
    gpus: list[GpuReading] = []
    thresholds: dict[str, dict[Sensor, dict[str, float]]] = Field(
        {}, description="The temperatures at which this agent raises events, by slot, sensor and level"
    )
    conditions: list[OpenCondition] = []
    cuda: CudaView | None = None
    components: list[ComponentReading] = []


class Heartbeat(Model):
    """In the `heartbeats` bucket."""

    format: int = 1
    interval: float = Field(description="Seconds until the next one")
    watching: bool = Field(description="False while the agent cannot see its GPUs: paused, or without a driver")
    labels: dict[str, str] = {}
    sender: str | None = Field(None, description="As in its events: `agentid`, a slash and `bootid`")
    agentseq: int | None = Field(None, description="Of its latest event. Not set while events wait to be sent")
    refused: str | None = Field(None, description="Why the bus did not take its last event, while that still waits")

    def is_stale(self, age: float) -> bool:
        """Whether, at this age in seconds, so many heartbeats are missing that the node counts as silent."""
        return age > 3 * self.interval + 1


class Task(Model):
    kind: str
    name: str
    gpus: list[str] = Field([], description="The UUIDs of the GPUs that it is about. If none, it is about them all")
    sender: str | None = Field(None, description="A remedy is only for this agent and boot, as in the heartbeat")
    expires: float | None = Field(None, description="A remedy does not start after this Unix time")


class Excuse(Model):
    """Why the engine no longer keeps a node out for a fault that a single poll would still find."""

    reason: str
    cured: bool = False
    boot: str | None = Field(None, description="It holds only for this boot")


class Requests(Model):
    """What the engine asks of a node, in the `requests` bucket. It carries names, never commands."""

    format: int = 1
    checks: dict[str, str] = Field({}, description="The check's name for each request id")
    tasks: dict[str, Task] = Field({}, description="Those that need more than a check's name, by request id")
    restate: str | None = Field(None, description="The id of a request for `agent.restated`")
    excused: dict[str, Excuse] = Field({}, description="For `check`, by each fault's key")

    @classmethod
    def of(cls, tasks: dict[str, Task], excused: dict[str, Excuse]) -> Self:
        checks = {request: task.name for request, task in tasks.items() if task.kind == "check"}
        others = {request: task for request, task in tasks.items() if request not in checks or task.gpus}
        return cls(checks=checks, tasks=others, excused=excused)

    def all_tasks(self) -> dict[str, Task]:
        return {request: Task(kind="check", name=name) for request, name in self.checks.items()} | self.tasks
