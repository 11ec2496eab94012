"""Runs one case, and compares what it expects with what happened."""

from dataclasses import dataclass, replace

from gpu_watchdog.model.actions import Notification
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.replay.script import START, Case
from gpu_watchdog.replay.simulation import ANY_RECEIVER, Simulation
from gpu_watchdog.replay.suite import ReadyCase

AFTERWARDS = 86_400.0
"""How long a case goes on after the last time that it names, in case something else happens."""

_VERBS = {
    "incident.opened": "open",
    "incident.resolved": "resolve",
    "node.cordoned": "cordon",
    "node.released": "release",
    "rule.failed": "fail",
}


@dataclass(frozen=True)
class Outcome:
    at: float
    node: str
    rule: str
    action: str
    detail: str = ""

    def meets(self, expected: "Outcome") -> bool:
        return replace(self, detail=expected.detail) == expected and expected.detail in self.detail


Pair = tuple[Outcome | None, Outcome | None]
"""What was expected and what happened. The case passes if no pair lacks either."""


def judge(ready: ReadyCase) -> list[Pair]:
    case = ready.case
    unmet = _expected(case)
    end = max([ready.script.end, *(outcome.at for outcome in unmet)]) + AFTERWARDS
    pairs: list[Pair] = []
    for actual in _run(ready, end):
        fitting = (each for each in unmet if actual.meets(each))
        if expected := max(fitting, key=lambda each: len(each.detail), default=None):
            unmet.remove(expected)
        if expected or actual.rule not in case.ignore:
            pairs.append((expected, actual))
    pairs += [(expected, None) for expected in unmet]
    return sorted(pairs, key=lambda pair: subject_of(pair).at)


def passed(pairs: list[Pair]) -> bool:
    return all(map(all, pairs))


def subject_of(pair: Pair) -> Outcome:
    return next(filter(None, pair))


def _expected(case: Case) -> list[Outcome]:
    outcomes = []
    for each in case.expect:
        for action in each.does:
            message = (each.message or "") if action == "open" else ""
            outcomes.append(Outcome(round(each.at, 3), each.node, each.rule or case.rule or "", action, message))
    return outcomes


def _run(ready: ReadyCase, end: float) -> list[Outcome]:
    outcomes: list[Outcome] = []

    def note(node: str, rule: str, action: str, detail: str = "") -> None:
        outcomes.append(Outcome(round(simulation.now - START, 3), node, rule, action, detail))

    def decided(event: Event) -> None:
        data = event.data
        if event.type == "action.completed":
            note(event.node, data["rule"], f"{data['action']} {data.get('target', '')}".strip())
        elif event.type == "remediation.started" and data.get("dry_run"):
            note(event.node, data["rule"], f"remedy {data['step']}")
        elif verb := _VERBS.get(event.type):
            note(event.node, data["rule"], verb, data.get({"open": "message", "fail": "error"}.get(verb, ""), ""))

    def notified(notification: Notification, receivers: list[str]) -> None:
        for action in ["notify"] if ANY_RECEIVER in receivers else [f"notify {name}" for name in receivers]:
            note(notification.node, notification.rule, action)

    engine = ready.setup.engine.model_copy(update=dict(ready.case.engine))
    simulation = Simulation(replace(ready.setup, engine=engine), START, decided, notified)
    timed = [(event, event.time.timestamp()) for event in ready.script.events]
    simulation.await_answers(
        (time, event.node, event.data["name"]) for event, time in timed if event.type == "check.completed"
    )
    for event, time in timed:
        simulation.take(event, time)
    simulation.run_until(START + end)
    return outcomes
