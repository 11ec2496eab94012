"""What the engine needs from a scheduler and from a receiver.

Each call is one attempt. Retries, pacing, grouping, the budget and `dry_run` are the engine's, written once for all.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, Protocol, Self

from pydantic import AwareDatetime, Field

from gpu_watchdog.model.allocations import Allocation
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.base import Blame, Severity
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.snapshot import Component, Gpu, Owner
from gpu_watchdog.model.text import one_line


class Outbreak(Model):
    """Many nodes that have the same kind of fault at once."""

    kind: str
    scope: str = Field(description="Such as `20 of 24 nodes with rack=r1`")
    nodes: dict[str, list[str]] = Field(description="By their severity and what was done, as a sentence")
    over: int = Field(0, description="How many more had it, and no longer do")


class Notification(Model):
    """What a receiver is given to send. All text in it is from outside, and is the receiver's to escape.

    It is about one incident. For a receiver that takes whole faults, that is the fault's cause, with the severity, next
    step and end of all its incidents.
    """

    id: str = Field(description="The same in every retry")
    status: Literal["opened", "updated", "resolved"]
    one_off: bool = Field(False, description="True if no `resolved` will follow")
    incident: str
    rule: str
    severity: Severity
    node: str = Field(description="`_fleet` if it is about no single node")
    labels: dict[str, str] = {}
    gpu: Gpu | None = None
    component: Component | None = None
    event_type: str
    message: str = Field(description="What happened")
    opened: AwareDatetime
    time: AwareDatetime
    action: str | None = Field(None, description="What the watchdog did, as a sentence")
    ends: str | None = Field(None, description="What will end the incident, or what did, as a sentence")
    next_step: str | None = Field(None, description="What an operator should do")
    owners: list[Owner] = []
    blame: Blame = "unknown"
    jobs: list[str] = Field([], description="In a message to an owner: which of their jobs were on the GPU")
    requeued: list[str] = Field([], description="Those of `jobs` that the watchdog has requeued")
    needs_person: bool = Field(False, description="The watchdog has tried to mend the node, and given up")
    cards: list[str] = Field([], description="With `needs_person`: the record of each faulty GPU, for its return")
    fault: str | None = Field(
        None, description="The id of the fault or outbreak. None for an incident that spans nodes"
    )
    pods: dict[str, str] = Field({}, description="The namespace and name of the pods in `owners`, by their UID")
    symptoms: list[str] = Field([], exclude=True, description="What else has happened, in a whole fault")
    outbreak: Outbreak | None = Field(None, exclude=True)
    flapping: bool = Field(False, exclude=True)
    missed: bool = Field(False, exclude=True, description="It is resolved, and the receiver never heard that it opened")

    @property
    def nodes(self) -> list[str]:
        return [node for nodes in self.outbreak.nodes.values() for node in nodes] if self.outbreak else [self.node]

    @property
    def subject(self) -> str:
        """The same in every notification about one whole fault."""
        return self.fault or self.incident

    @classmethod
    def unprompted(cls, node: str, rule: str, event_type: str, message: str, next_step: str | None = None) -> Self:
        """A one-off notification from a command, with no incident behind it."""
        key, now = str(uuid.uuid4()), datetime.now(UTC)
        about = {"node": node, "rule": rule, "event_type": event_type, "message": message, "next_step": next_step}
        return cls(id=key, incident=key, status="opened", one_off=True, severity="info", opened=now, time=now, **about)


CordonOwner = Literal["free", "ours", "foreign", "lifted"]
"""In service; cordoned by us; cordoned by someone else; or put back by a person while our marks are still on it."""


DrainScope = Literal["gpu", "all"]


class ActionError(Exception):
    """An attempt failed. The text is for people, and holds no secret."""

    def __init__(self, reason: str, *, permanent: bool = False, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.permanent = permanent
        """Trying the same again cannot work: the node is unknown, or this message is refused for what it is."""
        self.retry_after = retry_after


class UnknownNodeError(ActionError):
    def __init__(self, scheduler: str, node: str) -> None:
        problem = f'{scheduler} has no node "{one_line(node, 80)}"; if it has another name there, set node_names'
        super().__init__(problem, permanent=True)


@dataclass(frozen=True)
class Job:
    """A Slurm job or a pod, and its owner."""

    name: str
    owner: str
    id: str | None = field(default=None, compare=False)
    """As in `Owner.slurm_job`."""


class Scheduler(Protocol):
    """Node names are the scheduler's own. Every call reads before it writes, and is safe to repeat.

    `held` says that the cordon was ours when the engine last looked. A scheduler that overwrites our mark by itself
    needs that to tell our cordon from one that it made.
    """

    async def survey(self) -> dict[str, CordonOwner]:
        """Every node that is not `free`."""

    async def inspect(self, node: str, held: bool = False) -> CordonOwner: ...

    async def identify(self, node: str) -> str | None:
        """The scheduler's id for the node, as in its `Allocation`."""

    async def cordon(
        self, node: str, cordon_id: str, reason: str, held: bool = False
    ) -> Literal["ours", "foreign", "lifted"]:
        """Take the node out and mark that as ours, or bring our reason up to date.

        Changes nothing if someone else has it out (`foreign`), or if a person undid this very `cordon_id` (`lifted`).
        """

    async def release(self, node: str, held: bool = False, rebooted: bool = False) -> Literal["free", "foreign"]:
        """Undo our cordon and `stop_clients`, and nothing else. A node that no longer exists is `free`.

        If we have `rebooted` the node, what the scheduler itself did to it for that reboot is ours to undo too.
        """

    async def drain(self, node: str, scope: DrainScope) -> list[str] | None:
        """Ask the work on a node that we hold to leave. Returns what is still there, such as `job 12 of ada`.

        None if the cordon is no longer ours.
        """

    async def drain_gpus(self, node: str, work: GpuWork) -> list[str] | None:
        """As `drain`, but only the jobs that are on these GPUs are asked to leave, or waited for."""

    async def stop_clients(self, node: str) -> list[str] | None:
        """Have the cluster's own programs that hold the GPUs leave the node, for a reset. Returns as `drain` does.

        How to undo it is recorded in the scheduler, in the same write.
        """

    async def restart_clients(self, node: str) -> None:
        """Undo `stop_clients`, whoever has the node by now. A node that no longer exists needs nothing."""

    async def with_clients_stopped(self) -> list[str]:
        """The nodes on which `stop_clients` is still to be undone."""

    async def reboot(self, node: str) -> bool:
        """Reboot a drained node, keeping our cordon. False if that is no longer ours. Only if the settings `reboots`.

        It is never repeated. An error is `permanent` only if the reboot is sure not to happen.
        """

    async def requeue(self, node: str, job: str, running: bool) -> bool | None:
        """Requeue a job that has failed on this node, or with `running` one that still runs there too.

        True if it is requeued, now or before; False if it will not be; None while it has yet to end. `job` is as in
        `Owner.slurm_job`. Only if the settings `requeues`.
        """

    async def jobs(self, node: str, owners: Sequence[Owner]) -> list[Job]:
        """The jobs that these processes belong to, as far as their owners are known."""

    async def self_check(self) -> "Diagnosis":
        """Whether we have the rights that the calls above need. It changes nothing."""

    async def close(self) -> None: ...


class Receiver(Protocol):
    async def send(self, batch: Sequence[Notification], *, to: str | None, thread: str | None) -> str | None:
        """Send one message that accounts for the whole batch. Only one that is all `missed` exceeds `largest_batch`.

        `to` is a job owner's address, which replaces the receiver's usual destination. `thread` is what an earlier
        call returned for these incidents. Returns a thread to continue, if the receiver has threads.
        """

    async def edit(self, notification: Notification, thread: str) -> None:
        """Rewrite the first message of a thread, which was about this fault alone. Only if the settings `can_edit`."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Diagnosis:
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    mend: str | None = None


class Allocations(Protocol):
    async def read(self) -> dict[str, Allocation]:
        """Every node as it is now, by the scheduler's name. Raises ActionError."""

    async def close(self) -> None: ...
