"""What `status` shows: open incidents, cordons, silences, the engine's own health, and the nodes that fail most."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.engine.core import remedy_text
from gpu_watchdog.engine.core.faults import adopt_incidents
from gpu_watchdog.engine.core.notices import is_early, is_withheld
from gpu_watchdog.engine.core.status_text import cordon_word, how_it_ends, service_word
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.fleet.health import WORST_FIRST, count_nodes
from gpu_watchdog.fleet.remedies import remedies_summary
from gpu_watchdog.model.events.base import SEVERITIES
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import SET_ASIDE, SILENT, State
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import fold, format_duration, plural
from gpu_watchdog.store.records import read_records
from gpu_watchdog.store.views import EngineView

INCIDENT_FIELDS: tuple[str, ...] = (
    "node",
    "incident",
    "rule",
    "severity",
    "since",
    "stage",
    "cordon",
    "silenced",
    "message",
    "ends",
)
INCIDENT_FIELDS += ("fault", "remedy")
SILENCE_FIELDS = ("id", "node", "labels", "rule", "expires", "by", "reason")

FAILURES_WITHIN = 30 * 86_400.0


class Offender(NamedTuple):
    node: str
    cordons: int
    last: float


def list_incidents(state: State, now: float) -> list[dict[str, Any]]:
    """A row for each incident on each node, worst first. A cordon that no incident wants has a row of its own."""
    rows: list[dict[str, Any]] = []
    adopt_incidents(state)
    faults = {(fault.node, each.incident): fault.id for fault in state.faults.values() for each in fault.symptoms}
    for name, node in state.nodes.items():
        # Where several matches share an incident, the one furthest from its end is shown.
        active_last = sorted(node.matches, key=lambda match: match.stage == "active")
        matches = {match.group: match for match in active_last if match.in_incident}
        for group, match in matches.items():
            rows.append(
                {
                    "node": name,
                    "incident": state.incidents[group].id,
                    "rule": match.policy.rule,
                    "severity": match.policy.severity,
                    "since": _iso(state.incidents[group].opened),
                    "stage": match.stage,
                    "cordon": service_word(node) if match.policy.takes_node_out else None,
                    "silenced": state.is_silenced(name, match.policy.rule),
                    "message": match.message,
                    "ends": how_it_ends([match], now),
                    "fault": faults.get((name, state.incidents[group].id)),
                    "remedy": remedy_text.word(node.ladder) if node.ladder and match.policy.takes_node_out else None,
                }
            )
        if (cordon := node.cordon) and not any(match.policy.takes_node_out for match in matches.values()):
            ends = f"when a person runs: gpu-watchdog release {name}" if cordon.phase == "orphaned" else None
            known = {"node": name, "severity": cordon.severity, "since": _iso(cordon.since), "silenced": False}
            known |= {"cordon": cordon_word(cordon), "message": cordon.error, "ends": ends}
            rows.append(dict.fromkeys(INCIDENT_FIELDS) | known)
    return sorted(rows, key=lambda row: (-SEVERITIES.index(row["severity"]), row["node"], row["since"]))


def list_silences(state: State, now: float) -> list[dict[str, Any]]:
    return [
        {"id": key, **silence.model_dump(exclude={"more_nodes"}), "expires": _iso(silence.expires)}
        | {"node": silence.node and ",".join(text for text, _ in fold([silence.node, *silence.more_nodes]))}
        for key, silence in state.silences.items()
        if silence.expires > now
    ]


def _iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def engine_settings(state: State) -> EngineSettings | None:
    """The budget and `dry_run` of the engine that last led, which a reader's own configuration need not have."""
    memo = state.memos.get("settings")
    return EngineSettings.model_validate_json(memo.value) if memo else None


def spent_budgets(state: State) -> dict[str, int]:
    """The limit of each budget that a cordon is waiting for."""
    conditions = state.nodes[FLEET].conditions.values() if FLEET in state.nodes else ()
    return {event.data["scope"]: event.data["limit"] for event in conditions if event.type == "budget.exhausted"}


def budget_summary(state: State) -> str:
    settings = engine_settings(state)
    budget, spent = World(state, settings or EngineSettings(), "").budget, spent_budgets(state)
    words = f"{plural(budget.spent['fleet'], 'node')} out"
    if limit := budget.limit("fleet") if settings else spent.get("fleet"):
        words += f" of {limit:,} allowed"
    if budget.waiting:
        scopes = [*spent][:5] + ["..."] * (len(spent) > 5)
        words += f"; {len(budget.waiting):,} waiting" + (f" (used up: {', '.join(scopes)})" if spent else "")
    return words + ("; dry run" if settings and settings.dry_run else "")


def queue_summary(state: State, now: float) -> str:
    counts = Counter(notice.receiver for key, notice in state.notices.items() if not is_withheld(state, key))
    if not counts:
        return "none queued"
    queued = ", ".join(f"{count:,} for {receiver}" for receiver, count in counts.most_common())
    return f"queued: {queued}; the oldest for {format_duration(longest_wait(state, now))}"


def longest_wait(state: State, now: float) -> float:
    due = (each for key, each in state.notices.items() if not (is_early(state, key, now) or is_withheld(state, key)))
    return now - min((notice.notification.time.timestamp() for notice in due), default=now)


def worst_nodes(state: State, now: float, most: int = 5) -> list[Offender]:
    """By cordons, real or would-be, within FAILURES_WITHIN."""
    offenders = [
        Offender(name, len(recent), recent[-1])
        for name, node in state.nodes.items()
        if (recent := [time for time in node.cordons if now - time <= FAILURES_WITHIN])
    ]
    return sorted(offenders, key=lambda each: (-each.cordons, -each.last, each.node))[:most]


async def engine_summary(bus: Bus, engine: EngineView, now: float) -> list[str]:
    state, leader = engine.state, engine.leader
    counts = count_nodes(state, await read_records(bus, "heartbeats", Heartbeat), bool(leader), now)
    silent = sum(SILENT in node.conditions for node in state.nodes.values())
    nodes = plural(counts.total(), "node") + (f", {silent:,} silent" if silent else "")
    aside = [key.removeprefix(SET_ASIDE) for key in state.memos if key.startswith(SET_ASIDE)]
    silences = sum(silence.expires > now for silence in state.silences.values())
    return [
        f"Engine {leader} is watching {nodes}." if leader else "NO ENGINE IS RUNNING. This is its last state.",
        f"  Health         {', '.join(f'{counts[level]:,} {level}' for level in WORST_FIRST if counts[level]) or '-'}",
        f"  Backlog        {plural(engine.backlog, 'event')} unread",
        f"  Notifications  {queue_summary(state, now)}",
        f"  Budget         {budget_summary(state)}",
        *([f"  Remedies       {remedies}"] if (remedies := remedies_summary(state)) else []),
        *([f"  Silences       {silences:,} in force"] if silences else []),
        *([f"  Rules          set aside as too slow: {', '.join(aside)}"] if aside else []),
        "",
    ]
