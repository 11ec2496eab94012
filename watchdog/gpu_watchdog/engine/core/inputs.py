"""What the step takes besides events: the passing of time, and the results of the engine's own work."""

from dataclasses import dataclass, field
from typing import Literal

from gpu_watchdog.model.actions import CordonOwner, DrainScope
from gpu_watchdog.model.allocations import Allocation
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.faults import Hardware
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.model.state import Told


@dataclass(frozen=True)
class Tick:
    """Nothing is left to read, so what is known is current. Only now are cordons started or ended."""


@dataclass(frozen=True)
class Task:
    """One call to the scheduler."""

    kind: Literal[
        "cordon", "release", "inspect", "drain", "requeue", "evict", "stop_clients",
        "restart_clients", "scheduler_reboot"
    ]  # fmt: skip
    node: str
    cordon: str | None
    reason: str = ""
    scope: DrainScope | None = None
    matches: tuple[str, ...] = ()
    held: bool = False
    """The cordon was ours when the scheduler was last asked."""
    rebooted: bool = False
    step: str | None = None
    """The id of the ladder's step."""
    work: GpuWork | None = None
    """In place of `scope`, for the drain before a reset."""
    job: str = ""
    even_running: bool = False


@dataclass(frozen=True)
class Done:
    task: Task
    owner: CordonOwner | None = None
    scheduler_id: str | None = None
    """Given if the node is `free`, as it also is after it was deleted and created again."""
    requeued: bool = False


@dataclass(frozen=True)
class Draining:
    task: Task
    waits_for: str


@dataclass(frozen=True)
class Failed:
    task: Task
    error: str
    permanent: bool
    unknown_node: bool = False


@dataclass(frozen=True)
class Surveyed:
    ours: set[str]
    """The scheduler's names of the nodes that carry our cordon."""


@dataclass(frozen=True)
class Roster:
    """What has changed in the scheduler's list of nodes."""

    nodes: dict[str, Allocation | None] = field(default_factory=dict)
    """By the engine's names. None for a node that is not listed."""
    unwatched: list[str] = field(default_factory=list)
    """Nodes that have had GPUs to offer for a while, and that the engine has never heard of."""


@dataclass(frozen=True)
class Labels:
    """What has changed in the labels that the scheduler has for its nodes."""

    nodes: dict[str, dict[str, str] | None] = field(default_factory=dict)
    """By the scheduler's names. None for a node that it no longer lists."""
    unlisted: list[str] = field(default_factory=list)
    """Nodes whose events wait for their labels, and that the scheduler does not have."""


@dataclass(frozen=True)
class Ran:
    node: str
    step: str
    """Its key."""
    error: str | None


@dataclass(frozen=True)
class Delivered:
    notices: list[str]
    thread: str | None = None
    actions: dict[str, str | None] = field(default_factory=dict)
    """What the message said had been done, for each notice."""
    told: dict[str, Told | None] = field(default_factory=dict)
    """What the receiver now knows of each fault and outbreak, by `told_key`. None if it has heard the end."""
    folded: bool = False
    """They took no new message."""
    refused: bool = False
    """The receiver will never take this message, so it is dropped."""


@dataclass(frozen=True)
class Undeliverable:
    receiver: str
    error: str
    retrying: bool


@dataclass(frozen=True)
class OwnersFound:
    notice: str
    jobs: dict[str, list[str]]
    """The names of the jobs, for each address."""
    requeued: frozenset[str] = frozenset()
    holders: tuple[Owner, ...] = ()
    """Instead of `jobs`, for a notice that named no process: the jobs to which the scheduler has given its GPU."""


@dataclass(frozen=True)
class Described:
    hardware: dict[str, Hardware]
    """By the id of a fault."""


@dataclass(frozen=True)
class Recorded:
    faults: list[str]


@dataclass(frozen=True)
class Published:
    events: list[str]


@dataclass(frozen=True)
class Heartbeats:
    heard: dict[str, dict[str, str]] = field(default_factory=dict)
    """The labels of each node that is new, or was silent."""
    silent: dict[str, float] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    """Why the bus refuses the events of those silent nodes whose heartbeats do come."""
    ahead: list[str] = field(default_factory=list)
    """Nodes whose heartbeats speak of events that the engine has not read."""
    watching: list[str] = field(default_factory=list)
    """Nodes at the end of a probation whose agents can see their GPUs right now."""


@dataclass(frozen=True)
class Noticed:
    """Something that a worker found out, to be published as a decision and tried on the rules."""

    finding: EventData


FromScheduler = Done | Draining | Failed | Surveyed | Roster | Labels
FromReceiver = Delivered | Undeliverable | OwnersFound
Outcome = FromScheduler | FromReceiver | Ran | Described | Recorded | Published | Heartbeats | Noticed
Input = Event | Tick | Outcome
