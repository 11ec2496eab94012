"""Works out which machine speaks under a node's name, and whether the engine has all of its events.

A new sender may be the same machine after a reboot, its replacement, or a twin. Unless the old sender is known to have
stopped, the engine asks the node to restate. Every agent with that name answers, and one that does not is gone.
"""

import zlib

from gpu_watchdog.engine.core import ladders, limits, matches
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, Levels, sender_of
from gpu_watchdog.model.events.conditions import is_from_agent, key_of, omitted
from gpu_watchdog.model.events.decisions import NodeReporting
from gpu_watchdog.model.events.machines import NodeDuplicated, NodeReplaced, NodeUnique
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import DUPLICATED, HOLD, SILENT, Match, NodeState, Sender

GONE_AFTER = 3
"""Unanswered requests. Twins answer in any order, so one that runs may be two behind."""
TWIN_GONE_AFTER = 5
"""Times `silent_after`, as well. A known twin may only be rebooting."""
LONGEST_PAUSE = 120.0
# An event that arrives this late comes from an agent's backlog, or from a slow clock.
LATE = 10.0
_MAX_SENDERS = 8
_MAX_CARDS = 64


def hear(world: World, event: Event) -> None:
    """Call it for each event from a node."""
    name, node = event.node, world.state.nodes[event.node]
    _follow_lag(world, event)
    if (key := event.sender) is not None:
        sender = node.senders.get(key) or _arrive(node, event, key)
        sequence = event.agentseq or 0
        if sequence > sender.sequence + 1:
            sender.missed = (sender.missed or (sender.sequence + 1,))[0], sequence - 1
        sender.sequence, sender.heard, sender.unanswered = sequence, world.now, 0
        if event.type == "agent.restated" and len(node.senders) > 1:
            _call_roll(world, name, key)
        # Otherwise the next question has its time already.
        node.stated &= node.is_known_whole or node.ask_at is not None
        # Its heartbeat is read only some seconds later.
        if SILENT in node.conditions and event.type != "agent.stopped":
            world.decide(NodeReporting(node=name, condition=SILENT))
    if key is not None or event.type.startswith("agent."):
        node.unnumbered = key is None and not node.senders
    if node.stopped != (stopped := event.type == "agent.stopped" and len(node.senders) < 2):
        node.stopped = stopped
        world.recount(name)


def _follow_lag(world: World, event: Event) -> None:
    """A backlog's lag shrinks from event to event, and a slow clock's stays the same."""
    lag = world.now - event.time.timestamp()
    if lag <= LATE:
        world.lags.pop(event.node, None)
    elif abs(lag - world.lags.get(event.node, (0, 0))[0]) > LATE:
        world.lags[event.node] = lag, world.now


def _arrive(node: NodeState, event: Event, key: str) -> Sender:
    sender = Sender(agent=event.agentid or "", boot=event.bootid)
    # Nothing is missed if this is the first event of its boot, or an older engine has read the others.
    if event.type == "node.rebooted" or node.unnumbered:
        sender.sequence = event.agentseq or 0
    if len(node.senders) == 1 and node.is_away:
        node.senders.clear()
    elif len(node.senders) == _MAX_SENDERS:
        node.senders.popitem()
    node.senders[key] = sender
    node.excused = {key: each for key, each in node.excused.items() if each.boot in (None, sender.boot)}
    if DUPLICATED not in node.conditions:
        node.unsure_since = node.ask_at = None
    return sender


def _call_roll(world: World, name: str, answered: str) -> None:
    node = world.state.nodes[name]
    patience = TWIN_GONE_AFTER * world.settings.silent_after if DUPLICATED in node.conditions else 0
    for key, other in list(node.senders.items()):
        other.unanswered += key != answered
        if other.unanswered >= GONE_AFTER and world.now - other.heard >= patience:
            del node.senders[key]
    if answered != next(reversed(node.senders)) and DUPLICATED not in node.conditions:
        names = sorted([name, *node.aliases])
        world.decide(NodeDuplicated(node=name, condition=DUPLICATED, names=names))
    elif len(node.senders) == 1 and DUPLICATED in node.conditions:
        world.decide(NodeUnique(node=name, condition=DUPLICATED))
    elif node.recreated and DUPLICATED in node.conditions:
        # The scheduler's node may be either machine.
        node.recreated, world.unsettled[name] = False, None


