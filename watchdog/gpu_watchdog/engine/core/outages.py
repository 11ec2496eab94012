"""Keeps an outage of the network from spending the cordon budget.

A switch or a subnet manager takes the ports of many nodes down at once, and those nodes are not at fault. So a fault
that may be shared waits a moment for others. While many have it that began together, it does not take its node out.
"""

from gpu_watchdog.engine.core import faults, notices
from gpu_watchdog.engine.core.budget import WHOLE_FLEET
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.events.catalog import CATALOG, cleared_by, typed
from gpu_watchdog.model.faults import MANY, WAVE_GAP, Fault, Symptom, kind_of
from gpu_watchdog.model.state import Match, NodeState

GATHER = 15.0
"""Three times the pace at which agents read their ports."""
_REVIEW = 60.0
_REBOOT = 900.0
"""How long an outage's nodes wait for those that have gone away."""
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
    may_be_shared = match.shared_at is not None and world.budget.sizes[WHOLE_FLEET] >= MANY
    if may_be_shared and not is_out and match.outage != "suspected":
        # What follows an outage is no relapse of the node's own, so it gets the rule's `for` again.
        wait = max(GATHER, match.policy.wait) if match.outage else GATHER
        match.outage, match.acts_at = "suspected", max(match.acts_at, world.now + wait)


def review(world: World, name: str) -> bool:
    """Returns whether a fault has turned out to be the node's own."""
    node, is_own = world.state.nodes[name], False
    for match in [each for each in node.matches if each.outage or (each.stage == "active" and _is_down(each))]:
        found = faults.find(world, name, world.state.incidents[match.group].id)
        was_shared = bool(found and found[0].outage)
        # What was once part of an outage is looked at again, since nodes that were away may return.
        if not (match.outage or was_shared):
            continue
        world.state.nodes.edit(name)
        if match.stage != "active":
            match.outage = "confirmed" if match.outage == "confirmed" or was_shared else None
        elif match.outage == "confirmed":
            if match.condition_open and not _witnesses(world, match, with_absent=node.is_away):
                # The last few nodes must not be taken out just before they recover, or while the others reboot.
                wait = _REBOOT if _witnesses(world, match, with_absent=True) else _REVIEW
                match.outage, match.acts_at = "suspected", world.now + wait
        elif others := _witnesses(world, match, with_absent=node.is_away and bool(match.outage)):
            _confirm(world, node, match, found)
            world.unsettled |= {each: None for each in sorted(others) if _is_suspected(world.state.nodes[each])}
        elif match.outage and match.acts_at <= world.now:
            match.outage, is_own = None, True
            if was_shared and node.is_held:
                # As one that came during the hold, so that its release does not overrule this.
                node.matches[:] = [*(each for each in node.matches if each is not match), match]
            if not node.cordon:
                notices.notify_updated(world, name)
        if (match.outage or was_shared) and match.condition_open:
            world.timers.set("node", name, world.now + _REVIEW)
    return is_own


def _is_suspected(node: NodeState) -> bool:
    return any(match.outage == "suspected" for match in node.matches)


def _confirm(world: World, node: NodeState, match: Match, found: tuple[Fault, Symptom] | None) -> None:
    is_out = node.cordon and not match.outage
    match.outage = "confirmed"
    if is_out:
        node.ending = "its fault is part of a network outage"
    if found:
        fault, symptom = found
        wave = next((each for each in reversed(fault.waves) if kind_of(each) == symptom.kind), None)
        world.state.faults.edit(fault.id).outage = wave
    if is_out or not node.cordon:
        node.aftermath = None
        notices.notify_updated(world, match.event.node)


def _witnesses(world: World, match: Match, with_absent: bool) -> set[str]:
    """Enough nodes for an outage, which have its event now and since about the same time; or else none.

    Nothing is known of an absent node's ports. It may delay a cordon, or vouch for a node that went away with it, but
    it lifts no cordon.
    """
    kind, began, alike = match.event.type, match.shared_at or 0, set[str]()
    for time in (began, began - WAVE_GAP, began + WAVE_GAP):
        names, recovered = world.sharing.get((kind, time // WAVE_GAP), {}), []
        for name in names:
            node = world.state.nodes.get(name) or NodeState()
            times = [each.shared_at or 0 for each in node.matches if each.event.type == kind and _is_present(each)]
            is_known = with_absent or not (node.is_away or node.is_missing)
            if not any(each // WAVE_GAP == time // WAVE_GAP for each in times):
                recovered.append(name)
            elif is_known and any(abs(each - began) <= WAVE_GAP for each in times):
                alike.add(name)
            if len(alike) >= MANY:
                break
        for name in recovered:
            del names[name]
        if len(alike) >= MANY:
            return alike
    return set()


def _is_present(match: Match) -> bool:
    if match.shared_at is None or cleared_by(match.event.type):
        return _is_down(match)
    # A bad cable goes on flapping after its node is out.
    return match.stage == "counted" or (match.stage == "active" and bool(match.outage or not match.keeps_node_out))


def _is_down(match: Match) -> bool:
    return match.shared_at is not None and match.condition_open
