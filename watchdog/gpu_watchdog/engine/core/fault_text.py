"""Sums up a fault in words: its cause, its symptoms, one next step and how it ends. Messages and views share this."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from gpu_watchdog.engine.core import remedy_text
from gpu_watchdog.engine.core.status_text import CORDONED, how_it_ends, service_word
from gpu_watchdog.model.faults import Fault, Symptom, account, remaining, strongest, worst_severity
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.model.state import Ladder, Match, NodeState, State
from gpu_watchdog.model.text import plural

WAIT = "Nothing for now. The fault has gone, and the watchdog is making sure that it stays away."
NETWORK = "Check the switch or the subnet manager that the nodes in this outage share."
BECAUSE = "; likely cause: "


class Summary:
    """Of all a fault's symptoms, or only of those given. It is lazy, since an outbreak needs little of each."""

    def __init__(self, state: State, fault: Fault, symptoms: Sequence[Symptom] | None = None) -> None:
        self._state, self._fault, self._symptoms = state, fault, symptoms or fault.symptoms
        self._node = state.nodes.get(fault.node) or NodeState()
        self._remaining = remaining(self._symptoms)
        self._present = self._remaining or self._symptoms
        self.is_over = not self._remaining
        self.severity = worst_severity(self._present)
        self.opened = min(each.opened for each in self._symptoms)
        self.takes_node_out = any(each.takes_node_out for each in self._remaining)

    @cached_property
    def _account(self) -> list[Symptom]:
        return account(self._symptoms, self._present)

    @property
    def cause(self) -> Symptom:
        return self._account[0]

    @property
    def message(self) -> str:
        return _line([each for each in self._account if _topic(each) == _topic(self.cause)])

    @property
    def symptoms(self) -> list[str]:
        """The others, one line for each rule and kind."""
        return _lines(each for each in self._account if _topic(each) != _topic(self.cause))

    @property
    def owners(self) -> list[Owner]:
        return list({owner.pid: owner for each in self._present for owner in each.owners}.values())

    @property
    def service(self) -> str | None:
        """What became of the cordon that it asks for."""
        return service_word(self._node) if self.takes_node_out else None

    @property
    def takes_jobs(self) -> bool:
        """It is a failure of the machine, and the node is in service all the same."""
        is_failure = any(each.is_failure and not each.one_off and each.role != "apart" for each in self._remaining)
        return is_failure and service_word(self._node) not in (*CORDONED, "not in the scheduler")

    @cached_property
    def matches(self) -> list[Match]:
        ours = {each.incident for each in self._present}
        return [each for each in self._node.matches if each.in_incident and self._incident(each) in ours]

    def _incident(self, match: Match) -> str:
        return self._state.incidents[match.group].id

    @cached_property
    def step(self) -> Symptom | None:
        """The symptom whose next step to take. None if there is nothing to do but wait."""
        active = {self._incident(each) for each in self.matches if each.stage == "active" or each.check_failed}
        ours = [each for each in self._present if each.takes_node_out or not self.takes_node_out]
        to_cure = [each for each in ours if each.incident in active or each.one_off]
        # A node with no jobs cools down even if its fan is dead, so a person's work is still to do.
        to_cure = to_cure or [each for each in ours if each.need == "inspect" and not self._fault.outage]
        step = strongest(to_cure) if to_cure else None
        shared = (self._incident(each) for each in self.matches if each.outage == "confirmed")
        return step.model_copy(update={"next_step": NETWORK}) if step and step.incident in shared else step

    @property
    def ladder(self) -> Ladder | None:
        ladder = self._node.ladder
        return ladder if ladder and self.takes_node_out and self._fault.id in ladder.faults else None

    @property
    def needs_person(self) -> bool:
        return self.ladder is not None and self.ladder.stage == "exhausted"

    @property
    def next_step(self) -> str | None:
        ladder = self.ladder if self._fault.mending else None
        if ladder and not ladder.hindered and (self.step or ladder.is_busy or ladder.keeps_incidents):
            return remedy_text.MENDING
        if self.step and self.needs_person and any(each.outcome != "verified" for each in self._fault.attempts[-1:]):
            return f"{remedy_text.REPAIR} {self._fault.node}"
        return self.step.next_step if self.step else WAIT

    def ends(self, now: float) -> str:
        return how_it_ends([each for each in self.matches if each.policy.takes_node_out] or self.matches, now)


def step_for_outbreak(step: str | None) -> str | None:
    """`step` is that of one node."""
    if step in (None, WAIT, NETWORK):
        return step
    return f"Look for a cause that these nodes share. If there is none: {step}"


def _topic(symptom: Symptom) -> tuple[str, str]:
    return symptom.rule, symptom.kind


def _lines(symptoms: Iterable[Symptom]) -> list[str]:
    by_topic = defaultdict(list)
    for symptom in symptoms:
        by_topic[_topic(symptom)].append(symptom)
    return [_line(same) for same in by_topic.values()]


def _line(same: list[Symptom]) -> str:
    first = same[0]
    others = len({slot for each in same for slot in each.slots}) - 1
    part = f"other {first.component.kind if first.component else 'GPU'}"
    message, because, cause = first.message.partition(BECAUSE)
    return f"{message} (and {plural(others, part)}){because}{cause}" if others > 0 else first.message
