"""Groups incidents into faults, and faults into outbreaks. Every view and every message uses this one grouping.

A *symptom* is one incident on one node. A *fault* is the symptoms of a node that belong together: Xid 79, the lost GPU,
and the NVLinks that went down with it. An *outbreak* is many nodes that have the same kind of fault at once.

The models are part of the engine's stored state.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from pydantic import Field

from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.base import SEVERITIES, Blame, Need, Role, Severity
from gpu_watchdog.model.labels import has, pairs_of
from gpu_watchdog.model.remedies import Attempt
from gpu_watchdog.model.snapshot import Component, Gpu, Owner

TOGETHER = 300.0
"""Symptoms on different cards can belong together only if they began within this many seconds."""
SAME_FAILURE = 60.0
"""The same for failures of different kinds on one card. A later one is news, whatever led to it."""
WAVE_GAP, WAVE_LENGTH = 120.0, 900.0
"""Faults of one kind are a wave while each follows the last within the gap, up to the length."""
MANY = 5
"""A wave of this many nodes is an outbreak."""

_ROLES, _NEEDS = get_args(Role), get_args(Need)
_EFFECTS = ("effect", "aftermath")


class Symptom(Model):
    incident: str
    rule: str
    severity: Severity
    takes_node_out: bool = False
    one_off: bool = False
    kind: str
    role: Role
    need: Need
    next_step: str | None = None
    event_type: str
    message: str
    gpu: Gpu | None = None
    earlier_cards: list[str] = Field([], description="The UUIDs of the cards that had it in that slot before `gpu`")
    component: Component | None = None
    slots: list[str] = Field([], description="Every GPU or component on which it has shown")
    owners: list[Owner] = []
    blame: Blame = "unknown"
    began: float = Field(description="The time of its event, which a rule's `for` puts before `opened`")
    seen: float = Field(description="The time of its latest event")
    opened: float
    ended: float | None = Field(None, description="When its incident ended on this node")
    overruled: bool = Field(False, description="It ended with no sign of a cure, as by `release` or `forget`")
    settles: float | None = Field(
        None, description="Until then it may come back, and people are not told that it ended"
    )
    notified: list[str] = Field([], description="The receivers that its rule notifies")

    @property
    def is_failure(self) -> bool:
        return self.takes_node_out or self.severity == "critical"

    @property
    def is_over(self) -> bool:
        return self.ended is not None and self.settles is None

    @property
    def strength(self) -> tuple[bool, bool, int]:
        """Of its next step. What keeps the node out must be cured first."""
        return self.takes_node_out, not self.one_off, _NEEDS.index(self.need)

    @property
    def depth(self) -> tuple[bool, bool, int, float]:
        """The least is the nearest to the cause."""
        return not self.is_failure, self.one_off, _ROLES.index(self.role), self.began


class Hardware(Model):
    """The node as it was when its fault began."""

    gpus: int
    sku: str | None = None
    driver: str | None = None


class Fault(Model):
    id: str
    node: str
    labels: dict[str, str] = {}
    symptoms: list[Symptom]
    drill: bool = False
    waves: list[str] = Field([], description="Each is a kind that its cause has had, and the first fault of that kind")
    quiet: float = Field(0, description="It has come back, so it must stay away for this long to be over")
    hardware: Hardware | None = None
    attempts: list[Attempt] = Field([], description="The remedies that were carried out")
    one_of_many: bool = Field(False, description="Its wave has been as large as an outbreak")
    outage: str | None = Field(None, description="Its wave, once that has been taken for a fault of the network")
    mending: bool = Field(False, description="The watchdog is mending it, or has, so it needs no page")

    @property
    def cause(self) -> Symptom:
        return cause_of(self.symptoms)

    @property
    def wave(self) -> str | None:
        return self.waves[-1] if self.waves else None

    @property
    def remaining(self) -> list[Symptom]:
        return remaining(self.symptoms)


def remaining(symptoms: Sequence[Symptom]) -> list[Symptom]:
    """Those that are not over. A single event does not prolong a fault that has had lasting symptoms."""
    left = [each for each in symptoms if not each.is_over]
    return left if any(not each.one_off for each in left) or all(each.one_off for each in symptoms) else []


def cause_of(symptoms: Iterable[Symptom]) -> Symptom:
    return min(symptoms, key=lambda symptom: symptom.depth)


def strongest(symptoms: Iterable[Symptom]) -> Symptom:
    """The one whose next step to take. Of equals, the nearest to the cause."""
    return max(sorted(symptoms, key=lambda symptom: symptom.depth), key=lambda symptom: symptom.strength)


def worst_severity(symptoms: Iterable[Symptom]) -> Severity:
    return max((symptom.severity for symptom in symptoms), key=SEVERITIES.index)


def account(symptoms: Sequence[Symptom], present: Sequence[Symptom]) -> list[Symptom]:
    """The cause, and then the others of those that are `present`.

    A cause that has ended is still named while a failure that it caused lasts.
    """
    cause = cause_of(symptoms if any(each.is_failure for each in present) else present)
    # Of several parts with the same symptom, one that still has it.
    alike = [each for each in present if (each.rule, each.kind) == (cause.rule, cause.kind)]
    cause = cause_of(alike or [cause])
    return [cause, *sorted((each for each in present if each is not cause), key=lambda symptom: symptom.depth)]


def fault_for(new: Symptom, faults: Iterable[Fault]) -> Fault | None:
    """Which of its node's faults a symptom belongs to. A failure is preferred, and then the latest."""
    fitting = [fault for fault in faults if _belongs(new, fault)]
    return max(fitting, key=lambda fault: (fault.cause.is_failure, fault.cause.began), default=None)


