"""Which nodes are part of the fleet: their heartbeats, the scheduler's list of them, and their retirement."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpu_watchdog.engine.core import cordons, ladders, machines, matches, overrides, renames
from gpu_watchdog.engine.core.inputs import Heartbeats, Roster
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.allocations import Allocation
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.decisions import NodeReporting, NodeSilent
from gpu_watchdog.model.events.machines import NodeRetired, NodeUnwatched
from gpu_watchdog.model.state import HOLD, SILENT, NodeState, Presence
from gpu_watchdog.model.text import format_duration, one_line

FORGOTTEN = "forgotten "
"""With the scheduler's name of a node, the key of a memo: it keeps a cordon of ours, and that is no news."""
_OUT = ("applying", "held", "releasing", "orphaned")
REGISTERS_WITHIN = 3
"""Times `silent_after`. Deleting a Node stops its agent's pod, and the same machine may register again."""
_LISTED: dict[str, Presence] = {"down": "down", "off": "off", "gone": "gone"}


def heartbeats(world: World, changes: Heartbeats) -> None:
    nodes = world.state.nodes
    for name, labels in changes.heard.items():
        renames.adopt(world, name)
        if SILENT in world.enrol(name, labels).conditions:
            world.decide(NodeReporting(node=name, condition=SILENT))
    for name in changes.ahead:
        if name in nodes and nodes[name].ask_at is None:
            nodes.edit(name).stated = False
    moved = _new_names(world, changes.silent)
    for name, seconds in changes.silent.items():
        if name in nodes and is_new_silence(nodes[name], refused := changes.refused.get(name)):
            _fell_silent(world, name, seconds, moved.get(name), refused)
    for name in changes.watching:
        if name in nodes and SILENT not in nodes[name].conditions:
            matches.agent_is_watching(world, name)


def is_new_silence(node: NodeState, refused: str | None) -> bool:
    """Whether it is yet to be reported. It is reported again when heartbeats stop or resume while no event comes."""
    return SILENT not in node.conditions or bool(refused) != bool(node.refused)


def _fell_silent(world: World, name: str, seconds: float, new_name: str | None, refused: str | None) -> None:
    node = world.state.nodes.edit(name)
    is_out = node.cordon is not None and node.cordon.phase in _OUT
    if reason := why_gone(node) or (new_name and not is_out and f"its agent now reports as {new_name}"):
        retire(world, name, reason)
    elif node.may_be_silent or (node.ladder and node.ladder.is_rebooting and not refused):
        node.stopped = True
        world.recount(name)
    else:
        refused = refused and one_line(refused, 200)
        event = world.decide(NodeSilent(node=name, condition=SILENT, seconds=int(seconds), refused=refused))
        if SILENT in node.conditions:
            # It is the same condition, so no rule acts on it again.
            node.conditions[SILENT] = event
        world.timers.set("node", name, world.now + world.settings.forget_after)


def _new_names(world: World, silent: dict[str, float]) -> dict[str, str]:
    """For those whose agent and GPUs report under another name. A clone has the same agent id, but other GPUs."""
    nodes = world.state.nodes

    def identities(name: str) -> set[tuple[str, int]]:
        return {(sender.agent, card) for sender in nodes[name].senders.values() for card in nodes[name].cards}

    lost = {identity: name for name in silent if name in nodes for identity in identities(name)}
    agents = {agent for agent, _ in lost}
    return {
        lost[identity]: name
        for name, node in (nodes.items() if lost else ())
        if any(sender.agent in agents for sender in node.senders.values()) and node.is_living and name not in silent
        for identity in identities(name) & lost.keys()
    }


def roster(world: World, changes: Roster) -> None:
    if world.budget.awaits_roster:
        world.budget.awaits_roster, world.budget.changed = False, True
        world.unsettled |= {name: None for name, node in world.state.nodes.items() if node.cordon}
    for name, listed in changes.nodes.items():
        if name in world.state.nodes:
            place(world, name, presence_of(world.state.nodes[name], listed), listed.id if listed else None)
    for name in changes.unwatched:
        if world.record_of(name) is None:
            world.enrol(name, None).presence = "up"
            world.decide(NodeUnwatched(node=name, condition=SILENT))


def presence_of(node: NodeState, listed: Allocation | None) -> Presence:
    if listed:
        return _LISTED.get(listed.presence, "up")
    was_there = node.cordon is not None and (node.cordon.announced or node.cordon.phase == "orphaned")
    return "deleted" if was_there or node.presence not in (None, "unlisted") else "unlisted"


