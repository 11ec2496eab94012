"""The life cycle of a rule's match: `for` and `count`, the incident, probation, and resolution."""

from collections.abc import Callable
from typing import Any

from gpu_watchdog.config.engine import OWNER
from gpu_watchdog.engine.core import faults, likely_causes, limits, notices, outages
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, Need
from gpu_watchdog.model.events.catalog import cleared_by, typed
from gpu_watchdog.model.events.conditions import fault_key, key_of
from gpu_watchdog.model.events.decisions import IncidentOpened, IncidentResolved
from gpu_watchdog.model.records import Excuse
from gpu_watchdog.model.remedies import Remedy
from gpu_watchdog.model.state import HOLD, Incident, Match, NodeState, Origin, Policy, Stage, Tally
from gpu_watchdog.model.text import format_duration

GRACE = 2.0
"""How long an action waits when the recovery may be right behind the fault."""
LONGEST_DRILL = 900.0
# Longer than an agent takes to reconnect.
RETURN_GRACE = 10.0
_BEYOND_A_RESET: dict[Need, Remedy] = {"reboot": "reboot", "inspect": "none", "replace": "none"}
HOLD_POLICY = Policy(rule=HOLD, severity="warning", cordon=True, notify_all=True, manual=True)


def matched(world: World, policy: Policy, group: str, event: Event, message: str) -> None:
    node = world.state.nodes.edit(event.node)
    lasting, key = bool(cleared_by(event.type)), key_of(event)
    if drill := event.data.get("drill"):
        policy = _drill_policy(policy, drill == "cordon")
        message = message if message.startswith("DRILL") else f"DRILL: {message}"

    message = likely_causes.with_cause(node, event, message)
    match = next((match for match in node.matches if match.key == key and match.group == group), None)
    origin = origin_of(node, event)
    # An event that was missed comes after later ones.
    is_latest = match is None or not _is_earlier(origin, match.origin)
    if match and is_latest and is_on_new_card(match.event, event):
        _follow_card(world, match, event, message)
    if match is None:
        if not limits.admits_match(world, event.node, policy):
            return
        stored = limits.trimmed(event)
        match = Match(id=world.new_id(), policy=policy, group=group, key=key, event=stored, message=message)
        node.matches.append(match)
        world.members[group].add(event.node)
    elif lasting and match.condition_open:
        return
    elif not match.in_incident:
        match.event, match.message, match.policy = limits.trimmed(event), message, policy
    elif match.policy.until and policy.until and not match.awaits_event:
        # The earlier fault has been fixed, so only this one's `until` applies.
        match.policy = match.policy.model_copy(update={"until": policy.until})
    if event.data.get("recovery") == "reboot_node" and "node.rebooted" in match.policy.until:
        # One rule covers many faults, and a reset does not fix this one.
        until = tuple(kind for kind in match.policy.until if kind != "device.reset")
        match.policy = match.policy.model_copy(update={"until": until})
    if match.policy.remedy in ("reset_gpu", "reboot") and (remedy := _remedy_asked_for(event)):
        match.policy = match.policy.model_copy(update={"remedy": remedy})
    match.shown = world.now
    outages.note(world, match, event)
    match.condition_open, match.awaits_event = lasting, bool(match.policy.until)
    if is_latest:
        # Between two runs of the agent, the card may have been replaced.
        known = match.card if _is_same_run(origin, match.origin) else None
        match.origin, match.card = origin, card_in(event) or known
    if policy.takes_node_out:
        node.excused.pop(fault_key(event), None)
    if match.stage != "active" and event.node in world.lags:
        match.acts_at = world.lags[event.node][1] + GRACE

    if match.in_incident:
        _add_symptom(world, match, event, message)
        _activate(world, match, event)
    elif not policy.wait:
        _count(world, match)
    elif match.stage == "counted" or match.due is None:
        enter(world, match, "waiting", policy.wait)


def card_in(event: Event) -> str | None:
    return (event.data.get("gpu") or {}).get("uuid")


def is_on_new_card(old: Event, new: Event) -> bool:
    """Whether they are about different GPUs in one slot."""
    cards = {card_in(old), card_in(new)}
    return len(cards) == 2 and all(cards) and old.slot == new.slot


def _is_earlier(origin: Origin | None, other: Origin | None) -> bool:
    return bool(origin and other and _is_same_run(origin, other) and origin.sequence < other.sequence)


