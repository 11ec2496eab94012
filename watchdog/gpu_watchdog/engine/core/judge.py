"""Tries the rules on an event, within limits of time, and brings new rules into force."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpu_watchdog.engine.core import limits, matches
from gpu_watchdog.engine.core.world import NODE_LABELS, World
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.conditions import key_of
from gpu_watchdog.model.events.decisions import RuleFailed
from gpu_watchdog.model.state import BY_HAND, HOLD, SET_ASIDE
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import one_line
from gpu_watchdog.rules.expressions import EvaluationError
from gpu_watchdog.rules.fields import defaults_of
from gpu_watchdog.rules.rule import Rule, RuleIndex

RULE_FAILURE_PAUSE = 3600.0
RULE_SECONDS = 0.02
STRIKES = 3
"""A rule that takes longer than RULE_SECONDS so many times in a row is set aside. Once may be bad luck."""
STEP_SECONDS = 1.0
"""Past this, rules that loop are skipped for the rest of an event. No others can take long.

Those that take a node out get as long again.
"""
_SKIPPED = "skipped by "
"""With the name of a rule that has been set aside, for any node, the key of a memo."""


@dataclass
class Meter:
    """Times the rules. It outlives a term, which a slow rule may have ended. The default sees no time pass."""

    stopwatch: Callable[[], float] = float
    strikes: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """By rule, and by node if its events are oversized: one node must not switch a rule off for the fleet."""


class Judge:
    def __init__(self, world: World, meter: Meter) -> None:
        self.rules: Sequence[Rule] = ()
        self.is_adopting = False
        self._world, self._stopwatch, self._strikes = world, meter.stopwatch, meter.strikes
        self._index = RuleIndex(())
        self._adoption: Iterator[None] = iter(())

    def use(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._reindex()
        self._adoption, self.is_adopting = self._adopt(), True

    def _reindex(self) -> None:
        self._index = RuleIndex(rule for rule in self.rules if self._strikes[rule.spec.name, None] < STRIKES)

    def _deadline(self) -> float:
        return self._stopwatch() + min(STEP_SECONDS, self._world.settings.lease / 5)

    def go_on_adopting(self) -> None:
        """New rules see every open condition of the fleet, which may take several steps."""
        deadline = self._deadline()
        for _ in self._adoption:
            if self._stopwatch() >= deadline:
                return
        self.is_adopting = False

    def conditions(self, name: str, raised: list[Event]) -> None:
        """Those that there is no time for are dropped, and the node is asked for them again."""
        deadline = self._deadline() if raised[1:] else 0
        for number, event in enumerate(limits.admitted(self._world, name, raised)):
            if number and self._stopwatch() >= deadline:
                del self._world.state.nodes[name].conditions[key_of(event)]
                limits.skip_condition(self._world, name, "time for the rules on one event")
            else:
                self.event(event)

    def event(self, event: Event, only: Callable[[Rule], bool] = lambda rule: True) -> None:
        if not (groups := self._index.groups(event.type)):
            return
        event = self._world.with_labels(event)
        data, clock = _data_of(event), self._stopwatch
        deadline = None
        for sieve, rules in groups:
            started = clock()
            deadline = deadline or started + STEP_SECONDS
            if sieve and started <= deadline:
                passing = sieve.passing(data)
                # If the group is slow, each of its rules is timed.
                if clock() <= started + RULE_SECONDS:
                    rules = [rules[number] for number in passing]
            for rule in filter(only, rules):
                if rule.when and rule.when.loops and clock() > deadline + STEP_SECONDS * rule.policy.takes_node_out:
                    self._report("rules late", rule, event, f"it was skipped after {STEP_SECONDS:g} s of rules")
                else:
                    self._try(rule, event, data)

    def relabeled(self, name: str, previous: dict[str, str]) -> None:
        """Tries the rules that read labels again: on the matches that still wait, and on the open conditions."""
        world, node = self._world, self._world.state.nodes[name]
        tests = {rule.spec.name: rule.when for rule in self.rules if rule.when and "labels" in (rule.spec.when or "")}
        for (rule, where), strikes in self._strikes.items():
            if where in (None, name) and strikes >= STRIKES:
                tests.pop(rule, None)

        def fits(rule: str, event: Event, labels: dict[str, str]) -> bool:
            try:
                return tests[rule].holds(_data_of(event) | {"labels": labels})
            except EvaluationError:
                return False

        for match in [each for each in node.matches if each.policy.rule in tests and not each.in_incident]:
            if fits(match.policy.rule, match.event, previous) and not fits(match.policy.rule, match.event, node.labels):
                matches.end(world, match, "")
        for key in [key for key in node.conditions if key not in node.excused]:
            event = node.conditions[key]
            untried = {rule.spec.name for _, rules in self._index.groups(event.type) for rule in rules} & tests.keys()
            untried -= {match.policy.rule for match in node.matches if match.key == key}
            if new := {rule for rule in untried if not fits(rule, event, previous)}:
                self.event(event, partial(_is_named, new))

    def _try(self, rule: Rule, event: Event, data: Mapping[str, Any]) -> None:
        world, name = self._world, rule.spec.name
        own_or_drill = event.source == "/engine" and (event.data.get("rule") == name or "drill" in event.data)
        if name in world.chain or own_or_drill or (self._strikes and self._strikes[name, event.node] >= STRIKES):
            return
        if rule.policy.at_least > 1 and _is_no_new_fault(event):
            return
        message, started = None, self._stopwatch()
        try:
            if rule.when is None or rule.when.holds(data):
                # The rule still matches if its message fails.
                message = ""
                message = rule.message.render(data) if rule.message else ""
        except EvaluationError as error:
            self._report(f"failed {name}", rule, event, str(error))
        if (took := self._stopwatch() - started) > RULE_SECONDS:
            self._strike(rule, event, took)
        elif self._strikes and self._strikes[name, None] < STRIKES:
            del self._strikes[name, None], self._strikes[name, event.node]
        if message is not None:
            group = rule.group_at(event.node, key_of(event)) if event.data.get("drill") else rule.group_of(event)
            outer, world.chain = world.chain, world.chain | {name}
            matches.matched(world, rule.policy, group, event, message or describe(event))
            world.chain = outer

    def _strike(self, rule: Rule, event: Event, took: float) -> None:
        name, node = rule.spec.name, None if limits.trimmed(event) is event else event.node
        # It must not get a second chance to cost the engine its lease.
        self._strikes[name, node] += STRIKES if took > self._world.settings.lease / 2 else 1
        if self._strikes[name, node] >= STRIKES:
            self._set_aside(name, node, event.id)
            self._reindex()

    def _set_aside(self, name: str, node: str | None, cause: str) -> None:
        error = f"it takes more than {RULE_SECONDS * 1000:g} ms on an event, so it is set aside"
        error += f"{' for this node' if node else ''} until the rules are reloaded"
        self._world.decide(RuleFailed(node=node or FLEET, rule=name, cause=cause, error=error))
        self._world.remember(_SKIPPED + name)
        if node is None:
            self._world.remember(SET_ASIDE + name)

    def _report(self, key: str, rule: Rule, event: Event, error: str) -> None:
        if key not in self._world.state.memos:
            self._world.remember(key, seconds=RULE_FAILURE_PAUSE)
            self._world.decide(RuleFailed(node=event.node, rule=rule.spec.name, cause=event.id, error=one_line(error)))

    def _struck_out(self) -> set[str]:
        return {name for (name, _), strikes in self._strikes.items() if strikes >= STRIKES}

    def _adopt(self) -> Iterator[None]:
        """Open incidents keep the policy that they began with. The rules count as seen only at the end."""
        world, memos = self._world, self._world.state.memos
        if world.has_new_node_labels:
            for name in list(world.state.nodes):
                if name in world.state.nodes:
                    world.label(name)
                    yield
            world.remember(NODE_LABELS, " ".join(world.node_labels))
        aside = {name for (name, node), strikes in self._strikes.items() if node is None and strikes >= STRIKES}
        reported = {key.removeprefix(SET_ASIDE) for key in memos if key.startswith(SET_ASIDE)}
        for name in reported - aside:
            memos.remove(SET_ASIDE + name)
        # The round that found these was not stored.
        for name in sorted(aside - reported):
            self._set_aside(name, None, "")
        before = {key.removeprefix("rule "): memo.value for key, memo in memos.items() if key.startswith("rule ")}
        after = {rule.spec.name: rule for rule in self.rules}
        dropped = {name for name in before if name not in after or before[name] != after[name].selector}
        skipped = {key.removeprefix(_SKIPPED) for key in memos if key.startswith(_SKIPPED)}
        back = skipped - self._struck_out()
        added = {name for name, rule in after.items() if rule.selector != before.get(name) or name in back}
        for name in sorted({name for names in world.members.values() for name in names}):
            matches.dismiss(world, name, "", lambda match: match.policy.rule in dropped and not match.in_incident)
            for match in list(world.state.nodes[name].matches):
                rule = after.get(match.policy.rule)
                if not match.in_incident and rule and rule.policy != match.policy:
                    matches.change_policy(world, match, rule.policy)
        # On a first start every event has just been through these very rules.
        nodes = world.state.nodes.items() if added and before else ()
        for name, key in [(name, key) for name, node in nodes for key in node.conditions]:
            node = world.state.nodes.get(name)
            if node and key in node.conditions and key not in node.excused:
                self.event(node.conditions[key], partial(_is_named, added))
                yield
        for name in dropped:
            memos.remove(f"rule {name}")
        for name in back - self._struck_out():
            memos.remove(_SKIPPED + name)
        for name in sorted(added):
            world.remember(f"rule {name}", after[name].selector)


def _data_of(event: Event) -> dict[str, Any]:
    return defaults_of(event.type) | event.data


def _is_named(names: set[str], rule: Rule) -> bool:
    return rule.spec.name in names


def _is_no_new_fault(event: Event) -> bool:
    """A person's command, or the same fault's second cordon, does not count towards a repeat offence."""
    return event.type == "node.cordoned" and (event.data.get("again") or event.data.get("rule") in (HOLD, BY_HAND))
