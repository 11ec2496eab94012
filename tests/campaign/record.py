"""What was injected and what was observed: all that the checker gets. Times are by the campaign's own clock."""

from copy import copy
from dataclasses import dataclass, field

JUMP = 3600
"""Clocks jump by multiples of this, so the true time of an event can be told from its stamp."""
STEPS = ("reset_gpu", "reboot", "power-cycle")


@dataclass
class Change:
    """Something done to a GPU. `series` is `lost`, `hot` or `worn`, which come and go, or `xid`, with a new `code`."""

    node: str
    series: str
    time: float
    faulty: bool = True
    code: int | None = None


@dataclass
class Act:
    """One of the STEPS, as the machine underwent it."""

    node: str
    step: str
    time: float
    had_job: bool = False


@dataclass
class Job:
    node: str
    start: float
    end: float | None = None
    lost_its_node: bool = False


@dataclass
class Loss:
    """Destroyed storage: an `agent`'s on one node, the event `stream`, or the whole `bus`."""

    what: str
    start: float
    end: float
    node: str | None = None


@dataclass
class Stored:
    """A message found on the stream."""

    event: dict
    time: float


@dataclass
class Flip:
    """A node was taken out of service or put back, as the scheduler says."""

    node: str
    unschedulable: bool
    version: str
    time: float


@dataclass
class Rest:
    """The engine's stored state while no failure is under way."""

    incidents: set[tuple[str, str]]
    """Node and rule."""
    unfinished: list[str]
    out: set[str]
    """As the scheduler lists them."""
    given_up: set[str] = field(default_factory=set)
    """The nodes that remediation has left to a person."""


@dataclass
class Record:
    budget: int
    at_once: int = 1
    changes: list[Change] = field(default_factory=list)
    failures: list[tuple[str, str, float]] = field(default_factory=list)
    """Kind, target and time."""
    misses: list[str] = field(default_factory=list)
    """The kinds of those `failures` that waited for a request to spoil, and met none."""
    losses: list[Loss] = field(default_factory=list)
    admin_writes: set[str] = field(default_factory=set)
    """The resource versions that the administrator's own writes made."""
    overrulings: list[tuple[str, float]] = field(default_factory=list)
    """The node, and when the administrator who had lifted a cordon of the watchdog's was done with it."""
    races: list[tuple[str, float]] = field(default_factory=list)
    """The node, and when an engine wrote to Slurm on the strength of a read from before the administrator's write."""
    deletions: list[tuple[str, float]] = field(default_factory=list)
    """The node, and when the scheduler had deleted it, along with its cordon and its jobs."""
    acts: list[Act] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    stream: list[Stored] = field(default_factory=list)
    flips: list[Flip] = field(default_factory=list)
    slack: list[str] = field(default_factory=list)
    terms: int = 0
    crashes: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    """What the daemons were given, and must keep to themselves."""
    leaks: list[str] = field(default_factory=list)
    """The processes that logged one."""
    rest: Rest | None = None

    def snapshot(self):
        return Record(**{name: copy(value) for name, value in vars(self).items()})
