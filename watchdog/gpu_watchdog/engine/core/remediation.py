"""Decides when a node that the watchdog holds gets its next rung. A failure climbs, and the top is a person."""

from gpu_watchdog.engine.core import ladders, matches, remedy_limits, rung_stages, rungs
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.commands import RemediationRequested
from gpu_watchdog.model.remedies import Attempt, Request
from gpu_watchdog.model.state import BY_HAND, Ladder, Match, NodeState, Policy
from gpu_watchdog.model.text import plural

GATHER = 5.0
"""A fault's symptoms take some seconds to come in, and the last may call for more than a reset."""
_BY_HAND_POLICY = Policy(rule=BY_HAND, severity="warning", cordon=True, notify_all=True, manual=True)


def advance(world: World, name: str, has_turn: bool = False) -> None:
    node, settings = world.state.nodes[name], world.settings.remediation
    world.turns.pop(name, None)
    if node.ladder:
        if settings is None:
            ladders.close(world, name, "remediation is switched off")
        elif node.ladder.stage == "simulated" and not world.only_shows_remedies:
            ladders.close(world, name, "the dry run is over")
        elif not any(rungs.takes_out(match) for match in node.matches):
            ladders.close(world, name, node.ending or "its incidents have ended")
    if settings is None or (ladder := node.ladder or _open(world, name)) is None:
        return
    world.state.nodes.edit(name)
    if world.settings.scheduler is None and ladder.stage not in ("act", "boot"):
        # Nothing keeps jobs off a machine that is up.
        ladder.empty &= node.is_away
    if ladder.stage in ("waiting", "probation", "simulated"):
        _choose(world, name, ladder, has_turn)
    elif ladder.stage in rung_stages.STAGES:
        rung_stages.STAGES[ladder.stage](world, name, ladder)
    if node.ladder:
        ladders.wake_at(world, name, ladder.due, ladder.patience, ladder.step.deadline if ladder.step else None)
        in_hand = not (ladder.overdue or ladder.stage == "exhausted" or world.only_shows_remedies)
        ladders.tell_faults(world, name, ladder, in_hand and _is_or_will_be_ours(world, node))


def has_turns(world: World) -> bool:
    return bool(world.turns) and len(world.mending) < world.remediation.at_once


def grant_turns(world: World) -> None:
    while has_turns(world):
        advance(world, min(world.turns, key=lambda name: (world.turns[name], name)), has_turn=True)


def requested(world: World, event: Event, command: RemediationRequested) -> None:
    """It starts afresh, unless a rung is under way. A dry run leaves the record of real steps as it is."""
    name, node = event.node, world.state.nodes.edit(event.node)
    if world.settings.remediation is None or node.is_held:
        return
    if (old := node.ladder) and (old.is_busy or (world.only_shows_remedies and old.carried_out)):
        return
    matches.end_override(world, name)
    if not any(rungs.takes_out(match) for match in node.matches):
        matches.matched(world, _BY_HAND_POLICY, f"{BY_HAND} {name!r} ", world.with_labels(event), describe(event))
    request = Request(by=command.by, step=command.step, gpus=command.gpus)
    unproven = old is not None and (ladders.take_back(world, name, old) or old.unproven)
    node.ladder = ladder = Ladder(since=world.now, rule=BY_HAND, cause=event.id, request=request, unproven=unproven)
    ladders.be_patient(world, name, ladder)
    world.unsettled[name] = None


def _open(world: World, name: str) -> Ladder | None:
    """As soon as the cordon is asked for, so that the fault's first message can say what will be done."""
    node = world.state.nodes[name]
    if not _is_or_will_be_ours(world, node) or node.is_held:
        return None
    ladder = Ladder(since=world.now, rule="", cause="")
    present = [each for each in rungs.lasting(world, name, ladder) if not _is_silenced(world, each)]
    if not present or rungs.why_a_person(world, name, ladder) or not rungs.ahead(world, name, ladder):
        return None
    first = next((each for each in present if each.policy.remedy), present[0])
    ladder.rule, ladder.cause, node.ladder = first.policy.rule, first.event.id, ladder
    ladders.be_patient(world, name, ladder)
    return ladder


