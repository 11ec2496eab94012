"""Keeps an outage of the network from spending the cordon budget.

A switch or a subnet manager takes the ports of many nodes down at once, and those nodes are not at fault. So a fault
that may be shared waits a moment for others. If they make an outbreak, none of them takes its node out until it ends.
"""

from itertools import islice

from gpu_watchdog.engine.core import faults, notices
from gpu_watchdog.engine.core.budget import WHOLE_FLEET
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.catalog import CATALOG
from gpu_watchdog.model.faults import MANY, WAVE_LENGTH, Fault, Symptom, kind_of
from gpu_watchdog.model.state import Match

GATHER = 15.0
"""Three times the pace at which agents read their ports."""
_REVIEW = 60.0


def suspect(world: World, match: Match) -> None:
    """For a match that joins an incident and takes its node out."""
    model = CATALOG.get(match.event.type)
    if model and model.may_be_shared and world.budget.sizes[WHOLE_FLEET] >= MANY:
        match.outage, match.acts_at = "suspected", max(match.acts_at, world.now + GATHER)


def review(world: World, name: str) -> None:
    node = world.state.nodes[name]
    for match in (each for each in node.matches if each.outage):
        found = faults.find(world, name, world.state.incidents[match.group].id)
        is_due = match.acts_at <= world.now
        wave = found and _outage_of(world, *found, is_due)
        if found and wave and found[0].outage != wave:
            world.state.faults.edit(found[0].id).outage = wave
        outage = "confirmed" if wave else None if is_due else match.outage
        if outage != match.outage:
            world.state.nodes.edit(name)
            match.outage = outage
            if outage and not node.cordon:
                node.aftermath = None
                notices.notify_updated(world, name)
        if outage == "confirmed":
            world.timers.set("node", name, world.now + _REVIEW)


def _outage_of(world: World, fault: Fault, symptom: Symptom, look: bool) -> str | None:
    """It is remembered for a while, so that the last few nodes to recover are not taken out just before they do."""
    if (wave := next((each for each in reversed(fault.waves) if kind_of(each) == symptom.kind), None)) is None:
        return None
    key, members = f"outage {wave}", world.waves[wave].values()
    is_known = key in world.state.memos
    if look and len(list(islice((each for each in members if _is_alike(each, symptom)), MANY))) == MANY:
        world.remember(key, seconds=2 * _REVIEW)
        if not is_known:
            world.unsettled |= dict.fromkeys(each.node for each in members)
        return wave
    return wave if is_known else None


def _is_alike(fault: Fault, symptom: Symptom) -> bool:
    """By when it began too: an engine that catches up reads the faults of several days at once."""
    alike = (each for each in fault.remaining if each.takes_node_out and each.kind == symptom.kind)
    return any(abs(each.began - symptom.began) <= WAVE_LENGTH for each in alike)
