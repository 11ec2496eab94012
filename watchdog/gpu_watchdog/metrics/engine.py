"""The engine's metrics. Only the leader reports on the fleet, so that a sum over engines counts nothing twice."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric

from gpu_watchdog.engine.core.budget import WHOLE_FLEET
from gpu_watchdog.engine.core.notices import is_withheld
from gpu_watchdog.engine.core.remedy_limits import is_stopped
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.engine.service import Engine
from gpu_watchdog.fleet.health import WORST_FIRST, count_nodes
from gpu_watchdog.metrics.endpoint import family, single
from gpu_watchdog.model.events.base import SEVERITIES
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import SILENT, LadderStage, Phase
from gpu_watchdog.model.subjects import FLEET, unescape
from gpu_watchdog.store.records import Stored, decode


def engine_metrics(engine: Engine) -> Iterator[Metric]:
    yield single("engine_leading", "1 if this engine leads, 0 if it stands by or has no bus.", engine.loop is not None)
    failures = [(name, notifier.failed_attempts) for name, notifier in engine.notifiers.items()]
    yield family("delivery_failures_total", "Failed attempts to send a notification.", ["receiver"], failures)
    yield single(
        "rules_refused", "1 while changed rules are refused, and older ones are in force.", engine.rules_refused
    )
    if authenticator := engine.authenticator:
        yield family("logins_total", "Logins of joining nodes.", ["result"], authenticator.logins.items())
    if engine.core and engine.loop and (liveness := engine.liveness):
        world = engine.core.world
        yield single("engine_lag_seconds", "How far behind the bus the engine is.", engine.loop.lag)
        waiting = [(name, _waiting(world, name)) for name in engine.notifiers]
        yield family("notifications_waiting", "Notifications that a receiver has yet to get.", ["receiver"], waiting)
        records = liveness.heartbeats.items()
        beats = {unescape(key): Stored(beat, each.time) for key, each in records if (beat := decode(each, Heartbeat))}
        counts = count_nodes(world.state, beats, True, liveness.read_at)
        by_health = [(level, counts[level]) for level in WORST_FIRST]
        yield family("nodes_by_health", "Nodes in each state of health.", ["health"], by_health)
        yield from _fleet(world)


def _waiting(world: World, receiver: str) -> int:
    return sum(not is_withheld(world.state, key) for key in world.queues.get(receiver, ()))


def _fleet(world: World) -> Iterator[Metric]:
    nodes, budget = world.state.nodes.values(), world.budget
    yield single("nodes", "Nodes that the engine knows.", len(world.state.nodes.keys() - {FLEET}))
    yield single("nodes_silent", "Nodes that cannot be heard from.", sum(SILENT in n.conditions for n in nodes))
    cut_off = sum(any(each.is_in_outage and each.outage == "confirmed" for each in node.matches) for node in nodes)
    yield single("nodes_in_outage", "Nodes in a network outage, for which they are not cordoned.", cut_off)

    severities = Counter(incident.first.policy.severity for incident in world.state.incidents.values())
    yield family("incidents", "Open incidents.", ["severity"], [(each, severities[each]) for each in SEVERITIES])
    rules = Counter(incident.first.policy.rule for incident in world.state.incidents.values())
    yield family("rule_incidents", "Open incidents of each rule that has any.", ["rule"], rules.items())

    cordons = [node.cordon for node in nodes if node.cordon]
    phases = Counter(cordon.phase for cordon in cordons)
    yield family("cordons", "Nodes in each phase of a cordon.", ["phase"], [(p, phases[p]) for p in get_args(Phase)])
    failing = sum(cordon.error is not None for cordon in cordons)
    yield single("cordons_failing", "Nodes on which the scheduler's last call failed.", failing)

    stages = Counter(node.ladder.stage for node in nodes if node.ladder)
    by_stage = [(stage, stages[stage]) for stage in get_args(LadderStage)]
    yield family("remediations", "Nodes in each stage of the remediation ladder.", ["stage"], by_stage)
    yield single("remediation_stopped", "1 while remedies are stopped, as they kept failing.", is_stopped(world.state))

    scopes = sorted({WHOLE_FLEET, *+budget.sizes, *+budget.spent})
    yield family("budget_limit_nodes", "Nodes that may be out.", ["scope"], [(s, budget.limit(s)) for s in scopes])
    yield family("budget_spent_nodes", "Nodes that are out.", ["scope"], [(s, budget.spent[s]) for s in scopes])