def _belongs(new: Symptom, fault: Fault) -> bool:
    present = fault.remaining
    is_failing = any(each.is_failure for each in present)
    if not present or (new.is_failure and not is_failing and fault.cause.is_failure):
        # The failure is over, and only a warning lingers. This is the next failure.
        return False
    if new.one_off and not any(not each.one_off and _is_as_severe(each, new) for each in present):
        # It is news, and nothing else would tell of it.
        return False
    # An effect shows on every card, so it does not tie their faults together.
    anchors = [each for each in fault.symptoms if each.role not in _EFFECTS] or fault.symptoms
    alike = (each for each in present if each.kind == new.kind)
    return any(_are_related(new, each, is_failing) for each in (*anchors, *alike))


def _are_related(new: Symptom, old: Symptom, is_failing: bool) -> bool:
    same_part = new.slots[:1] == old.slots[:1] or not set(new.slots).isdisjoint(old.slots)
    at_once = abs(new.began - old.began) <= TOGETHER
    if new.kind == old.kind:
        return same_part or at_once
    if "apart" in (new.role, old.role):
        return False
    if same_part and new.slots:
        if new.is_failure and is_failing and new.role not in _EFFECTS and old.role not in _EFFECTS:
            return old.began - SAME_FAILURE <= new.began <= old.seen + SAME_FAILURE
        return is_failing or (at_once and new.is_failure)
    if new.role == "aftermath" and is_failing:
        return True
    return at_once and ((new.role in _EFFECTS and is_failing) or (old.role in _EFFECTS and new.is_failure))


def _is_as_severe(one: Symptom, other: Symptom) -> bool:
    return SEVERITIES.index(one.severity) >= SEVERITIES.index(other.severity)


def kind_of(wave: str) -> str:
    return wave.rpartition(" ")[0]


def waves(faults: Iterable[Fault]) -> dict[str, list[Fault]]:
    """A fault that is in none stands for itself."""
    found = defaultdict(list)
    for fault in faults:
        found[fault.wave or fault.id].append(fault)
    return found


def is_outbreak(faults: Iterable[Fault]) -> bool:
    return len({fault.node for fault in faults}) >= MANY


