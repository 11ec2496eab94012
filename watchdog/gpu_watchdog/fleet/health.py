"""The one verdict on a node and its GPUs, behind `status`, `explain`, `gpus`, `check`, the metrics and the page."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import DUPLICATED, SILENT, NodeState, Policy, Stage, State
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.store.records import Stored
from gpu_watchdog.store.views import stale_reason

Level = Literal["critical", "unknown", "warning", "healthy"]
WORST_FIRST: tuple[Level, ...] = ("critical", "unknown", "warning", "healthy")
"""A known fault outranks `unknown`."""
ON_ITS_NODE = "on its node: "


@dataclass(frozen=True, slots=True)
class Health:
    level: Level
    known: bool
    """False while no agent reads the GPUs, or no engine judges them or has read the node's events."""
    parts: dict[str, str]
    """`faulty` or `degraded`, by the slot of each GPU or component that has a problem."""

    def of_gpu(self, slot: str | None, lost: bool) -> str:
        return "lost" if lost else self.parts.get(slot or "", "healthy") if self.known else "unknown"


def level_of_match(policy: Policy, stage: Stage) -> Level:
    if stage == "counted" or (policy.severity == "info" and not policy.cordon):
        return "healthy"
    if policy.is_operators:
        return "warning"
    return "critical" if stage != "waiting" and (policy.cordon or policy.severity == "critical") else "warning"


def level_of_condition(event_type: str) -> Level:
    """A match may rate its condition otherwise, unless that is critical."""
    return "critical" if event_type == "device.lost" else "warning"


def judge(node: NodeState | None, known: bool, report: NodeCards | None = None) -> Health:
    """The report only adds what the engine has yet to read, so a view without one comes to the same verdict."""
    listed = ((each, each.data.gpu) for each in (report.conditions if report else ()))
    conditions = {each.condition: (each.type, gpu and (gpu.pci or gpu.uuid)) for each, gpu in listed}
    matches = node.matches if node else []
    if node:
        conditions |= {key: (each.type, each.slot) for key, each in node.conditions.items() if each.source != "/engine"}
        known &= SILENT not in node.conditions and DUPLICATED not in node.conditions and is_read(node)
    parts = {slot: "degraded" for _, slot in conditions.values() if slot}
    levels = {level_of_match(match.policy, match.stage) for match in matches}
    for match in matches:
        if level_of_condition(match.event.type) != "critical":
            conditions.pop(match.key, None)
        if match.in_incident and match.policy.takes_node_out and match.event.slot:
            parts[match.event.slot] = "faulty"
    levels |= {level_of_condition(kind) for kind, _ in conditions.values()} | {"healthy" if known else "unknown"}
    if report and any(card.lost for card in report.gpus):
        levels.add("critical")
    return Health(worst(levels), known, parts)


def component_trouble(node: NodeState) -> tuple[str | None, bool]:
    """The worst that is wrong with its ports, fans or power supplies, in words, and whether no job should start there.

    That is no fault of any GPU, but whoever is offered one needs to know.
    """
    held = [match for match in node.matches if match.in_incident and match.policy.takes_node_out]
    held = [match for match in held if _is_of_component(match.event)]
    if unfit := [match.message for match in held if match.stage == "active"]:
        return _and_more(unfit), True
    troubles = [describe(each) for each in node.conditions.values() if _is_of_component(each)]
    troubles = troubles or [f"had a fault lately: {match.message}" for match in held]
    return _and_more(troubles) if troubles else None, False


def _is_of_component(event: Event) -> bool:
    """A node that has too few ports cannot say which is absent."""
    return event.source != "/engine" and (event.type == "port.down" or event.component is not None)


def _and_more(troubles: list[str]) -> str:
    return ON_ITS_NODE + troubles[0] + (f" (and {len(troubles) - 1} more)" if troubles[1:] else "")


def is_read(node: NodeState) -> bool:
    """Whether the engine has the node's past. On a bus that came back empty it has none until the agent answers."""
    return node.stated or (bool(node.seen) and not any(sender.missed for sender in node.senders.values()))


def worst(levels: Iterable[Level]) -> Level:
    return min(levels, key=WORST_FIRST.index)


def count_nodes(state: State, beats: Mapping[str, Stored[Heartbeat]], engine_runs: bool, now: float) -> Counter[Level]:
    nodes = ((node, beats.get(name)) for name, node in state.nodes.items() if name != FLEET)
    return Counter(judge(node, engine_runs and not stale_reason(beat, now)).level for node, beat in nodes)
