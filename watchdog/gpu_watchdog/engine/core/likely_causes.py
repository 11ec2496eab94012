"""Names a node's failed fan or power supply in the messages about the heat or the power brake that it brings on."""

from gpu_watchdog.engine.core import faults, notices
from gpu_watchdog.engine.core.fault_text import BECAUSE
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.events.catalog import CATALOG, describe, typed
from gpu_watchdog.model.state import NodeState

_EXPLAINING = {name for name, model in CATALOG.items() if model.explains is not EventData.explains}


def with_cause(node: NodeState, event: Event, message: str) -> str:
    causes = [each for each in node.conditions.values() if each.type in _EXPLAINING]
    if not causes or BECAUSE in message or not (data := typed(event)):
        return message
    signs = [(each, cause.sign()) for each in causes if (cause := typed(each)) and data.sign().kind in cause.explains()]
    # A part that has failed says more than the redundancy that it took.
    causes = [each for each, sign in signs if sign.role == "cause"] or [each for each, _ in signs]
    more = f", and {len(causes) - 1} more" if causes[1:] else ""
    return f"{message}{BECAUSE}{describe(max(causes, key=lambda each: each.time))}{more}" if causes else message


def follow(world: World, name: str, raised: list[Event]) -> None:
    """A BMC is slow to read, so the cause is often seen after its effect."""
    if _EXPLAINING.isdisjoint(each.type for each in raised):
        return
    node = world.state.nodes[name]
    for match in node.matches:
        before, match.message = match.message, with_cause(node, match.event, match.message)
        found = match.in_incident and faults.find(world, name, world.state.incidents[match.group].id)
        if found and found[1].message == before != match.message:
            world.state.faults.edit(found[0].id)
            found[1].message = match.message
            notices.notify_worse(world, match)
