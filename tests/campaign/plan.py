"""Turns a seed into a timetable of failures. The timetable repeats exactly; how the processes interleave does not."""

import random
from dataclasses import dataclass

from campaign.failures import KINDS

LONG_OUTAGE = "long outage of agent"
# Each comes once in a round at most: they take long, or excuse the checker from much.
_RARE = (LONG_OUTAGE, "wipe stream", "wipe bus", "kill cluster")
_CHURN = ("replace machine", "replace node", "delete and register node")
_DAMAGED_BUS = "damage bus of machine"
ON_NATS = tuple(kind for kind in KINDS if kind not in (*_CHURN, _DAMAGED_BUS))
# A jump of this machine's clock would be one of the bus's too.
_ON_ONE_MACHINE = ("kill agent", "freeze agent", "full disk of agent", "full disk and kill of agent", _DAMAGED_BUS)
_ON_ONE_MACHINE += ("damage state of agent", *(kind for kind in KINDS if kind.endswith(("scheduler", "slack"))))
# A step that fails takes 40 s, and the nodes take turns.
# The engine waits 17 minutes for the answer to a reset, and an agent that has lost its state gives none.
_MENDING = {"series": ("worn",), "budget": 3, "at_once": 2, "patience": 1500}

SITES = {
    "kubernetes": {},
    "slurm": {"scheduler": "slurm", "nodes": 4},
    "churn": {"kinds": ON_NATS + 2 * _CHURN},
    "remedies": _MENDING | {"kinds": ON_NATS + _CHURN},
    "slurm-remedies": _MENDING | {"scheduler": "slurm", "nodes": 4},
    "embedded": {"embedded": True, "nodes": 1, "budget": 1, "kinds": _ON_ONE_MACHINE},
    "upgrade": {"upgrades": True},
}
"""What each kind of site changes in a `Plan`."""


@dataclass(frozen=True)
class Step:
    at: float
    kind: str
    seconds: float
    pick: int
    """Chooses the target, and the variant."""


@dataclass(frozen=True)
class Plan:
    seed: int
    rounds: int
    seconds: float
    failures: int
    """Both for each round."""
    window: float
    """The stream's duplicate window."""
    kinds: tuple[str, ...] = ON_NATS
    series: tuple[str, ...] = ("lost", "hot")
    """The lasting faults. Remedies cure `worn`."""
    scheduler: str = "kubernetes"
    embedded: bool = False
    upgrades: bool = False
    """It starts on the first release, and is upgraded halfway through the first round."""
    at_once: int = 1
    nodes: int = 5
    budget: int = 2
    longest: float = 6
    patience: float = 180
    """How long the fleet may take to settle."""

    @property
    def mends(self):
        return "worn" in self.series

    @property
    def grows(self):
        """Where machines are replaced, one more node also joins in each round."""
        return "replace node" in self.kinds

    @property
    def node_labels(self):
        """The first release refuses the setting."""
        return ["pool"] if self.scheduler == "kubernetes" and not self.upgrades else []

    def random(self, *purpose):
        return random.Random(repr((self.seed, *purpose)))

    def steps(self, number):
        """Every kind comes up before any comes again."""
        chance, kinds = self.random("round", number), []
        while len(kinds) < self.failures:
            deck = [kind for kind in self.kinds if not (kind in _RARE and kind in kinds)]
            kinds += chance.sample(deck, len(deck))
        return [
            Step(
                at=0 if kind == LONG_OUTAGE else chance.uniform(0, self.seconds),
                kind=kind,
                seconds=self.longest if kind == LONG_OUTAGE else chance.uniform(0.5, self.longest),
                pick=chance.randrange(2**16),
            )
            for kind in kinds[: self.failures]
        ]
