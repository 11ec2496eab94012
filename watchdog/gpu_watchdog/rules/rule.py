"""A compiled rule, its policy, and an index that finds the rules for an event."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import cleared_by
from gpu_watchdog.model.state import Policy
from gpu_watchdog.rules.expressions import Expression, Sieve
from gpu_watchdog.rules.messages import Message
from gpu_watchdog.rules.schema import RuleSpec, Until

_AT_ONCE = 25


@dataclass(frozen=True)
class Rule:
    spec: RuleSpec
    policy: Policy
    when: Expression | None
    message: Message | None

    @property
    def selector(self) -> str:
        """Changes when the rule would match other events."""
        return f"{self.spec.event} {self.spec.when}"

    def group_of(self, event: Event) -> str:
        """Matches in one group are counted together and share an incident."""
        per = self.spec.per
        if per == "fleet":
            return self.spec.name
        if per == "gpu":
            return self.group_at(event.node, event.slot or event.condition or "")
        head, _, rest = per.partition(".")
        value = event.data.get(head)
        if rest:
            value = value.get(rest) if isinstance(value, dict) else None
        # A node without the label shares nothing with others that lack it.
        if per == "node" or value is None:
            return self.group_at(event.node, "")
        return f"{self.spec.name} {per}={value}"

    def group_at(self, node: str, slot: str) -> str:
        return f"{self.spec.name} {node!r} {slot}"


def policy_of(spec: RuleSpec) -> Policy:
    until = spec.until if isinstance(spec.until, Until) else Until()
    drains = {action.drain for action in spec.actions if action.drain}
    # Naming the event that usually clears the condition is the default written out, and behaves like it.
    events = () if set(until.event) & set(cleared_by(spec.event)[:1]) else tuple(until.event)
    needs_reboot = "node.rebooted" in events and "device.reset" not in events
    return Policy(
        rule=spec.name,
        severity=spec.severity,
        cordon=bool(drains) or any(action.cordon for action in spec.actions),
        drain="all" if "all" in drains else "gpu" if drains else None,
        run=tuple(action.run for action in spec.actions if action.run),
        notify_all=any(action.notify == [] for action in spec.actions),
        notify=tuple(name for action in spec.actions for name in action.notify or ()),
        cooldown=spec.cooldown,
        wait=spec.for_,
        at_least=spec.count.at_least if spec.count else 1,
        within=spec.count.within if spec.count else 0,
        manual=spec.until == "manual",
        until=events,
        probation=until.for_,
        check=until.check,
        remedy="reboot" if needs_reboot and spec.remedy == "reset_gpu" else spec.remedy,
    )


class RuleIndex:
    def __init__(self, rules: Iterable[Rule]) -> None:
        by_type = defaultdict(list)
        for rule in rules:
            by_type[rule.spec.event].append(rule)
        self._groups = {kind: list(_in_groups(kind, own)) for kind, own in by_type.items()}

    def groups(self, event_type: str) -> list[tuple[Sieve | None, list[Rule]]]:
        """In the order of their files. Only the rules that pass a group's sieve can match."""
        return self._groups.get(event_type, [])


def _in_groups(event_type: str, rules: list[Rule]) -> Iterator[tuple[Sieve | None, list[Rule]]]:
    for start in range(0, len(rules), _AT_ONCE):
        group = rules[start : start + _AT_ONCE]
        is_worth_it = sum(rule.when is not None for rule in group) > 1
        yield Sieve([rule.spec.when or "true" for rule in group], event_type) if is_worth_it else None, group
