"""What every bus provides. tests/bus/test_contract.py checks both backends."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.model.events.base import MAX_EVENT_BYTES, Event
from gpu_watchdog.model.events.catalog import channel_of
from gpu_watchdog.model.subjects import subject_for

FORMAT = 1
"""The layout of the log and buckets. Records carry versions of their own."""

DUPLICATE_WINDOW = 120.0
IDLE_SECONDS = 0.5
BATCH = 500

AFRESH = "see 'Starting afresh' in docs/how-to/operate.md"


Bucket = Literal["reports", "heartbeats", "requests", "engine", "allocations", "faults", "members"]

FAULTS_KEPT = 800 * 86_400.0
"""A little over two years, so that a year can be compared with the year before."""

LARGEST_RECORD: dict[Bucket, int] = {"reports": 1024 * 1024, "heartbeats": MAX_EVENT_BYTES}
"""In bytes, for the buckets that nodes write."""


class BusError(Exception):
    """The bus cannot be used right now. The text says why, and holds no secret. A write may still have happened."""


class UnreachableError(BusError):
    """No connection could be made."""


class DeniedError(BusError):
    """The server's permissions do not allow it."""


class TooLargeError(BusError):
    """The message is refused for its size, which no retry can fix."""


class DamagedError(BusError):
    """What is stored cannot be read."""


class NewerFormatError(BusError):
    """A newer gpu-watchdog wrote what is stored."""


class UnwritableError(BusError):
    """The embedded bus's disk is full or broken."""


class ConflictError(BusError):
    """A record's revision was not the expected one."""


# Not frozen, like `Record`: that takes three times as long to build, and a reader builds one for each message.
@dataclass(slots=True)
class Entry:
    position: int
    subject: str
    payload: bytes
    time: float
    other_bytes: int = 0
    """What else is stored for it: headers, and a payload that was not asked for."""


@dataclass(frozen=True, slots=True)
class Batch:
    entries: list[Entry]
    at_end: bool


@dataclass(slots=True)
class Record:
    value: bytes
    revision: int
    time: float


Changes = dict[str, Record | None]
"""By key. None is for a record that is gone, or empty."""


@dataclass
class Cursor:
    """What a reader has of a bucket. The bus keeps it up to date."""

    identity: str = ""
    connection: object = None
    position: int = 0
    known: dict[str, float] = field(default_factory=dict)
    """When each of its records was stored, by key."""


@dataclass(frozen=True, slots=True)
class LogInfo:
    identity: str
    """Changes when the log is created anew, which makes remembered positions invalid."""
    last: int


class Bus(Protocol):
    """An ordered, durable log, and keyed records.

    It connects on first use and again after a failure. No call waits for an absent bus: each raises BusError within
    seconds. Subjects are given without the fleet's prefix. Times are the bus's own, in seconds since the epoch.
    """

    async def prepare(self) -> None:
        """Create the log, then the buckets, or bring their settings up to date. Only the engine has the rights."""

    async def append(self, subject: str, payload: bytes, message_id: str) -> None:
        """Return once the entry is stored. An id repeated within DUPLICATE_WINDOW is stored once."""

    async def info(self) -> LogInfo: ...

    def read(self, after: int = 0, node: str | None = None, payloads: bool = True) -> AsyncGenerator[Batch]:
        """Every entry past the position `after`, in order and without gaps, for as long as it is iterated.

        On a quiet log an empty batch comes every IDLE_SECONDS or so, as proof that the bus is there.
        """

    async def position_before(self, moment: float) -> int:
        """Every entry past this position was stored at that time or later, and no other was."""

    async def delete(self, positions: Sequence[int]) -> None:
        """Remove these entries, if they are still there. Only the engine has the right."""

    async def put(self, bucket: Bucket, key: str, value: bytes, expect: int | None = None) -> int:
        """Store a record and return its revision. With `expect`, only if that is its revision now (0: absent)."""

    async def get(self, bucket: Bucket, key: str) -> Record | None: ...

    async def records(self, bucket: Bucket) -> dict[str, Record]:
        """All of a bucket. A record that is not rewritten expires: see `lifetime`."""

    def changes(self, bucket: Bucket, cursor: Cursor) -> AsyncGenerator[Changes]:
        """What a reader lacks of the bucket as it is now, in parts. After a failure it can go on with that cursor."""

    async def keys(self, bucket: Bucket) -> list[str]:
        """Empty if no engine has created the bucket. A key may be listed whose record was deleted by hand."""

    async def close(self) -> None: ...


def lifetime(bucket: Bucket, retention: float) -> float | None:
    """For how many seconds a record is kept after it was last written. None is for ever."""
    return None if bucket in ("engine", "members") else FAULTS_KEPT if bucket == "faults" else retention


async def publish(bus: Bus, event: Event) -> None:
    subject = subject_for(channel_of(event.type), event.node, event.type)
    await bus.append(subject, event.model_dump_json().encode(), event.id)


def open_bus(settings: Settings, node: str | None = None, *, may_join: bool = False) -> Bus:
    """With a `node` it has that agent's login, and its replies come to an inbox that the server grants to it alone."""
    if settings.bus.url:
        from gpu_watchdog.bus.jetstream import JetStreamBus
        from gpu_watchdog.bus.node_login import NodeLogin

        join = settings.agent.join
        login = NodeLogin(join, node, settings.state_dir, may_join) if node and join else None
        return JetStreamBus(settings.bus, node, login)
    from gpu_watchdog.bus.sqlite import SqliteBus

    return SqliteBus(settings.state_dir, settings.bus.retention)
