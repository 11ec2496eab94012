"""Moves a node's record to a new name that stands for the same node of the scheduler, such as its full host name."""

from gpu_watchdog.engine.core import matches
from gpu_watchdog.engine.core.world import Kind, World
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.machines import NodeRenamed
from gpu_watchdog.model.state import NodeState

_KEYED_BY_GROUP: dict[str, Kind] = {"incidents": "incident", "tallies": "tallies", "memos": "memos"}


def adopt(world: World, name: str) -> None:
    """Call it before `name` is enrolled. It may have a record already, after an upgrade."""
    for old in world.namesakes(name):
        _move(world, old, name)


def _move(world: World, old: str, new: str) -> None:
    state = world.state

    def regroup(key: str) -> str:
        return key.replace(f" {old!r} ", f" {new!r} ", 1)

    def renamed(event: Event) -> Event:
        return event.model_copy(update={"data": event.data | {"node": new}}) if event.node == old else event

    doubled = {each.group for each in state.nodes[old].matches if regroup(each.group) != each.group}
    matches.dismiss(
        world, old, f"it is now {new}", lambda each: each.group in doubled and regroup(each.group) in world.members
    )
    node = world.remove(old)
    incidents = [state.incidents[group] for group in {match.group for match in node.matches if match.in_incident}]
    steps = (step.match for step in (node.steps | node.under_way("run")).values() if step.match)
    for match in (*node.matches, *steps, *(incident.first for incident in incidents)):
        match.event = renamed(match.event)
        if match.group in state.incidents:
            state.incidents.edit(match.group)
        match.group = regroup(match.group)
    node.conditions = {key: renamed(event) for key, event in node.conditions.items()}
    for kind, timer in _KEYED_BY_GROUP.items():
        table = state.tables[kind]
        for key in [key for key in table if regroup(key) != key]:
            table.put(regroup(key), table[key])
            table.remove(key)
            world.timers.set(timer, regroup(key), 0)
    for key in [key for key, silence in state.silences.items() if old == silence.node or old in silence.more_nodes]:
        state.silences.edit(key).more_nodes.add(new)
    for key in [key for key, notice in state.notices.items() if notice.notification.node == old]:
        state.notices.edit(key).notification.node = new
    for fault in world.faults_on(old):
        world.move_fault(fault, new)
    is_news = new not in node.aliases
    node = state.nodes.put(new, _merged(node, world.remove(new)) if new in state.nodes else node)
    node.aliases = [*(each for each in node.aliases[-3:] if each not in (old, new)), old]
    world.index(new)
    # Otherwise it may be twins, which take turns.
    if is_news:
        node.stated = False
        world.decide(NodeRenamed(node=new, previous=old))


def _merged(old: NodeState, new: NodeState) -> NodeState:
    new.matches, new.conditions = old.matches + new.matches, old.conditions | new.conditions
    new.ladder, new.clients_stopped = new.ladder or old.ladder, new.clients_stopped or old.clients_stopped
    if old.cordon and not (new.cordon and new.cordon.announced):
        new.cordon, new.steps = old.cordon, new.steps | old.steps
    return new
