"""Keeps an outage of the network from spending the cordon budget.

A switch or a subnet manager takes the ports of many nodes down at once, and those nodes are not at fault. So a fault
that may be shared waits a moment for others. While many have it that began together, it does not take its node out.
"""

from gpu_watchdog.engine.core import faults, notices
from gpu_watchdog.engine.core.budget import WHOLE_FLEET
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.events.catalog import CATALOG, typed
from gpu_watchdog.model.faults import MANY, WAVE_GAP, kind_of
from gpu_watchdog.model.state import Match, NodeState

GATHER = 15.0
"""Three times the pace at which agents read their ports."""
_REVIEW = 60.0
_SHAREABLE = {name for name, model in CATALOG.items() if model.may_be_shared is not EventData.may_be_shared}


def note(world: World, match: Match, event: Event) -> None:
    """For each event that a match is given, so that one which still waits for its `for` or `count` is a witness too."""
    if event.type in _SHAREABLE and (data := typed(event)) and data.may_be_shared():
        # By the event's own time: an engine that catches up reads the faults of several days at once.
        match.shared_at = min(event.time.timestamp(), world.now)
        world.index_shared(event.node, match)
    else:
        match.shared_at = match.outage = None


def suspect(world: World, match: Match) -> None:
    """For a match that becomes active and takes its node out. An outage frees no node that is out for it already."""
    is_out = match.in_incident and not match.outage and world.state.nodes[match.event.node].cordon
    if match.shared_at is not None and not is_out and world.budget.sizes[WHOLE_FLEET] >= MANY:
        match.outage, match.acts_at = "suspected", max(match.acts_at, world.now + GATHER)


def review(world: World, name: str) -> None:
    node = world.state.nodes[name]
    for match in [each for each in node.matches if each.outage]:
        world.state.nodes.edit(name)
        if match.stage != "active":
            match.outage = None
        elif match.outage == "confirmed":
            if match.condition_open and not _is_shared(world, match):
                # The last few nodes to recover must not be taken out just before they do.
                match.outage, match.acts_at = "suspected", world.now + _REVIEW
        elif match.acts_at <= world.now:
            _decide(world, node, match)
        if match.outage and match.condition_open:
            world.timers.set("node", name, world.now + _REVIEW)


def _decide(world: World, node: NodeState, match: Match) -> None:
    name, match.outage = match.event.node, "confirmed" if _is_shared(world, match) else None
    found = faults.find(world, name, world.state.incidents[match.group].id)
    if found and match.outage:
        fault, symptom = found
        wave = next((each for each in reversed(fault.waves) if kind_of(each) == symptom.kind), None)
        world.state.faults.edit(fault.id).outage = wave
        if not node.cordon:
            node.aftermath = None
    elif found and found[0].outage and node.is_held:
        # As one that came during the hold, so that its release does not overrule this.
        node.matches[:] = [*(each for each in node.matches if each is not match), match]
    if not node.cordon:
        notices.notify_updated(world, name)


def _is_shared(world: World, match: Match) -> bool:
    """Whether many nodes have its event now, and since about the same time."""
    began, alike = match.shared_at or 0, set()
    for time in (began, began - WAVE_GAP, began + WAVE_GAP):
        names, recovered = world.sharing.get(time // WAVE_GAP, {}), []
        for name in names:
            node = world.state.nodes.get(name)
            present = [each for each in (node.matches if node else ()) if _is_present(each)]
            if not present:
                recovered.append(name)
            elif any(e.event.type == match.event.type and abs((e.shared_at or 0) - began) <= WAVE_GAP for e in present):
                alike.add(name)
            if len(alike) >= MANY:
                break
        for name in recovered:
            del names[name]
    return len(alike) >= MANY


def _is_present(match: Match) -> bool:
    return match.shared_at is not None and match.stage in ("waiting", "counted", "active")