def compare(world: World, event: Event, levels: Levels) -> None:
    """A machine is its GPUs. Where those are not known, the scheduler's id of the node decides."""
    name, node = event.node, world.state.nodes[event.node]
    cards = [zlib.crc32(uuid.encode()) for uuid in (levels.cards or {}).values()]
    if (
        node.cards
        and set(cards).isdisjoint(node.cards)
        and any(each.type == "device.lost" for each in levels.conditions or ())
    ):
        # The card that would show it to be the same machine may be the one that is lost.
        cards = []
        # So it may as well be another, whose faults nobody has overruled.
        for key in [key for key in node.excused if key in node.conditions]:
            if node.conditions[key].agentid != event.agentid:
                del node.excused[key], node.conditions[key]
    if cards and node.cards:
        replaced = set(cards).isdisjoint(node.cards)
    else:
        replaced = node.recreated and not all(_is_from(event, match) for match in node.matches)
    if replaced:
        _replace(world, event, levels)
    node.cards = list(dict.fromkeys([*cards, *node.cards]))[:_MAX_CARDS]
    if node.recreated:
        node.recreated, world.unsettled[name] = False, None


def _replace(world: World, event: Event, levels: Levels) -> None:
    name, node = event.node, world.state.nodes[event.node]
    for key in omitted(node.conditions, levels):
        del node.conditions[key]

    def is_old(match: Match) -> bool:
        lasts = match.condition_open and match.key in node.conditions
        return not (lasts or match.policy.rule == HOLD or _is_from(event, match))

    world.decide(NodeReplaced(node=name))
    ladders.close(world, name, "another machine has taken its place", replaced=True)
    matches.dismiss(world, name, "another machine has taken its place", is_old)
    matches.end_override(world, name)
    node.cards, node.cordons, node.excused = [], [], {}
    forget_counts(world, name)


def _is_from(event: Event, match: Match) -> bool:
    return match.origin is not None and sender_of(match.origin.agent, match.origin.boot) == event.sender


def end_excuses(node: NodeState, event: Event, levels: Levels | None, shared: bool) -> None:
    """A release covers one occurrence. Its end may have been missed, and a twin's fault is another."""
    since = {each.condition: each.since for each in (levels and levels.conditions) or ()}
    raised = {key_of(event): event.time} if is_from_agent(event.type) else {}
    for key, time in (since | raised).items():
        cause = node.conditions.get(key) if key in node.excused else None
        if cause and cause.time != time and ((shared and raised) or (event.agentid and event.agentid == cause.agentid)):
            del node.excused[key], node.conditions[key]


def on_new_cards(node: NodeState, event: Event, levels: Levels | None) -> list[Event]:
    """Replaces and returns the open conditions that it shows on another card. No release has covered those.

    An agent that has lost its state cannot say that the card was replaced, so the old condition never clears.
    """
    listed = (each for each in (levels and levels.conditions) or () if each.condition in node.conditions)
    found = []
    for new in (each for each in (event, *(each.as_event(event) for each in listed)) if is_from_agent(each.type)):
        if (old := node.conditions.get(key := key_of(new))) and matches.is_on_new_card(old, new):
            node.conditions[key] = limits.trimmed(new)
            node.excused.pop(key, None)
            found.append(new)
    return found


def forget_counts(world: World, name: str) -> None:
    for key in [key for key in world.state.tallies if f" {name!r} " in key]:
        world.state.tallies.remove(key)


def forget_machine(node: NodeState) -> None:
    """Whichever machine speaks next is asked for everything."""
    node.conditions = {key: each for key, each in node.conditions.items() if not is_from_agent(each.type)}
    node.senders, node.cards, node.seen, node.excused, node.stated = {}, [], [], {}, False


def take_missed(node: NodeState, event: Event) -> range:
    """The events that a restatement makes up for."""
    if (sender := node.senders.get(event.sender or "")) is None or sender.missed is None:
        return range(0)
    (first, last), sender.missed = sender.missed, None
    return range(first, last + 1)


def listed(world: World, name: str, levels: Levels) -> None:
    """The node has listed its conditions. While that leaves doubt it is asked again, less and less often."""
    node = world.state.nodes[name]
    node.stated = True
    if node.is_known_whole and not omitted(node.conditions, levels):
        node.unsure_since = node.ask_at = None
    else:
        node.unsure_since = node.unsure_since or world.now
        node.ask_at = world.now + min((world.now - node.unsure_since) / 4, LONGEST_PAUSE)
        wake(world, name)


def wake(world: World, name: str) -> None:
    node = world.state.nodes[name]
    if node.ask_at is not None and node.ask_at <= world.now:
        node.stated, node.ask_at = False, None
        world.state.nodes.edit(name)
    world.timers.set("node", name, node.ask_at)


def is_ahead(beat: Heartbeat, node: NodeState) -> bool:
    """Whether the heartbeat speaks of an event that the engine has not read."""
    if beat.sender is None or not beat.agentseq:
        return False
    return beat.sender not in node.senders or node.senders[beat.sender].sequence < beat.agentseq