def _is_same_run(origin: Origin | None, other: Origin | None) -> bool:
    return bool(origin and other and (origin.agent, origin.boot) == (other.agent, other.boot))


def _follow_card(world: World, match: Match, event: Event, message: str) -> None:
    """The card that is in the slot now is the one to reset, and to name in messages."""
    if match.in_incident:
        faults.follow_card(world, match, event, message)
        world.unsettled[event.node] = None
    match.event, match.message, match.card = limits.trimmed(event), message, card_in(event)


def _remedy_asked_for(event: Event) -> Remedy | None:
    """One rule covers many of the driver's verdicts, and some of them need more than its remedy."""
    if (event.type == "recovery.required" or "recovery" in event.data) and (data := typed(event)):
        return _BEYOND_A_RESET.get(data.sign().need)
    return None


def origin_of(node: NodeState, event: Event) -> Origin | None:
    """Another publisher's event is placed among those of the node's agent."""
    if event.agentid:
        return Origin(agent=event.agentid, boot=event.bootid, sequence=event.agentseq or 0)
    latest = next(reversed(node.senders.values()), None)
    return latest and Origin(agent=latest.agent, boot=latest.boot, sequence=latest.sequence)


def change_policy(world: World, match: Match, policy: Policy) -> None:
    """For a match that is not yet in an incident. The time that it has waited, or been counted, still counts."""
    world.state.nodes.edit(match.event.node)
    match.policy, match.awaits_event = policy, bool(policy.until)
    seconds = policy.wait if match.stage == "waiting" else policy.within
    if match.due is not None:
        match.due = min(match.due, world.now + seconds) if match.since is None else match.since + seconds
        world.timers.set("node", match.event.node, match.due)
    if match.stage == "counted" and _is_reached(world, match):
        _join_incident(world, match)


def allow_for_outage(world: World) -> None:
    """A `for` that ran out while the bus was down may have its recovery waiting in an outbox."""
    for name in {name for names in world.members.values() for name in names}:
        allow_for_recovery(world, name)


def allow_for_recovery(world: World, name: str) -> None:
    for match in world.state.nodes[name].matches:
        if match.stage == "waiting" and (match.due or 0) <= world.now:
            match.due = world.now + RETURN_GRACE
            world.state.nodes.edit(name)
            world.timers.set("node", name, match.due)


def wake(world: World, name: str) -> None:
    for match in list(world.state.nodes[name].matches):
        # Opening an incident adds other matches to it, and may end them at once.
        if not any(match is other for other in world.state.nodes[name].matches):
            continue
        if match.due is None or match.due > world.now:
            world.timers.set("node", name, match.due)
        elif match.stage == "waiting":
            pause = world.state.nodes[name].maintenance
            if pause and pause.until > world.now and match.event.source != "/engine":
                # The agent cannot see whether it has ended.
                world.timers.set("node", name, pause.until)
            else:
                _count(world, match)
        elif match.stage == "counted":
            end(world, match, "")
        elif match.event.data.get("drill"):
            world.state.nodes[name].conditions.pop(match.key, None)
            end(world, match, "the drill timed out")
        elif match.policy.takes_node_out or match.policy.check:
            due = match.due
            enter(world, match, "served")
            match.since = due
        else:
            finish(world, match)


def agent_is_watching(world: World, name: str) -> None:
    node = world.state.nodes[name]
    for match in node.served:
        if match.policy.check and match.policy.cordon and (match.overridden or (node.overridden and not node.cordon)):
            end(
                world,
                match,
                f"{match.evidence or 'the fault stayed away'}; the node is in service, so it was not checked",
            )
        elif match.policy.check:
            # A new id makes it a new step, so that an answer to an earlier request does not count.
            match.id = world.new_id()
            enter(world, match, "checking")
        else:
            _cured(world, match)


def dismiss(world: World, name: str, reason: str, which: Callable[[Match], bool] = lambda match: True) -> None:
    """End matches without evidence. A condition that is still open is not raised again until it has cleared."""
    for match in list(filter(which, world.state.nodes[name].matches)):
        world.state.tallies.remove(match.group)
        end(world, match, reason)


def finish(world: World, match: Match) -> None:
    """Its fault is gone, and its probation is over."""
    node = world.state.nodes[match.event.node]
    if node.is_known_whole and not (match.policy.takes_node_out and node.ladder and node.ladder.keeps_incidents):
        _cured(world, match)
    else:
        enter(world, match, "served")


