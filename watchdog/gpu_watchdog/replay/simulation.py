"""Drives the engine's real step in virtual time. The scheduler, commands and receivers succeed at once."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_watchdog.config.engine import OWNER, EngineSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.receivers import OwnerSettings, ReceiverSettings
from gpu_watchdog.config.schedulers import CommandSettings, SchedulerSettings
from gpu_watchdog.engine.core import notices
from gpu_watchdog.engine.core.inputs import (
    Delivered,
    Described,
    Done,
    Heartbeats,
    Input,
    Labels,
    Noticed,
    Published,
    Ran,
    Recorded,
    Tick,
)
from gpu_watchdog.engine.core.scheduler_calls import next_task
from gpu_watchdog.engine.core.step import Core
from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import Notification
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import CATALOG, typed
from gpu_watchdog.model.events.checks import CheckCompleted
from gpu_watchdog.model.events.commands import ForgetRequested
from gpu_watchdog.model.events.decisions import CordonRestored, NodeReleased, NodeReporting, NodeSilent
from gpu_watchdog.model.events.machines import NodeRelabeled, NodeRetired, NodeUnwatched
from gpu_watchdog.model.faults import FaultRecord
from gpu_watchdog.model.labels import picked
from gpu_watchdog.model.state import SILENT, State, Step
from gpu_watchdog.rules.loading import enabled, written_rules
from gpu_watchdog.rules.rule import Rule
from gpu_watchdog.store.hardware import known_hardware

ANY_RECEIVER = "(any)"
"""Where a bare `notify` goes if no receiver is configured."""
LONGEST_ANSWER = 3600.0
RESTATED = "(restated)"

# Rules that trigger each other on a short timer would otherwise run without end.
_WAKINGS, _WAKINGS_PER_NODE = 2000, 20


class _Receiver(ReceiverSettings):
    """A replay shows what each rule notifies, before faults are folded into messages."""

    takes_faults = False


# The step only queues work for these. No adapter is ever opened for them.
_RECEIVER = _Receiver(kind="replay")

_COMMAND = CommandSettings(argv=["unused"])
_AGENT_IS_AWAY = {"agent.stopped": True, "agent.paused": True, "agent.started": False, "agent.resumed": False}


@dataclass(frozen=True)
class Setup:
    engine: EngineSettings
    rules: list[Rule]
    own_rules: list[Rule]
    """Those that the extra rules add or change. Without extra rules, those of engine.rules or the shipped ones."""
    disabled: Sequence[str] = ()


def setup_for(engine: EngineSettings, paths: Sequence[Path] | None = None) -> Setup:
    """The rules that would be in force with `paths` as engine.rules. What they name and `engine` lacks is made up."""
    engine = engine.model_copy(update={"rules": paths or engine.rules})
    written = written_rules(engine, check_targets=False)
    rules = enabled(written)
    named = {name: _RECEIVER for rule in rules for name in rule.policy.notify if name != OWNER}
    routes = {
        name: _RECEIVER.model_copy(update=each.model_dump(include={"min_severity", "labels", "exclude_labels"}))
        for name, each in engine.receivers.items()
    }
    node_labels = engine.scheduler.node_labels if engine.scheduler else ()
    stand_ins = {
        "dry_run": False,
        "scheduler": SchedulerSettings(kind="replay", node_labels=node_labels),
        "receivers": named | (routes or {ANY_RECEIVER: _RECEIVER}),
        "owners": engine.owners or (None if engine.receivers else OwnerSettings(via=_RECEIVER)),
        "commands": {name: _COMMAND for rule in rules for name in rule.policy.run},
    }
    own = enabled([each for each in written if each.source == ("extra_rules" if engine.extra_rules else "rules")])
    disabled = [each.rule.spec.name for each in written if not each.rule.spec.enabled]
    return Setup(engine.model_copy(update=stand_ins), rules, own, disabled)


def is_decision(event: Event) -> bool:
    return CATALOG[event.type].channel == "decisions" if event.type in CATALOG else event.source == "/engine"


class Simulation:
    def __init__(
        self,
        setup: Setup,
        start: float,
        decided: Callable[[Event], None],
        notified: Callable[[Notification, list[str]], None] = lambda notification, receivers: None,
        recorded: Callable[[FaultRecord], None] = lambda record: None,
    ) -> None:
        """`notified` gets each notification once, with the receivers that took it, and `recorded` each ended fault."""
        self.now = start
        self._core = Core(State(), setup.engine, setup.rules, seed="replay")
        self.world = self._core.world
        self.world.is_replay = True
        self._decided, self._notified, self._recorded = decided, notified, recorded
        self._away: set[str] = set()
        self._answers: defaultdict[tuple[str, str], deque[float]] = defaultdict(deque)
        self._out: dict[str, tuple[str, float]] = {}
        self._seconds_out: defaultdict[str, float] = defaultdict(float)
        self._settle()

    def enrol(self, labels_by_node: Mapping[str, dict[str, str]]) -> None:
        """Nodes that were there before the first event. They count towards the budget."""
        self._step(Heartbeats(heard=dict(labels_by_node)))
        self._settle()

    def label(self, labels_by_node: Mapping[str, dict[str, str]]) -> None:
        """What the scheduler had for each node at the start. Any other goes by the labels in its events."""
        self._step(Labels(dict(labels_by_node)))

    def await_answers(self, answers: Iterable[tuple[float, str, str]]) -> None:
        """The time, node and check's name, or `RESTATED`, of each answer to come. The others are made up at once."""
        for time, node, name in answers:
            self._answers[node, name].append(time)

    def take(self, event: Event, time: float) -> None:
        """An agent's event, an operator's command, or a decision that stands for a fact from outside."""
        self.run_until(time)
        if (away := _AGENT_IS_AWAY.get(event.type)) is not None:
            (self._away.add if away else self._away.discard)(event.node)
        if is_decision(event):
            # The engine that found this out knew the node, if only from its heartbeats.
            is_merged = event.node in self.world.listed and event.node in self.world.state.nodes
            self.world.enrol(event.node, None if is_merged else event.data.get("labels") or None)
            if fact := self._as_fact(event):
                self._step(fact)
        else:
            self._call_roll(event)
            try:
                self._step(self._with_request_id(event) if event.type == CheckCompleted.type else event)
            except Exception as error:  # The live engine skips it too.
                log.warning("skipped an event that could not be handled", id=event.id, problem=repr(error))
        self._settle()

    def run_until(self, time: float) -> None:
        wakings = _WAKINGS + _WAKINGS_PER_NODE * len(self.world.state.nodes)
        while (due := self.world.timers.next_due) is not None and due <= time:
            self.now = max(self.now, due)
            wakings -= self._settle()
            if wakings < 0:
                raise ConfigError("the rules keep triggering each other: look for one that matches another's decisions")
        self.now = max(self.now, time)

    def seconds_out(self) -> dict[str, float]:
        """How long nodes have been out so far, by the rule that was their cordon's stated reason."""
        seconds = self._seconds_out.copy()
        for rule, since in self._out.values():
            seconds[rule] += self.now - since
        return dict(seconds)

    def _as_fact(self, event: Event) -> Input | None:
        match typed(event):
            case NodeSilent() as silent:
                refused = {silent.node: silent.refused} if silent.refused else {}
                return Heartbeats(silent={silent.node: silent.seconds}, refused=refused)
            case NodeUnwatched() as unwatched:
                return Noticed(unwatched.model_copy(update={"condition": SILENT}))
            case NodeReporting() as back:
                return Heartbeats(heard={back.node: back.labels})
            case NodeRelabeled() as relabeled if self.world.node_labels:
                return Labels({relabeled.node: picked(self.world.node_labels, relabeled.labels)})
            case NodeRetired() as retired:
                return Event.of(ForgetRequested(node=retired.node, by="the engine", reason=retired.reason), self.now)
            case NodeReleased() | CordonRestored():  # Someone uncordoned it.
                task = next_task(self.world, event.node, inspect=True) if event.node in self._out else None
                return Done(task, "lifted") if task else None
            case finding:
                return Noticed(finding) if finding else None

    def _call_roll(self, event: Event) -> None:
        """Where no engine asked who is there, as before one was installed, a new sender is not taken for a twin."""
        node = self.world.state.nodes.get(event.node)
        if node and event.sender and event.sender not in node.senders and not self._is_near(event.node, RESTATED):
            node.senders.clear()
        if event.type == "agent.restated" and (expected := self._answers.get((event.node, RESTATED))):
            expected.popleft()

    def _is_near(self, node: str, answer: str) -> bool:
        expected = self._answers.get((node, answer))
        return bool(expected and expected[0] <= self.now + LONGEST_ANSWER)

    def _with_request_id(self, answer: Event) -> Event:
        """The answer names a request of another run. Here it answers the step that waits for that check."""
        name = str(answer.data.get("name"))
        if expected := self._answers.get((answer.node, name)):
            expected.popleft()
        node = self.world.state.nodes.get(answer.node)
        for step in node.under_way("check").values() if node else ():
            if step.target == name:
                return answer.model_copy(update={"data": answer.data | {"request": step.id}})
        return answer

    def _step(self, given: Input) -> None:
        for decision in self._core.step(given, self.now):
            self._decided(decision)

    def _settle(self) -> bool:
        """Do what the engine's workers would, until nothing is left. Returns whether anything was decided."""
        state = self.world.state
        while True:
            self._step(Tick())
            self._record_faults()
            touched = list(state.nodes.changed)
            state.mark_stored()
            for name in touched:
                self._clock_cordon(name)
            if not (work := [given for name in touched if name in state.nodes for given in self._work_on(name)]):
                break
            for given in work:
                self._step(given)
        self._deliver()
        if decisions := list(state.unpublished):
            self._step(Published(decisions))
        return bool(decisions)

    def _record_faults(self) -> None:
        """A replay has no reports, so it knows a node's hardware only from its events."""
        state = self.world.state
        changed = (state.faults.get(key) or state.unrecorded.get(key) for key in state.faults.changed)
        new = (each for each in changed if each and not each.hardware)
        if hardware := {each.id: known_hardware(state.nodes.get(each.node)) for each in new}:
            self._step(Described(hardware))
        if records := list(state.unrecorded.values()):
            for record in records:
                self._recorded(record)
            self._step(Recorded([record.id for record in records]))

    def _work_on(self, name: str) -> Iterator[Input]:
        node = self.world.state.nodes[name]
        if task := next_task(self.world, name):
            yield Done(task, "free" if task.kind == "release" else "ours")
        yield from (Ran(name, key, None) for key in node.under_way("run"))
        if name in self._away or any(raising.type == "driver.unavailable" for raising in node.conditions.values()):
            return
        if node.served:
            yield Heartbeats(watching=[name])
        yield from (answer for step in node.under_way("check").values() if (answer := self._pass(name, step)))

    def _pass(self, node: str, step: Step) -> Event | None:
        name = step.target or ""
        if self._is_near(node, name):
            return None
        labels = self.world.state.nodes[node].own_labels
        answer = CheckCompleted(node=node, labels=labels, name=name, request=step.id, passed=True)
        return Event.of(answer, self.now, self.world.new_id())

    def _deliver(self) -> None:
        queued = self.world.state.notices
        if keys := [key for key in queued if not notices.awaits_scheduler(self.world, key)]:
            by_notification = defaultdict(list)
            for key in keys:
                by_notification[queued[key].notification.id].append(queued[key])
            for copies in by_notification.values():
                self._notified(copies[0].notification, [copy.receiver for copy in copies])
            self._step(Delivered(keys))

    def _clock_cordon(self, name: str) -> None:
        if name in self._out:
            rule, since = self._out.pop(name)
            self._seconds_out[rule] += self.now - since
        if (node := self.world.state.nodes.get(name)) and node.cordon and node.cordon.announced:
            self._out[name] = node.cordon.rule, self.now