def _choose(world: World, name: str, ladder: Ladder, has_turn: bool) -> None:
    node, present, settings = world.state.nodes[name], rungs.lasting(world, name, ladder), world.remediation
    if ladder.stage == "probation" and present:
        if back := [each for each in present if each.policy.remedy and rungs.treats(ladder.attempts[-1], each)]:
            return ladders.fail(world, name, ladder, f"the fault came back: {back[0].message}")
        return ladders.enter(world, name, ladder, "waiting")
    if rung_stages.has_booted_late(node, ladder):
        return _test_anyway(world, name, ladder, has_turn)
    needed, hindrance = rungs.is_needed(world, name, ladder), rungs.hindrance(world, name)
    ahead = rungs.ahead(world, name, ladder) if needed else []
    ladder.overdue |= world.now >= ladder.patience
    if reason := rungs.why_a_person(world, name, ladder) or (needed and not ahead and "no step is left to try"):
        if ladder.stage == "simulated" or not (ladder.carried_out or ladder.request):
            ladders.tell_faults(world, name, ladder, mending=False)
            return ladders.close(world, name, reason)
        return ladders.give_up(world, name, ladder, reason)
    if ahead and not hindrance and rungs.lacks_agent(world, name, ladder, ahead[0]):
        hindrance = rung_stages.AGENT_IS_SILENT
    ladder.overdue |= hindrance in (rung_stages.AGENT_IS_SILENT, rungs.IS_REFUSED)
    ladder.waits_for = hindrance if needed or ladder.owes_test else None
    ladder.hindered = bool(ladder.waits_for) and (rungs.is_ours(world, node) or not _is_or_will_be_ours(world, node))
    if ladder.request and world.now >= ladder.patience:
        return ladders.give_up(world, name, ladder, f"the remedy could not start: {hindrance or 'its turn never came'}")
    # With no fault to see, nothing else would cordon the node again, or end its incidents.
    is_stuck = world.now >= ladder.patience or not (present or ladder.request or node.cordon)
    if ladder.unproven and hindrance and is_stuck:
        return ladders.give_up(world, name, ladder, f"the node has not passed its test, and {hindrance}")
    if not needed and ladder.owes_test:
        return _test_anyway(world, name, ladder, has_turn)
    if not needed or hindrance:
        return None
    if world.only_shows_remedies:
        return _pretend(world, name, ladder, ahead)
    if not ladder.request and len(remedy_limits.steps_today(world, name)) >= settings.max_per_day:
        reason = f"it has had {plural(settings.max_per_day, 'remedy step')} in a day, which is the limit"
        return ladders.give_up(world, name, ladder, f"{reason}; {ladder.called_off}" if ladder.called_off else reason)
    starts_at = max([ladder.since + GATHER * (not ladder.request), *(match.acts_at for match in present)])
    if starts_at > world.now:
        ladders.wake_at(world, name, starts_at)
    elif has_turn:
        rung_stages.begin(world, name, ladder, ahead)
    else:
        world.turns[name] = ladder.since
        ladder.waits_for = f"at most {plural(settings.at_once, 'node')} may be mended at once"
    return None


def _test_anyway(world: World, name: str, ladder: Ladder, has_turn: bool) -> None:
    """After a step that seemed to fail, the node has rebooted or its fault has gone."""
    node, attempt, hindrance = world.state.nodes[name], ladder.attempts[-1], rung_stages.why_wait(world, name)
    if hindrance and (rungs.is_a_persons(node) or world.now >= ladder.patience):
        ladder.unproven = not rungs.is_a_persons(node)
        ladders.give_up(world, name, ladder, f"the node could not be verified: {hindrance}")
    elif has_turn:
        if not attempt.gpus and rung_stages.has_rebooted(node, ladder):
            attempt.outcome, attempt.detail = None, ""
        rung_stages.start_verifying(world, name, ladder)
    elif not hindrance:
        world.turns[name] = ladder.since


def _pretend(world: World, name: str, ladder: Ladder, ahead: list[Attempt]) -> None:
    if ladder.carried_out:
        ladder.waits_for = "the engine is in a dry run"
    elif [each.step for each in ladder.attempts] != [ahead[0].step]:
        ladder.attempts, ladder.request = [], None
        ladders.begin(world, name, ladder, ahead, dry_run=True)
        ladders.end_request(world, name, "it is a dry run")


def _is_silenced(world: World, match: Match) -> bool:
    return world.state.is_silenced(match.event.node, match.policy.rule)


def _is_or_will_be_ours(world: World, node: NodeState) -> bool:
    cordon = node.cordon
    return rungs.is_ours(world, node) or (cordon is not None and cordon.phase == "applying" and not cordon.error)