def _cured(world: World, match: Match) -> None:
    node, policy = world.state.nodes[match.event.node], match.policy
    relapse = policy.probation and f"the fault stayed away for {format_duration(policy.probation)}"
    steps = (match.evidence, relapse or None, policy.check and f"check {policy.check} passed")
    end(world, match, reason := "; ".join(filter(None, steps)))
    # The kernel's log keeps the fault until the next boot.
    key, boot = fault_key(match.event), match.origin and match.origin.boot
    is_last = not any(other.policy.takes_node_out and fault_key(other.event) == key for other in node.matches)
    if policy.takes_node_out and not cleared_by(match.event.type) and is_last and boot and boot == node.boot:
        node.excused[key] = Excuse(reason=reason, cured=True, boot=boot)


def end(world: World, match: Match, reason: str) -> None:
    name = match.event.node
    node = world.state.nodes.edit(name)
    node.matches[:] = [other for other in node.matches if other is not match]
    if not any(other.group == match.group for other in node.matches):
        world.leave(match.group, name)
    if match.in_incident:
        if match.policy.takes_node_out:
            node.ending = reason
        if match.policy.takes_node_out or match.policy.check:
            world.unsettled[name] = None
        if not any(other.in_incident and other.group == match.group for other in node.matches):
            faults.end(world, match)
        if not any(other.in_incident for other in world.matches_in(match.group)):
            _resolve_incident(world, match.group, reason)


def _drill_policy(policy: Policy, cordon: bool) -> Policy:
    """A drill notifies the operators and may cordon. It touches no job, counts towards nothing and ends at once."""
    notify = tuple(name for name in policy.notify if name != OWNER)
    kept = policy.model_dump(include={"rule", "severity", "notify_all"})
    return Policy(**kept, notify=notify, cordon=cordon and policy.cordon)


def _count(world: World, match: Match) -> None:
    policy = match.policy
    if policy.at_least > 1:
        # By the event's own time: three faults in three days are not three in a minute for having waited in an outbox.
        time = min(match.event.time.timestamp(), world.now)
        times = sorted([time, *world.state.tallies.get(match.group, Tally()).times])[-policy.at_least :]
        world.state.tallies.put(match.group, Tally(times=times, expires=world.now + policy.within))
        world.timers.set("tallies", match.group, world.now + policy.within)
    if _is_reached(world, match):
        _join_incident(world, match)
    else:
        enter(world, match, "counted", None if match.condition_open else policy.within)


def _is_reached(world: World, match: Match) -> bool:
    policy = match.policy
    if policy.at_least == 1 or match.group in world.state.incidents:
        return True
    times = world.state.tallies.get(match.group, Tally()).times[-policy.at_least :]
    return len(times) == policy.at_least and times[-1] - times[0] <= policy.within


def _join_incident(world: World, match: Match) -> None:
    joining = [match]
    if match.policy.at_least > 1 and match.group not in world.state.incidents:
        others = (each for each in world.matches_in(match.group) if each.stage == "counted" and each is not match)
        joining += sorted(others, key=lambda other: (other.event.node, other.key))
    if match.group not in world.state.incidents:
        _open_incident(world, match)
    else:
        _add_symptom(world, match, match.event, match.message)
    for member in joining:
        if member is not match:
            _add_symptom(world, member, member.event, member.message)
        _activate(world, member, member.event)
    # Its earlier nodes may all have been silenced, or have labels that a receiver leaves out.
    announce(world, match.group, *(member.event.node for member in joining))
    for member in joining:
        if member.is_one_off:
            end(world, member, "it was a single event")


def _add_symptom(world: World, match: Match, event: Event, message: str) -> None:
    if faults.add(world, match, event, message):
        notices.notify_worse(world, match)


def _activate(world: World, match: Match, event: Event) -> None:
    node = world.state.nodes[event.node]
    if match.policy.takes_node_out and not event.data.get("drill"):
        # A renamed rule, or one with a longer `for`, finds no new fault.
        alike = (other for other in node.matches if other.key == match.key and other is not match)
        outages.suspect(world, match)
        if not match.in_incident and match.condition_open and any(each.overridden for each in alike):
            match.overridden, match.outage = True, None
        elif not match.outage:
            end_override(world, event.node)
            node.overridden = False
    if node.is_held and match.policy.rule != HOLD:
        # Their order says which came during the hold, and a relapse counts.
        node.matches[:] = [*(other for other in node.matches if other is not match), match]
    match.covered = False
    # With no event to wait for, the fault counts as present until it has not recurred for `until.for`.
    only_time = not (match.condition_open or match.awaits_event or match.policy.manual)
    limit = LONGEST_DRILL if event.data.get("drill") else match.policy.probation if only_time else None
    enter(world, match, "active", limit)
    notices.notify_owners(world, match, event)


