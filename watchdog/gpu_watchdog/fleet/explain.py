"""Explains one node: its present state, who was notified, and its recent history."""

from collections import deque
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.config.problems import ConfigError, unknown_node
from gpu_watchdog.engine.core.nodes import FORGOTTEN
from gpu_watchdog.engine.core.notices import is_withheld
from gpu_watchdog.engine.core.status_text import (
    NO_SCHEDULER,
    cordon_sentence,
    how_it_ends,
    is_moot,
    service_word,
    why_in_service,
)
from gpu_watchdog.fleet.components import ComponentView, view_components
from gpu_watchdog.fleet.faults import FaultView, OutbreakView, Views, on_node, read_faults, remedy_among
from gpu_watchdog.fleet.guards import guards_on, release_conditions
from gpu_watchdog.fleet.health import Health, Level, is_read, judge
from gpu_watchdog.fleet.remedies import RemedyView, is_being_reset
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.events.base import SEVERITIES, Event, Severity
from gpu_watchdog.model.events.catalog import describe, typed
from gpu_watchdog.model.records import Heartbeat, Report
from gpu_watchdog.model.remedies import Remedy
from gpu_watchdog.model.snapshot import GpuReading
from gpu_watchdog.model.state import SILENT, Match, NodeState, Policy, State
from gpu_watchdog.model.subjects import escape
from gpu_watchdog.model.text import format_duration, stamp
from gpu_watchdog.store.card_records import card_line, faulty_gpus, read_failures
from gpu_watchdog.store.history import read_events
from gpu_watchdog.store.records import checked, read_record
from gpu_watchdog.store.views import EngineView, driver_view, labels_of, read_engine, stale_reason

RECENT = 12
_MAX_DECISIONS = 1000
_VERBS = {
    "would cordon": "would be cordoned",
    "would run a command": "would run a command",
    "cordoning": "is being cordoned",
    "cordon failing": "should be cordoned, but is not",
    "cordon failed": "should be cordoned, but is not",
    "waiting for budget": "should be cordoned, but waits for the budget",
    "releasing": "is being released",
    "release failing": "should be released, but is still cordoned",
    "cordoned, no incident": "has a watchdog cordon but no incident",
}


class Told(Model):
    receiver: str
    to: str | None
    status: str
    time: datetime | None
    """None while the notification is queued."""
    folded: bool = False
    withheld: bool = False
    """It is a page that is not sent while the fault is mended."""


class MatchDetails(Model):
    """A rule's match on the node. `incident` is None while `for` or `count` holds it back."""

    incident: str | None
    rule: str
    severity: Severity
    stage: str
    message: str
    event: Event
    asks: list[str]
    remedy: Remedy | None
    guards: dict[str, str]
    actions: list[str]
    told: list[Told]
    ends: str | None
    next_step: str | None


class Explanation(Model):
    node: str
    state: str
    health: Level
    summary: str
    labels: dict[str, str]
    engine: str | None
    heard: datetime | None
    watching: bool
    refused: str | None
    """Why the bus does not take the agent's events."""
    resetting: bool
    """The agent is alive, and has been asked to reset a GPU."""
    read: datetime | None
    gpus: list[GpuReading]
    gpu_health: dict[str, str]
    components: list[ComponentView]
    faults: list[FaultView]
    outbreaks: list[OutbreakView]
    matches: list[MatchDetails]
    conditions: list[Event]
    """Open, but held by no rule."""
    remedy: RemedyView | None
    cards: list[str]
    """The record of each faulty GPU, if the node needs a person."""
    returns: list[str]
    cordons: list[datetime]
    history: list[Event]


async def explain_node(
    bus: Bus, name: str, now: float, engine: EngineView | None = None, views: Views | None = None
) -> Explanation:
    """For several nodes, read `engine` and `views` once."""
    engine = engine or await read_engine(bus)
    state = engine.state
    name = state.current_name(name)
    record = await bus.get("reports", escape(name))
    beat = await read_record(bus, "heartbeats", name, Heartbeat)
    stored, cards = (checked("reports", name, record, Report), checked("reports", name, record, NodeCards))
    report = stored.value if stored else None
    node = state.nodes.get(name, NodeState())
    incidents = [state.incidents[match.group] for match in node.matches if match.in_incident]
    ours = {incident.id for incident in incidents} | {match.event.id for match in node.matches}
    recent: deque[Event] = deque(maxlen=RECENT)
    decisions: deque[Event] = deque(maxlen=_MAX_DECISIONS)
    # The notifications of an incident that spans nodes are filed under the node that opened it.
    for other in {name, *(incident.first.event.node for incident in incidents)}:
        async with aclosing(read_events(bus, node=other)) as history:
            async for event in history:
                if other == name:
                    recent.append(event)
                if event.source == "/engine" and str(event.data.get("incident") or event.data.get("cause")) in ours:
                    decisions.append(event)
    if name not in state.nodes and not (report or beat or recent):
        raise ConfigError(unknown_node(name, state.nodes))

    matches = sorted(node.matches, key=lambda match: (not match.in_incident, -SEVERITIES.index(match.policy.severity)))
    held = {match.key for match in matches}
    watching = not stale_reason(beat, now)
    live = beat.value if beat and not beat.value.is_stale(now - beat.time) else None
    current = not driver_view(cards, beat, now).doubt if cards else watching
    health = judge(node, bool(engine.leader) and current, cards.value if cards else None)
    word, summary = verdict(engine, name, health, now - beat.time if beat else None, now)
    faults, outbreaks = on_node(views or await read_faults(bus, state, now), name)
    faulty = [gpu for fault in faults if fault.needs_person for gpu in faulty_gpus(state.faults[fault.id])]
    failures = await read_failures(bus, faulty, now)
    return Explanation(
        node=name,
        state=word,
        health=health.level,
        summary=summary,
        labels=labels_of(node, report.labels if report else {}),
        engine=engine.leader,
        heard=_moment(beat.time) if beat else None,
        watching=watching,
        refused=live.refused if live else None,
        resetting=is_being_reset(state, name) and live is not None,
        read=report.time if report else None,
        gpus=report.gpus if report else [],
        gpu_health={each.slot: health.of_gpu(each.slot, bool(each.lost)) for each in (report.gpus if report else ())},
        components=view_components(report.components if report else (), health),
        faults=faults,
        outbreaks=outbreaks,
        matches=[_match(state, match, list(decisions), now) for match in matches],
        conditions=[event for key, event in node.conditions.items() if key not in held and event.source != "/engine"],
        remedy=remedy_among(faults),
        cards=list(dict.fromkeys(card_line(gpu, report.gpus if report else [], failures) for gpu in faulty)),
        returns=release_conditions(engine, name, faults, now),
        cordons=[_moment(time) for time in node.cordons],
        history=list(recent),
    )


