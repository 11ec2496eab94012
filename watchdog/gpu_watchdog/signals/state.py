"""The signals' state between polls. It is stored, so a restart repeats nothing and misses nothing."""

import secrets

from pydantic import Field

from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.base import Event, PastEvent
from gpu_watchdog.model.snapshot import Component, Gpu, MigInstance, Owner, Sharing


class Counter(Model):
    seen: int
    unsent: int = 0
    rising_since: float = 0
    spent_until: float = 0
    """Rate limit: each event moves this a minute later."""


class PcieHistory(Model):
    """The widths that a slot has shown. It outlasts reboots."""

    widest: int = 0
    expected: int | None = None
    """`agent.expected.pcie_width`, as it last was."""
    idle: dict[str, int] = {}
    """The widest that it has held at idle, in each power state."""
    retrained: bool = False
    """Whether the GPU has been rebooted or reset since its link last narrowed."""
    idle_since: float | None = Field(0, exclude=True)
    """None while the GPU has work. This and `steady` change often, and are not worth storing."""
    steady: tuple[str, int, int] | None = Field(None, exclude=True)
    """An idle state and width that are being learnt, and for how many polls they have held."""


class Uptime(Model):
    """The last readings of what a GPU keeps only until it is reset."""

    driver_binding: int | None = None
    driver_version: str | None = None
    energy_joules: int | None = None
    corrected: int | None = None
    uncorrected: int | None = None
    wants_reset: bool = False
    repairs_pending: list[str] = []
    reset_by_agent: bool = False
    """Set from a reset until the next reading."""


class Streak(Model):
    """Evidence that a condition should open or close, where only some polls give any."""

    polls: int = 0
    unknown: int = 0
    """Polls in a row that gave none."""
    seen_at: float
    """When the problem last showed."""


class Tracked(Model):
    """What `flips` and `rise` keep for a GPU or a component. A boot ends it."""

    counters: dict[str, Counter] = {}
    doubts: dict[str, int] = {}
    """For how many polls in a row each condition has differed from its recorded state."""


class Slot(Tracked):
    """The last that was known of the card in one PCI slot."""

    gpu: Gpu
    resource: str | None = None
    memory_bytes: int | None = None
    on_bus: bool = False
    sharing: Sharing | None = None
    mig_instances: list[MigInstance] = []
    driver_version: str | None = None
    vbios_version: str | None = None
    owners: list[Owner] = []
    idle_since: float | None = None
    pcie: PcieHistory = PcieHistory()
    nvlinks_seen_up: list[int] = []
    nvlinks_of_siblings: int = 0
    nvlinks_expected: int | None = None
    """`agent.expected.nvlinks`, as it last was."""
    uptime: Uptime | None = None
    """None until the first reading of this boot."""
    reset_at: float | None = None
    """Set while its links may still be training after a reset."""
    streaks: dict[str, Streak] = Field({}, exclude=True)
    """By condition. Unlike `doubts`, a healthy GPU may often have one, so they cost no write and delay no release."""


class Part(Tracked):
    """A component that is watched."""

    component: Component
    best: dict[str, float] = {}
    """The highest that each of its figures has been. It outlasts reboots."""


class Topic(Model):
    parts: dict[str, Part] = {}
    """By slot."""
    expected: int | None = None
    """How many of them `agent.expected` last asked for."""


class DiffState(Model):
    agent_id: str = Field(default_factory=lambda: secrets.token_hex(8))
    sequence: int = 0
    recent: dict[str, PastEvent] = {}
    """The latest of each kind of one-off event in this boot, oldest first."""
    boot_id: str | None = None
    looked_at: float | None = None
    skus: list[str] = []
    gpu_count: int | None = None
    """The most GPUs that the node has shown at one time. None in a state that has yet to be upgraded."""
    slots: dict[str, Slot] = {}
    topics: dict[str, Topic] = {}
    """Those that have components."""
    conditions: dict[str, Event] = {}
