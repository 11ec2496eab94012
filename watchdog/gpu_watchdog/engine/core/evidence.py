"""Decides which of a node's faults an event shows to be gone."""

from gpu_watchdog.engine.core import matches
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, Levels
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.conditions import key_of
from gpu_watchdog.model.state import Match

_WATCHES_AGAIN = ("agent.started", "agent.resumed")
_CARD_LEAVES = ("device.replaced", "device.removed")
_BLIND = ("node.silent", "node.unwatched", "driver.unavailable")


def apply(world: World, event: Event, cleared: list[Event], levels: Levels | None, shared: bool) -> None:
    """`cleared` are the conditions that it ended. From a `shared` name, nothing else counts."""
    node = world.state.nodes[event.node]
    keys = {key_of(raising) for raising in cleared}
    watched_again = event.type in _WATCHES_AGAIN or any(raising.type in _BLIND for raising in cleared)
    for match in list(node.matches):
        is_drill = match.event.data.get("drill")
        if event.data.get("drill") and not is_drill:
            continue
        awaited = _awaited(match, event, levels) if match.awaits_event and not shared else None
        if has_left := not shared and _card_has_left(match, event, levels):
            match.card, match.shown = None, 0
        if awaited or (match.condition_open and match.key in keys):
            match.condition_open &= match.key not in keys
            match.awaits_event &= not awaited
            match.evidence = awaited or describe(event)
            _fault_cleared(world, match, event, has_left)
        # Time in which nobody watched is no part of a probation.
        elif watched_again and match.stage in ("probation", "served"):
            matches.enter(world, match, "probation", match.policy.probation)
        elif watched_again and match.stage == "active" and match.due and not is_drill:
            matches.enter(world, match, "active", match.policy.probation)


def apply_past(world: World, event: Event) -> None:
    """An event that the agent has restated, which may be older than a fault."""
    for match in list(world.state.nodes[event.node].matches):
        origin = match.origin
        is_later = origin and (origin.agent != event.agentid or origin.sequence < (event.agentseq or 0))
        if match.awaits_event and is_later and (awaited := _awaited(match, event, None)):
            match.awaits_event, match.evidence = False, awaited
            _fault_cleared(world, match, event, _card_has_left(match, event, None))


def _awaited(match: Match, event: Event, levels: Levels | None) -> str | None:
    """In words, if the event is or implies one that the match waits for.

    A node with no disk cannot tell that it has rebooted or has a new card, and any event may have been missed.
    """
    until, slot = match.policy.until, match.event.slot
    boots = {match.origin and match.origin.boot, event.bootid}
    if "node.rebooted" in until and (event.type == "node.rebooted" or (len(boots) == 2 and all(boots))):
        return "the node rebooted"
    if event.type in until and (event.slot == slot or not event.slot or not slot):
        return describe(event)
    if event.type in _CARD_LEAVES and event.slot == slot:
        return describe(event)
    return "the GPU was replaced" if _card_has_left(match, event, levels) else None


def _card_has_left(match: Match, event: Event, levels: Levels | None) -> bool:
    if event.type in _CARD_LEAVES and event.slot == match.event.slot:
        return True
    cards = {match.card, ((levels and levels.cards) or {}).get(match.event.slot or "")}
    return len(cards) == 2 and all(cards)


def _fault_cleared(world: World, match: Match, event: Event, card_has_left: bool) -> None:
    node = world.state.nodes.edit(event.node)
    if not match.in_incident and match.condition_open:
        # The event in `until` came, but did not clear it.
        match.awaits_event, match.origin = bool(match.policy.until), matches.origin_of(node, event)
    elif not match.in_incident:
        if match.policy.until and not match.awaits_event:
            world.state.tallies.remove(match.group)
        matches.end(world, match, "")
    elif not (match.condition_open or match.awaits_event or match.policy.manual):
        if match.policy.until:
            world.state.tallies.remove(match.group)
        if match.policy.probation or match.policy.check:
            matches.enter(world, match, "probation", match.policy.probation)
        elif card_has_left and match.policy.takes_node_out:
            # The new card's own faults come later in the same poll.
            matches.enter(world, match, "served")
        else:
            matches.finish(world, match)
