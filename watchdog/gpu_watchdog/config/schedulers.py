"""The `engine.scheduler` and `engine.commands` sections. Each kind's own keys are in its package in `schedulers/`."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from gpu_watchdog.config.section import ByKind, Section, as_list
from gpu_watchdog.model.actions import Allocations, Scheduler
from gpu_watchdog.model.text import PositiveDuration

KINDS = ("kubernetes", "slurm")


def _pattern(text: str) -> str:
    if not re.fullmatch(r"[^\s,=]{1,317}", text):
        raise ValueError(f'"{text}" is not a name or a pattern for labels; write a list, such as [pool, zone]')
    return text


_Patterns = Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], BeforeValidator(as_list)]


class NodeNames(Section):
    """From an agent's node name to the scheduler's."""

    short: bool = False
    suffix: str = ""
    map: dict[str, str] = Field(default_factory=dict)

    def of(self, node: str) -> str:
        name = node.partition(".")[0] if self.short else node
        return self.map.get(node) or name.removesuffix(self.suffix) + self.suffix

    def inverse(self, theirs: str) -> str | None:
        """A name that stands for the scheduler's, if any does."""
        return next((name for name in (theirs, *self.map) if self.of(name) == theirs), None)


class SchedulerSettings(Section):
    connects_with: ClassVar[str]
    """What to check if the scheduler cannot be reached."""
    reboots: ClassVar[bool] = False
    """Whether a reboot goes through the scheduler, and not through the node's agent."""

    kind: str
    node_names: NodeNames = NodeNames()
    node_labels: _Patterns = ()

    @property
    def requeues(self) -> bool:
        return False

    def open(self, fleet: str) -> Scheduler:
        """Checks local files and programs, raising ConfigError, but contacts no server.

        `fleet` is part of our mark, so that two fleets on one cluster see each other's cordons as foreign.
        """
        raise NotImplementedError

    def open_allocations(self, scheduler: Scheduler | None = None) -> Allocations:
        """It may pass what it reads on to a `scheduler` from `open`, to spare that a read of its own."""
        raise NotImplementedError


AnyScheduler = Annotated[SchedulerSettings, ByKind("schedulers", KINDS)]


class CommandSettings(Section):
    argv: list[str] = Field(min_length=1)
    timeout: PositiveDuration = 60.0