def verdict(engine: EngineView, name: str, health: Health, quiet: float | None, now: float) -> tuple[str, str]:
    """The node's state as a word and as a sentence. `quiet` is the age of its last heartbeat."""
    if FORGOTTEN + name in engine.state.memos and name not in engine.state.nodes:
        return "forgotten", f"{name} has been forgotten. The watchdog's cordon stays until someone lifts it."
    word, words = _state(engine, engine.state.nodes.get(name, NodeState()), health, quiet, now)
    return word, f"{name} {words}"


def _state(engine: EngineView, node: NodeState, health: Health, quiet: float | None, now: float) -> tuple[str, str]:
    if any(match.policy.takes_node_out for match in node.matches) and (why := why_in_service(node)):
        return service_word(node) or "", f"has an open incident. {why}"
    if cordon := node.cordon:
        word, since = service_word(node) or "", f"{stamp(cordon.since)} ({format_duration(now - cordon.since)} ago)"
        verb = "would be cordoned" if is_moot(engine.state, cordon) else _VERBS.get(word, f"is {word}")
        return word, f"{verb}, since {since}" + (f": {cordon.reason}" if cordon.reason else ".")
    if (silent := node.conditions.get(SILENT)) and silent.type == "node.unwatched":
        return "unknown", f"{describe(silent)}."
    if silent and node.refused:
        return "silent", f"{describe(silent)}, so its health is unknown."
    if silent:
        length = f" for {format_duration(quiet)}" if quiet is not None else ""
        return "silent", f"is silent: its agent has sent no heartbeat{length}, so its health is unknown."
    if any(match.in_incident for match in node.matches):
        return "incident", "has an open incident, and is not cordoned by the watchdog."
    if any(match.stage == "waiting" for match in node.matches):
        return "pending", "has a problem that a rule will act on if it lasts, and is not cordoned by the watchdog."
    if health.parts or any(event.source != "/engine" for event in node.conditions.values()):
        return "problem", "has a problem that no rule is acting on, and is not cordoned by the watchdog."
    if health.level == "unknown":
        why = (
            "no agent is reading its GPUs"
            if is_read(node) or quiet is None
            else "the engine has not read all its events"
        )
        why = why if engine.leader else "no engine is running to check its events"
        return "unknown", f"has no known problem, but {why}, so its health is unknown."
    if health.level != "healthy":
        return "problem", "has a problem that the engine has not read yet."
    return "healthy", "is healthy. If the scheduler has it out of service, the watchdog did not do that."


def _match(state: State, match: Match, decisions: list[Event], now: float) -> MatchDetails:
    incident = state.incidents[match.group].id if match.in_incident else None
    node, data = state.nodes[match.event.node], typed(match.event)
    actions = []
    if incident and match.policy.takes_node_out and node.cordon and not why_in_service(node):
        dry_run = service_word(node) == "would run a command"
        actions = [NO_SCHEDULER if is_moot(state, node.cordon) else cordon_sentence(node.cordon, False, dry_run)]
    actions += [
        f"{stamp(decision.time)}  {describe(decision)}"
        for decision in decisions
        if decision.type in ("node.cordoned", "action.completed", "action.failed")
        and (decision.data.get("cause"), decision.data.get("rule")) == (match.event.id, match.policy.rule)
    ]
    sent: list[dict[str, Any]] = [
        {"to": None, **decision.data, "time": decision.time}
        for decision in decisions
        if decision.type == "notification.sent" and decision.data.get("incident") == incident and typed(decision)
    ]
    sent += [
        {"receiver": notice.receiver, "to": notice.to, "status": notice.notification.status, "time": None}
        | {"withheld": is_withheld(state, key)}
        for key, notice in state.notices.items()
        if notice.notification.incident == incident
    ]
    return MatchDetails(
        incident=incident,
        rule=match.policy.rule,
        severity=match.policy.severity,
        stage=match.stage,
        message=match.message,
        event=match.event,
        asks=asks(match.policy),
        remedy=match.policy.remedy,
        guards=guards_on(state, match, now),
        actions=actions,
        told=[Told.model_validate(each) for each in sent],
        ends=how_it_ends([match], now) or None if incident else None,
        next_step=data.next_step() if data else None,
    )


def asks(policy: Policy) -> list[str]:
    wanted = ["cordon" * policy.cordon, f"drain {policy.drain}" * bool(policy.drain)]
    wanted += [*(f"run {one}" for one in policy.run), "notify" * policy.notify_all]
    return [*filter(None, wanted), *(f"notify {one}" for one in policy.notify)]


def _moment(time: float) -> datetime:
    return datetime.fromtimestamp(round(time, 3), UTC)