def scope_of(faults: Iterable[Fault], fleet: Iterable[Mapping[str, str]]) -> str:
    """Such as `20 of 24 nodes with rack=r1`: the narrowest label that most of them have. `fleet` is each node's."""
    nodes = {fault.node: fault.labels for fault in faults}
    counts = Counter(pair for labels in nodes.values() for pair in pairs_of(labels))
    sizes = {pair: 0 for pair, count in counts.items() if count >= 0.75 * len(nodes)}
    total = 0
    for labels in fleet:
        total += 1
        for name, value in sizes:
            sizes[name, value] += has(labels, name, value)
    if not sizes:
        return f"{len(nodes):,} of the fleet's {max(total, len(nodes)):,} nodes"
    name, value = pair = min(sizes, key=lambda each: (sizes[each], "rack" not in each[0], each))
    others = f", and {len(nodes) - counts[pair]:,} elsewhere" if counts[pair] < len(nodes) else ""
    return f"{counts[pair]:,} of {max(sizes[pair], counts[pair]):,} nodes with {name}={value}{others}"


class FaultRecord(Model):
    """What `report` needs of a fault. For a failure, the times are those of the symptoms that made it one."""

    id: str
    node: str
    labels: dict[str, str] = Field(default_factory=dict)
    kind: str
    rule: str
    failure: bool = Field(description="It was critical, or called for the node to be taken out. If not, a warning")
    takes_node_out: bool = False
    one_off: bool = Field(False, description="It ended once it was notified, so its length is not that of a repair")
    overruled: bool = Field(False, description="It ended with no sign of a cure, so the same holds")
    start: float
    end: float | None = Field(None, description="None while it lasts")
    cards: list[str] = Field(
        default_factory=list, description="The UUIDs, or else the slots, of the GPUs that had its cause"
    )
    components: dict[str, str] = Field(
        default_factory=dict, description="The same for components: the label of each, by its slot"
    )
    outage: str | None = Field(None, description="The same for all the nodes that one fault of the network cut off")
    sku: str | None = Field(None, description="Of the GPU that had its cause")
    hardware: Hardware | None = None
    tried: list[str] = Field(default_factory=list, description="The steps of the ladder that were carried out")
    cured_by: str | None = Field(None, description="The last of them, if it was verified and the fault stayed away")


def record_of(fault: Fault) -> FaultRecord | None:
    """None for what is no fault of the machine: a drill, a hold, or the watchdog's own trouble."""
    cause = fault.cause
    if (
        fault.drill
        or cause.role == "apart"
        or not (cause.is_failure or (cause.severity != "info" and not cause.one_off))
    ):
        return None
    out = [each for each in fault.symptoms if each.takes_node_out]
    counted = out or [each for each in fault.symptoms if each.is_failure] or fault.symptoms
    ends = [each.ended for each in counted if each.ended is not None]
    is_over, last = len(ends) == len(counted), next(reversed(fault.attempts), None)
    causes = [each for each in counted if each is cause or each.role not in _EFFECTS]
    gpus = (each.gpu for each in causes if each.gpu)
    cards = [card for each in causes for card in each.earlier_cards]
    cards += {gpu.pci or gpu.uuid: name for gpu in gpus if (name := gpu.uuid or gpu.pci)}.values()
    parts = [each for each in counted if each.component and (each.kind, each.role) == (cause.kind, cause.role)]
    labels = {each.component.slot: each.component.label() for each in parts if each.component}
    return FaultRecord(
        id=fault.id,
        node=fault.node,
        labels=fault.labels,
        kind=cause.kind[:200],
        rule=cause.rule,
        failure=cause.is_failure,
        takes_node_out=bool(out),
        one_off=all(each.one_off for each in counted),
        overruled=any(each.overruled for each in counted),
        start=min(each.opened for each in counted),
        end=max(ends) if is_over else None,
        cards=list(dict.fromkeys(card[:200] for card in cards)),
        components={slot[:200]: labels.get(slot, slot)[:200] for each in parts for slot in each.slots},
        outage=fault.outage if kind_of(fault.outage or "") == cause.kind else None,
        sku=cause.gpu.sku[:200] if cause.gpu and cause.gpu.sku else None,
        hardware=fault.hardware,
        tried=[each.step for each in fault.attempts],
        cured_by=last.step if last and last.outcome == "verified" and is_over else None,
    )