def end_override(world: World, name: str, grace: float = 0) -> None:
    for match in (match for match in world.state.nodes[name].matches if match.overridden):
        world.state.nodes.edit(name)
        match.overridden, match.covered, match.acts_at = False, False, world.now + grace
        world.unsettled[name] = None
        if match.check_failed and match.stage != "active":
            # That is a fault too, and the next check needs the node out.
            enter(world, match, "active", grace + max(match.policy.probation, 60))


def check_ended(world: World, match: Match, passed: bool) -> None:
    match.check_failed = not passed
    if not passed:
        enter(world, match, "probation", max(match.policy.probation, 60))
    else:
        finish(world, match)


def enter(world: World, match: Match, stage: Stage, seconds: float | None = None) -> None:
    name = match.event.node
    world.state.nodes.edit(name)
    match.stage, match.since, match.due = stage, world.now, None if seconds is None else world.now + seconds
    world.timers.set("node", name, match.due)
    if match.policy.takes_node_out or match.policy.check:
        world.unsettled[name] = None
    if stage == "served":
        world.finishing.add(name)


def holding(world: World, name: str) -> list[Match]:
    """The matches that keep a node out."""
    node = world.state.nodes[name]
    return [
        match
        for match in node.matches
        if match.keeps_node_out and node.presence != "deleted" and (not node.recreated or match.policy.rule == HOLD)
    ]


def acting(world: World, name: str) -> list[Match]:
    """Those that may also start an action: active and not silenced."""
    return [
        match
        for match in holding(world, name)
        if match.stage == "active"
        and match.acts_at <= world.now
        and not world.state.is_silenced(name, match.policy.rule)
    ]


def _open_incident(world: World, match: Match) -> None:
    incident = Incident(id=world.new_id(), opened=world.now, first=match.model_copy())
    world.state.incidents.put(match.group, incident)
    world.decide(IncidentOpened(**_about(incident)))
    faults.add(world, match, match.event, match.message)
    if match.is_own_incident and (found := faults.find(world, match.event.node, incident.id)):
        incident.fault = found[0].id
    announce(world, match.group)


def announce(world: World, group: str, *nodes: str) -> None:
    """Notify, once. A silence or a cooldown only delays it: an incident that outlasts them is notified then.

    `nodes` have joined the incident or have new labels, so more receivers may want it now.
    """
    if (incident := world.state.incidents.get(group)) is None:
        return
    policy, told = incident.first.policy, incident.told
    if told is None:
        if all(world.state.is_silenced(name, policy.rule) for name in world.members[group]):
            return
        if (cooling := world.state.memos.get(f"cooldown {group}")) and (cooling.expires or 0) > world.now:
            world.timers.set("incident", group, cooling.expires)
            return
    more = notices.notify_opened(world, incident, _nodes_in(world, group, incident) if told is None else nodes)
    if more or told is None:
        world.state.incidents.edit(group).told = [*(told or ()), *more]
    # An incident that nobody hears of must not delay the next.
    if more and not told and policy.cooldown:
        world.remember(f"cooldown {group}", seconds=policy.cooldown)


def _nodes_in(world: World, group: str, incident: Incident) -> set[str]:
    """Its first match has not joined it yet when it opens."""
    return {each.event.node for each in world.matches_in(group) if each.in_incident or each.id == incident.first.id}


def _resolve_incident(world: World, group: str, reason: str) -> None:
    incident = world.state.incidents[group]
    world.state.incidents.remove(group)
    world.decide(IncidentResolved(**_about(incident), reason=reason))
    if not incident.first.is_one_off:
        notices.notify_resolved(world, incident, reason)


def _about(incident: Incident) -> dict[str, Any]:
    first = incident.first
    return {
        "node": first.event.node,
        "gpu": first.event.data.get("gpu"),
        "component": first.event.component,
        "drill": first.event.data.get("drill"),
        "incident": incident.id,
        "rule": first.policy.rule,
        "severity": first.policy.severity,
        "message": first.message,
        "cause": first.event.id,
    }
