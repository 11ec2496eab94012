"""The context of the step: the state, the indexes derived from it, the timers and the time."""

import heapq
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Literal

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.remediation import RemediationSettings
from gpu_watchdog.config.schedulers import NodeNames
from gpu_watchdog.engine.core.budget import Budget
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.faults import WAVE_GAP, Fault
from gpu_watchdog.model.labels import merged, picked
from gpu_watchdog.model.state import Match, Memo, NodeState, State
from gpu_watchdog.model.subjects import FLEET

SURVEYED = "surveyed"
"""The key of a memo that is there once the scheduler has been surveyed."""
NODE_LABELS = "node labels"
"""The key of a memo: the patterns that the nodes' labels were merged by."""
_MAX_LABEL_BYTES = 64 * 1024


Kind = Literal["node", "incident", "fault", "tallies", "silences", "memos"]


def told_key(subject: str, receiver: str) -> str:
    return f"{subject}\n{receiver}"


def _discard(index: dict[str, dict[str, Fault]], key: str, fault: str) -> None:
    del index[key][fault]
    if not index[key]:
        del index[key]


class Timers:
    """Keeps only the earliest time for each key. The handler checks what is due, and sets the next."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, Kind, str]] = []
        self._earliest: dict[tuple[Kind, str], float] = {}

    def set(self, kind: Kind, key: str, due: float | None) -> None:
        if due is not None and due < self._earliest.get((kind, key), float("inf")):
            self._earliest[kind, key] = due
            heapq.heappush(self._heap, (due, kind, key))

    @property
    def next_due(self) -> float | None:
        return self._heap[0][0] if self._heap else None

    def pop(self, now: float) -> tuple[Kind, str] | None:
        while self._heap and self._heap[0][0] <= now:
            due, kind, key = heapq.heappop(self._heap)
            if self._earliest.get((kind, key)) == due:
                del self._earliest[kind, key]
                return kind, key
        return None


class World:
    def __init__(self, state: State, settings: EngineSettings, seed: str) -> None:
        self.state = state
        self.settings = settings
        self.now = 0.0
        self.timers = Timers()
        self.budget = Budget(settings)
        self.members: defaultdict[str, set[str]] = defaultdict(set)
        """The nodes that have a match in each group."""
        self.queues: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The notices for each receiver, oldest first."""
        self.notices_about: Counter[str | None] = Counter()
        """How many of them are about each fault."""
        self.waves: defaultdict[str, dict[str, Fault]] = defaultdict(dict)
        """With the faults that have moved on to another."""
        self.fault_of: dict[tuple[str, str], Fault] = {}
        """By node and open incident."""
        self._faults: defaultdict[str, dict[str, Fault]] = defaultdict(dict)
        self.sharing: dict[tuple[str, float], dict[str, None]] = {}
        """Nodes that may have a match with `shared_at`, by its event type and the WAVE_GAP in which that falls."""
        self.unsettled: dict[str, None] = {}
        """Nodes whose cordon or steps may no longer be what their incidents want."""
        self.finishing: set[str] = set()
        """Nodes that may have a match in the stage `served`."""
        self.mending: set[str] = set()
        """Nodes that are on a rung of the ladder."""
        self.turns: dict[str, float] = {}
        """Those that wait only for a place among them, and since when."""
        self.is_replay = False
        self.chain: frozenset[str] = frozenset()
        """The rules that led to what is being decided. None of them may match it, or they would loop."""
        self.decided: deque[tuple[Event, frozenset[str]]] = deque()
        self.lags: dict[str, tuple[float, float]] = {}
        """For each node whose events arrive late: by how much, and since when."""
        self._counted: set[str] = set()
        self._namesakes: defaultdict[str, list[str]] = defaultdict(list)
        self.names = settings.scheduler.node_names if settings.scheduler else NodeNames()
        self._maps_names = self.names != NodeNames()
        self.node_labels = settings.scheduler.node_labels if settings.scheduler else ()
        self.listed: dict[str, dict[str, str]] = {}
        """The labels of each node that the scheduler lists, by its name there, as far as this term has read them."""
        self.relabeled: dict[str, dict[str, str]] = {}
        """The previous labels of nodes whose incidents have yet to follow a change."""
        self.deferred_since: dict[str, float] = {}
        self.released: deque[Event] = deque()
        """Events that no longer wait for labels. Whoever drives the step gives them to it next."""
        self._seed = seed
        self._ids = 0
        self._index()

    @property
    def pretends(self) -> bool:
        """Whether cordons and drains are only recorded."""
        return self.settings.dry_run or self.settings.scheduler is None

    @property
    def remediation(self) -> RemediationSettings:
        """Only while it is on."""
        assert self.settings.remediation
        return self.settings.remediation

    @property
    def only_shows_remedies(self) -> bool:
        """A replay cannot know what a remedy would have cured."""
        return self.settings.dry_run or self.is_replay

    @property
    def has_new_node_labels(self) -> bool:
        memo = self.state.memos.get(NODE_LABELS)
        return " ".join(self.node_labels) != (memo.value if memo else "")

    def new_id(self) -> str:
        self._ids += 1
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._seed} {self._ids}"))

    def decide(self, data: EventData) -> Event:
        if node := self.state.nodes.get(data.node):
            data.labels = node.labels
        event = Event.of(data, self.now, self.new_id())
        self.state.unpublished.put(event.id, event)
        self.decided.append((event, self.chain))
        return event

    def enrol(self, name: str, labels: dict[str, str] | None) -> NodeState:
        """The node's record, for editing; created if absent. `labels` are its agent's."""
        nodes = self.state.nodes
        if name not in nodes:
            nodes.put(name, NodeState())
            self.index(name)
        node = nodes.edit(name)
        # Otherwise there is nothing to merge, and nothing new.
        if self.node_labels or node.scheduler_labels is not None or labels not in (None, node.labels):
            self.label(name, labels)
        return node

    def label(self, name: str, agents: dict[str, str] | None = None, schedulers: dict[str, str] | None = None) -> None:
        """The one place where a node's labels change. The record is edited only if they do."""
        node = self.state.nodes[name]
        # Labels are copied into every decision, which must fit on the bus.
        if agents is None or (agents != node.own_labels and len(str(agents).encode()) > _MAX_LABEL_BYTES):
            agents = node.own_labels
        if schedulers is None and self.node_labels:
            schedulers = self.listed.get(self.names.of(name), node.scheduler_labels)
        if (agents, schedulers) == (node.own_labels, node.scheduler_labels) and not self.has_new_node_labels:
            return
        self.state.nodes.edit(name)
        if schedulers is None:
            labels, node.agent_labels, node.scheduler_labels = agents, None, None
        else:
            node.agent_labels, node.scheduler_labels = agents, picked(self.node_labels, schedulers)
            labels = merged(self.node_labels, agents, node.scheduler_labels)
        if labels != node.labels:
            if node.matches or node.conditions or node.cordon:
                self.relabeled.setdefault(name, node.labels)
            self._count(name, False)
            node.labels = labels
            self.recount(name)
            self.unsettled[name] = None

    def with_labels(self, event: Event) -> Event:
        """The event with the labels that its node has now."""
        labels = self.state.nodes[event.node].labels
        is_same = event.data.get("labels", {}) == labels
        return event if is_same else event.model_copy(update={"data": event.data | {"labels": labels}})

    def recount(self, name: str) -> None:
        """Call it after a change to whether the node is living."""
        self._count(name, name != FLEET and self.state.nodes[name].is_living)

    def _count(self, name: str, counted: bool) -> None:
        if counted != (name in self._counted):
            (self._counted.add if counted else self._counted.remove)(name)
            self.budget.count_node(self.state.nodes[name].labels, +1 if counted else -1)

    def namesakes(self, name: str) -> list[str]:
        """The other records that stand for the same node of the scheduler."""
        if not self._maps_names:
            return []
        return [other for other in self._namesakes.get(self.names.of(name), ()) if other != name]

    def record_of(self, name: str) -> str | None:
        """The name under which the node is kept, which a rename changes."""
        return name if name in self.state.nodes else next(iter(self.namesakes(name)), None)

    def records_for(self, theirs: str) -> list[str]:
        """The records that stand for this node of the scheduler."""
        return list(self._namesakes.get(theirs, ())) if self._maps_names else [theirs] * (theirs in self.state.nodes)

    def strangers(self, theirs: Iterable[str]) -> list[str]:
        """Names for those of the scheduler's nodes that have no record."""
        known = self._namesakes if self._maps_names else self.state.nodes
        return [ours for name in theirs if name not in known and (ours := self.names.inverse(name))]

    def index(self, name: str) -> None:
        node = self.state.nodes[name]
        self.recount(name)
        if self._maps_names and name != FLEET:
            self._namesakes[self.names.of(name)].append(name)
        if node.cordon:
            self.budget.count_cordon(name, node.cordon, +1)
        for match in node.matches:
            self.members[match.group].add(name)
            self.index_shared(name, match)
        if node.ladder and node.ladder.is_busy:
            self.mending.add(name)
        has_work = node.matches or node.cordon or node.ladder or node.conditions or node.steps or node.ask_at
        if has_work or not node.is_living:
            self.unsettled[name] = None
            self.finishing.add(name)
            self.timers.set("node", name, 0)

    def remove(self, name: str) -> NodeState:
        """Takes the node's record out of the state and the indexes."""
        node = self.state.nodes[name]
        self._count(name, False)
        if self._maps_names:
            self._namesakes[theirs := self.names.of(name)].remove(name)
            if not self._namesakes[theirs]:
                del self._namesakes[theirs]
        if node.cordon:
            self.budget.count_cordon(name, node.cordon, -1)
        for group in {match.group for match in node.matches}:
            self.leave(group, name)
        self.lags.pop(name, None)
        self.turns.pop(name, None)
        self.mending.discard(name)
        self.state.nodes.remove(name)
        return node

    def leave(self, group: str, name: str) -> None:
        self.members[group].discard(name)
        if not self.members[group]:
            del self.members[group]

    def matches_in(self, group: str) -> Iterator[Match]:
        for name in self.members.get(group, ()):
            yield from (match for match in self.state.nodes[name].matches if match.group == group)

    def faults_on(self, name: str) -> list[Fault]:
        """Those that are not over."""
        return list(self._faults[name].values()) if name in self._faults else []

    def index_fault(self, fault: Fault) -> None:
        if fault.remaining:
            self._faults[fault.node][fault.id] = fault
        self.fault_of |= {(fault.node, each.incident): fault for each in fault.symptoms if each.ended is None}
        for wave in fault.waves:
            self.waves[wave][fault.id] = fault

    def move_fault(self, fault: Fault, name: str) -> None:
        self.close_fault(fault)
        for symptom in fault.symptoms:
            self.fault_of.pop((fault.node, symptom.incident), None)
        self.state.faults.edit(fault.id).node = name
        self.index_fault(fault)

    def close_fault(self, fault: Fault) -> None:
        _discard(self._faults, fault.node, fault.id)

    def remove_fault(self, fault: Fault) -> None:
        """Once it is over, and every receiver has heard."""
        self.state.faults.remove(fault.id)
        for wave in fault.waves:
            _discard(self.waves, wave, fault.id)
        for subject in (fault.id, *(wave for wave in fault.waves if wave not in self.waves)):
            for receiver in self.settings.receivers:
                self.state.told.remove(told_key(subject, receiver))

    def remember(self, key: str, value: str = "", seconds: float | None = None) -> None:
        memo = self.state.memos.put(key, Memo(value=value, expires=None if seconds is None else self.now + seconds))
        self.timers.set("memos", key, memo.expires)

    def index_shared(self, name: str, match: Match) -> None:
        if match.shared_at is None:
            return
        if (key := (match.event.type, match.shared_at // WAVE_GAP)) not in self.sharing:
            self.sharing = {old: names for old, names in self.sharing.items() if self._any_shares(names, old[1])}
        self.sharing.setdefault(key, {})[name] = None

    def _any_shares(self, names: Iterable[str], period: float) -> bool:
        matches = (match for name in names if name in self.state.nodes for match in self.state.nodes[name].matches)
        return any(match.shared_at is not None and match.shared_at // WAVE_GAP == period for match in matches)

    def _index(self) -> None:
        state = self.state
        for name in state.nodes:
            self.index(name)
        for key, notice in state.notices.items():
            self.queues[notice.receiver][key] = None
            self.notices_about[notice.notification.fault] += 1
        for key, fault in state.faults.items():
            self.index_fault(fault)
            self.timers.set("fault", key, 0)
        for key in state.incidents:
            self.timers.set("incident", key, 0)
        for kind in ("tallies", "silences", "memos"):
            for key, row in state.tables[kind].items():
                self.timers.set(kind, key, row.expires)