def place(world: World, name: str, presence: Presence, scheduler_id: str | None) -> None:
    node = world.state.nodes.edit(name)
    is_new = bool(scheduler_id) and node.scheduler_id not in (None, scheduler_id)
    if (is_new or presence == "deleted") and node.cordon and node.cordon.announced:
        # A second cordon for the same fault is no new offence.
        node.overridden = True
    if is_new:
        # Our cordon went with the old object, and only the node's agent can say whether the faults did too.
        node.recreated = any(match.policy.takes_node_out and match.policy.rule != HOLD for match in node.matches)
        node.stated, node.ask_at = node.stated and not node.recreated, None
        node.ending = "the scheduler's node was deleted and created again"
        if node.cordon and node.cordon.phase in ("held", "orphaned"):
            cordons.move(world, name, "releasing")
    elif presence == "deleted":
        node.ending = "the scheduler has deleted the node"
        if node.presence != "deleted" and any(match.policy.takes_node_out for match in node.matches):
            node.expected_until = world.now + REGISTERS_WITHIN * world.settings.silent_after
        if node.cordon and node.cordon.phase == "orphaned":
            cordons.move(world, name, "releasing")
    elif presence in ("off", "gone") and node.presence != presence:
        overrides.powered_down(world, name)
    elif node.presence == "unlisted" and node.cordon and node.cordon.phase == "failed":
        node.cordon.retry_at = world.now
    node.presence, node.scheduler_id = presence, scheduler_id or node.scheduler_id
    world.recount(name)
    if node.matches or node.cordon:
        world.unsettled[name] = None
    review(world, name)


def why_gone(node: NodeState) -> str | None:
    """Why the node has left the fleet, should its agent be gone too. A machine that will return keeps its history."""
    if node.is_held:
        return None
    wanted_out = node.cordon is not None or any(match.policy.takes_node_out for match in node.matches)
    has_history = node.matches or node.excused or node.cordons
    if node.presence == "deleted" and node.expected_until is None:
        return "the scheduler has deleted the node"
    if node.presence == "gone" or (node.presence == "off" and not (wanted_out or has_history)):
        return "the scheduler has powered the node down"
    if node.presence == "unlisted" and node.stopped and not wanted_out:
        return "its agent has stopped, and the scheduler does not list it"
    if node.stopped and node.ending and not (node.senders or node.unnumbered or node.matches or node.cordon):
        return "it is no longer out, and no agent reports it"
    return None


def review(world: World, name: str) -> None:
    """Retires the node if it has left, or has been silent for `forget_after` and is not out for a fault."""
    node = world.state.nodes[name]
    if node.expected_until is not None and node.expected_until <= world.now:
        world.state.nodes.edit(name).expected_until = None
    world.timers.set("node", name, node.expected_until)
    silent = node.conditions.get(SILENT)
    # The scheduler may be about to list a node that has only just joined.
    if (silent or (node.stopped and node.presence != "unlisted")) and (reason := why_gone(node)):
        retire(world, name, reason)
    elif silent and silent.type == NodeSilent.type:
        due = silent.time.timestamp() + world.settings.forget_after
        if due > world.now or (node.cordon and node.cordon.phase not in ("failed", "waiting")):
            world.timers.set("node", name, due if due > world.now else world.now + 3600)
        else:
            drop(world, name, f"forgotten after {format_duration(world.settings.forget_after)} of silence")


def retire(world: World, name: str, reason: str) -> None:
    """A cordon is lifted first, for the next machine of that name. Its end leads to another review."""
    node = world.state.nodes.edit(name)
    if node.cordon and node.cordon.phase in _OUT:
        ladders.close(world, name, reason)
        matches.dismiss(world, name, reason)
        machines.forget_machine(node)
        node.stopped, node.recreated = True, False
        world.recount(name)
        if node.cordon.phase == "orphaned":
            cordons.move(world, name, "releasing")
    else:
        drop(world, name, reason)


def drop(world: World, name: str, reason: str) -> None:
    """The scheduler is left as it is."""
    ladders.close(world, name, reason)
    matches.dismiss(world, name, reason)
    machines.forget_counts(world, name)
    world.decide(NodeRetired(node=name, reason=reason))
    cordon = world.remove(name).cordon
    if cordon and cordon.phase in _OUT and world.settings.scheduler:
        world.remember(FORGOTTEN + world.names.of(name))


@contextmanager
def recalled(world: World, retired: Event) -> Iterator[None]:
    """Rules need a record to match on, even if it is the news that the node has none."""
    world.enrol(retired.node, retired.data.get("labels"))
    yield
    for match in list(world.state.nodes[retired.node].matches):
        matches.end(world, match, "the node has retired")
    world.remove(retired.node)
