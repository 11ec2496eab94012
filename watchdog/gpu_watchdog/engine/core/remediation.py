"""Mends a node that the watchdog holds. Each rung is drain, act, verify; a failure climbs, and the top is a person.

Each stage has a function that looks at the node as it is now, so nothing depends on which input came last.
`rung_results` takes the answers to the steps that are started here.
"""

from collections.abc import Callable

from gpu_watchdog.config.remediation import RemediationSettings
from gpu_watchdog.engine.core import ladders, matches, remedy_limits, rungs
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, sender_of
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.commands import RemediationRequested
from gpu_watchdog.model.remedies import EXPIRES_AFTER, Attempt, GpuWork, Request
from gpu_watchdog.model.state import BY_HAND, HOLD, SILENT, Action, Ladder, LadderStage, Match, NodeState, Policy, Step
from gpu_watchdog.model.text import format_duration, plural

GATHER = 5.0
"""A fault's symptoms take some seconds to come in, and the last may call for more than a reset."""
IDLE_FOR = 30.0
"""So long the agent's word holds that the GPUs are idle. A command does not look again."""
SETTLES_WITHIN = 6
"""Times `silent_after`: for a reboot to begin, and for the driver and the links to come up after a remedy."""
_ASK_AGAIN: dict[Action, float] = {"idle": 180, "selftest": 900}
"""An answer can be lost, and these are safe to repeat."""
_TAKES: dict[Action, float] = {"reset_gpu": EXPIRES_AFTER + 720, "reboot": EXPIRES_AFTER, "scheduler_reboot": 300}
_BY_HAND_POLICY = Policy(rule=BY_HAND, severity="warning", cordon=True, notify_all=True, manual=True)


def advance(world: World, name: str, has_turn: bool = False) -> None:
    node, settings = world.state.nodes[name], world.settings.remediation
    world.turns.pop(name, None)
    if node.ladder:
        if settings is None:
            ladders.close(world, name, "remediation is switched off")
        elif node.ladder.stage == "simulated" and not world.only_shows_remedies:
            ladders.close(world, name, "the dry run is over")
        elif not any(_takes_out(match) for match in node.matches):
            ladders.close(world, name, node.ending or "its incidents have ended")
    if settings is None or (ladder := node.ladder or _open(world, name)) is None:
        return
    world.state.nodes.edit(name)
    if world.settings.scheduler is None and ladder.stage not in ("act", "boot"):
        # Nothing keeps jobs off a machine that is up.
        ladder.empty &= _is_away(node)
    if ladder.stage in ("waiting", "probation", "simulated"):
        _choose(world, name, ladder, has_turn)
    elif ladder.stage in _STAGES:
        _STAGES[ladder.stage](world, name, ladder)
    if node.ladder:
        _wake_at(world, name, ladder.due, ladder.patience, ladder.step.deadline if ladder.step else None)
        in_hand = not (ladder.overdue or ladder.stage == "exhausted" or world.only_shows_remedies)
        ladders.tell_faults(world, name, ladder, in_hand and _is_or_will_be_ours(world, node))


def has_turns(world: World) -> bool:
    return bool(world.turns) and len(world.mending) < _settings(world).at_once


def grant_turns(world: World) -> None:
    while has_turns(world):
        advance(world, min(world.turns, key=lambda name: (world.turns[name], name)), has_turn=True)


def requested(world: World, event: Event, command: RemediationRequested) -> None:
    """It starts afresh, unless a rung is under way. A dry run leaves the record of real steps as it is."""
    name, node = event.node, world.state.nodes.edit(event.node)
    if world.settings.remediation is None or node.is_held:
        return
    if (old := node.ladder) and (old.is_busy or (world.only_shows_remedies and _was_tried(old))):
        return
    matches.end_override(world, name)
    if not any(_takes_out(match) for match in node.matches):
        event = event.model_copy(update={"data": event.data | {"labels": node.labels}})
        matches.matched(world, _BY_HAND_POLICY, f"{BY_HAND} {name!r} ", event, describe(event))
    request = Request(by=command.by, step=command.step, gpus=command.gpus)
    unproven = old is not None and (ladders.take_back(world, name, old) or old.unproven)
    node.ladder = ladder = Ladder(since=world.now, rule=BY_HAND, cause=event.id, request=request, unproven=unproven)
    ladders.be_patient(world, name, ladder)
    world.unsettled[name] = None


def allow_for_outage(world: World, seconds: float) -> None:
    """What the last engine may have started is not started again, and a node is sent nothing on its word alone."""
    for name in sorted(world.mending):
        node = world.state.nodes.edit(name)
        assert node.ladder
        node.ladder.due = max(node.ladder.due or 0, world.now + seconds)
        if node.under_way("run", "scheduler_reboot").keys() - node.steps.keys():
            await_boot(world, name, node.ladder)
        if node.cordon and node.cordon.phase == "held":
            node.cordon.in_doubt = True


def await_boot(world: World, name: str, ladder: Ladder) -> None:
    settings = world.settings.remediation or RemediationSettings()
    ladders.enter(world, name, ladder, "boot", settings.reboot_timeout)


def step_failed(world: World, name: str, ladder: Ladder, error: str) -> None:
    """It may have worked all the same, as when the agent crashed during it. Then the node needs its self-test."""
    node = world.state.nodes[name]
    may_have_worked = bool(ladder.attempts[-1].gpus) or _has_rebooted(node, ladder)
    if may_have_worked and not (rungs.is_needed(world, name, ladder) or _is_a_persons(node)):
        start_verifying(world, name, ladder)
    else:
        ladders.fail(world, name, ladder, error)


def start_verifying(world: World, name: str, ladder: Ladder) -> None:
    ladders.enter(world, name, ladder, "verify", SETTLES_WITHIN * world.settings.silent_after)
    ladder.treated, ladder.test_at = world.now, world.now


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
    present, settings = rungs.lasting(world, name, ladder), _settings(world)
    if ladder.stage == "probation" and present:
        if back := [each for each in present if each.policy.remedy and _treats(ladder.attempts[-1], each)]:
            return ladders.fail(world, name, ladder, f"the fault came back: {back[0].message}")
        return ladders.enter(world, name, ladder, "waiting")
    needed, hindrance = rungs.is_needed(world, name, ladder), rungs.hindrance(world, name)
    ahead = rungs.ahead(world, name, ladder) if needed else []
    ladder.overdue |= world.now >= ladder.patience
    if reason := rungs.why_a_person(world, name, ladder) or (needed and not ahead and "no step is left to try"):
        if ladder.stage == "simulated" or not (_was_tried(ladder) or ladder.request):
            ladders.tell_faults(world, name, ladder, mending=False)
            return ladders.close(world, name, reason)
        return ladders.give_up(world, name, ladder, reason)
    ladder.waits_for = hindrance if needed else None
    if ladder.request and ladder.overdue:
        return ladders.give_up(world, name, ladder, f"the remedy could not start: {hindrance or 'its turn never came'}")
    # With no fault to see, nothing else would cordon the node again, or end its incidents.
    is_stuck = world.now >= ladder.patience or not (present or ladder.request or world.state.nodes[name].cordon)
    if ladder.unproven and hindrance and is_stuck:
        return ladders.give_up(world, name, ladder, f"the node has not passed its test, and {hindrance}")
    if not needed or hindrance:
        return None
    if world.only_shows_remedies:
        return _pretend(world, name, ladder, ahead)
    if not ladder.request and len(remedy_limits.steps_today(world, name)) >= settings.max_per_day:
        reason = f"it has had {plural(settings.max_per_day, 'remedy step')} in a day, which is the limit"
        return ladders.give_up(world, name, ladder, f"{reason}; {ladder.called_off}" if ladder.called_off else reason)
    starts_at = max([ladder.since + GATHER * (not ladder.request), *(match.acts_at for match in present)])
    if starts_at > world.now:
        _wake_at(world, name, starts_at)
    elif has_turn:
        _begin(world, name, ladder, ahead)
    else:
        world.turns[name] = ladder.since
        ladder.waits_for = f"at most {plural(settings.at_once, 'node')} may be mended at once"
    return None


def _pretend(world: World, name: str, ladder: Ladder, ahead: list[Attempt]) -> None:
    if _was_tried(ladder):
        ladder.waits_for = "the engine is in a dry run"
    elif [each.step for each in ladder.attempts] != [ahead[0].step]:
        ladder.attempts, ladder.request = [], None
        ladders.begin(world, name, ladder, ahead, dry_run=True)
        ladders.end_request(world, name, "it is a dry run")


def _begin(world: World, name: str, ladder: Ladder, ahead: list[Attempt]) -> None:
    cordon = world.state.nodes[name].cordon
    assert cordon
    ladder.empty &= ladder.cordon == cordon.id
    ladder.cordon, ladder.called_off = cordon.id, None
    ladders.begin(world, name, ladder, ahead)
    _plan_drain(world, name, ladder)


def _plan_drain(world: World, name: str, ladder: Ladder) -> None:
    """The scheduler moves the jobs, and then the agent confirms that the GPUs have no process."""
    attempt, node = ladder.attempts[-1], world.state.nodes[name]
    events = (match.event for match in rungs.faults(world, name) if match.event.slot in attempt.slots)
    owners = [owner for event in events for owner in event.data.get("owners", ())]
    ladder.work = GpuWork(indices=tuple(each.index for each in attempt.gpus if each.index is not None), owners=owners)
    # For a reset, only the agent knows which jobs are on the GPU.
    ladder.to_do = ["idle", "evict", "stop_clients"] if attempt.gpus else ["evict", "idle"]
    ladder.step = ladder.idle_at = None
    # It never came back from the last rung, or a person wants a hung machine restarted.
    is_vouched_for = ladder.empty or (ladder.request and world.settings.scheduler)
    if is_vouched_for and _is_away(node) and _action(world, attempt) in ("run", "scheduler_reboot"):
        ladder.to_do.remove("idle")
    if world.settings.scheduler is None:
        ladder.to_do = [action for action in ladder.to_do if action == "idle"]


def _drain(world: World, name: str, ladder: Ladder) -> None:
    node, attempt = world.state.nodes[name], ladder.attempts[-1]
    if reason := _why_stop(world, name, ladder):
        return ladders.call_off(world, name, ladder, reason)
    ahead = rungs.ahead(world, name, ladder)
    if not ahead or ahead[0].step != attempt.step:
        return ladders.call_off(world, name, ladder, "the fault needs another step")
    if world.now >= (ladder.due or 0):
        asked = "the node's agent" if ladder.to_do[:1] == ["idle"] else "the scheduler"
        late = f"the drain to {attempt.in_words()} has not finished in {_drain_timeout(world)}"
        return ladders.give_up(world, name, ladder, f"{late}; it waits for {ladder.waits_for or asked}")
    if ahead[0].slots != attempt.slots:
        attempt.gpus = ahead[0].gpus
        _plan_drain(world, name, ladder)
    assert node.cordon
    if _is_asked(world, ladder) or node.cordon.phase == "applying" or node.cordon.in_doubt:
        return None
    if not ladder.to_do and ladder.idle_at is not None and world.now > ladder.idle_at + IDLE_FOR:
        ladder.to_do = ["idle"]
    if ladder.to_do:
        node.clients_stopped |= ladder.to_do[0] == "stop_clients"
        return _ask(world, ladder, ladder.to_do[0])
    return _send(world, name, ladder)


def _why_stop(world: World, name: str, ladder: Ladder) -> str | None:
    """Why a rung that has begun must not go on to its step."""
    cordon = world.state.nodes[name].cordon
    if reason := _why_wait(world, name) or rungs.why_a_person(world, name, ladder):
        return reason
    if cordon and cordon.id != ladder.cordon:
        return "the node was back in service for a moment"
    return None if rungs.is_needed(world, name, ladder) else "the fault has gone by itself"


def _why_wait(world: World, name: str) -> str | None:
    return "the engine is in a dry run" if world.settings.dry_run else rungs.hindrance(world, name)


def _send(world: World, name: str, ladder: Ladder) -> None:
    node, attempt = world.state.nodes[name], ladder.attempts[-1]
    action, command = _action(world, attempt), attempt.step.removeprefix("run ")
    seconds = world.settings.commands[command].timeout + 60 if action == "run" else _TAKES[action]
    ladders.enter(world, name, ladder, "act", seconds)
    attempt.acted, ladder.empty = world.now, ladder.empty or not attempt.gpus
    ladder.sender = next(reversed(node.senders), sender_of("", node.boot))
    ladder.step = step = Step(id=world.new_id(), action=action, target=command)
    if action == "run":
        match = max(filter(_takes_out, node.matches), key=lambda each: each.event.id == ladder.cause)
        step.match, step.incident = match.model_copy(), world.state.incidents[match.group].id
    assert node.cordon
    node.cordon.rebooted |= not attempt.gpus
    remedy_limits.count_step(world, name)


def _act(world: World, name: str, ladder: Ladder) -> None:
    assert ladder.step
    action = ladder.step.action
    if action != "run" and _has_rebooted(world.state.nodes[name], ladder):
        start_verifying(world, name, ladder)
    elif world.now < (ladder.due or 0):
        ladder.withdrawn |= action != "run" and bool(_why_stop(world, name, ladder))
    elif action == "reset_gpu":
        step_failed(world, name, ladder, "it was withdrawn" if ladder.withdrawn else "the agent did not answer")
    else:
        # The shutdown may have cut the answer off.
        await_boot(world, name, ladder)


def _boot(world: World, name: str, ladder: Ladder) -> None:
    node, begins_by = world.state.nodes[name], ladder.since + SETTLES_WITHIN * world.settings.silent_after
    is_still_up = world.now >= min(begins_by, ladder.due or 0) and node.is_known_whole and not _is_away(node)
    # A command need not reboot the node.
    if _has_rebooted(node, ladder) or (is_still_up and ladder.attempts[-1].step != "reboot"):
        start_verifying(world, name, ladder)
    elif is_still_up:
        ladders.fail(world, name, ladder, "the node did not reboot")
    elif world.now >= (ladder.due or 0):
        waited = format_duration(_settings(world).reboot_timeout)
        ladder.unproven = True
        ladders.fail(world, name, ladder, f"the node did not come back within {waited}")
    else:
        _wake_at(world, name, begins_by)


def _verify(world: World, name: str, ladder: Ladder) -> None:
    node, attempt, hindrance = world.state.nodes[name], ladder.attempts[-1], _why_wait(world, name)
    if hindrance:
        ladder.step, ladder.waits_for = None, hindrance
    present = [each for each in rungs.lasting(world, name, ladder) if _treats(attempt, each)]
    treatable = [each for each in present if each.policy.remedy]
    is_tested = ladder.test_at is None
    due = (ladder.due or 0) + (_ASK_AGAIN["selftest"] if ladder.step else 0)
    is_late = world.now >= due
    _wake_at(world, name, due)
    # A condition may take minutes to clear, as while a link trains. Any other fault is either cured or not.
    sure = [each for each in treatable if not each.condition_open and (is_tested or each.shown > ladder.treated)]
    if node.is_known_whole and (left := sure or (treatable if is_late else [])):
        ladders.fail(world, name, ladder, f"the fault is still there: {left[0].message}")
    elif is_tested and node.is_known_whole and (is_late or not present):
        ladders.complete(world, name, ladder)
    elif is_late:
        ladder.unproven |= not _is_a_persons(node)
        problem = ladder.waits_for or "the agent has not run the self-test"
        ladders.give_up(world, name, ladder, f"the node could not be verified: {problem}")
    elif ladder.test_at is not None and not hindrance and not _is_asked(world, ladder):
        if blind := [each for each in node.conditions.values() if each.type in ("device.lost", "driver.unavailable")]:
            ladder.waits_for = describe(blind[0])
        if ladder.test_at > world.now:
            _wake_at(world, name, ladder.test_at)
        elif not blind:
            _ask(world, ladder, "selftest")


_STAGES: dict[LadderStage, Callable[[World, str, Ladder], None]] = {
    "drain": _drain,
    "act": _act,
    "boot": _boot,
    "verify": _verify,
}


def _ask(world: World, ladder: Ladder, action: Action) -> None:
    deadline = world.now + _ASK_AGAIN[action] if action in _ASK_AGAIN else None
    ladder.step = Step(id=world.new_id(), action=action, target=ladder.attempts[-1].step, deadline=deadline)


def _is_asked(world: World, ladder: Ladder) -> bool:
    return ladder.step is not None and (ladder.step.deadline is None or world.now < ladder.step.deadline)


def _action(world: World, attempt: Attempt) -> Action:
    if attempt.step == "reboot":
        return "scheduler_reboot" if world.settings.scheduler and world.settings.scheduler.reboots else "reboot"
    return "reset_gpu" if attempt.gpus else "run"


def _was_tried(ladder: Ladder) -> bool:
    return any(each.acted is not None for each in ladder.attempts)


def _treats(attempt: Attempt, match: Match) -> bool:
    """A fault on a GPU that was not reset is a new one."""
    return not attempt.gpus or match.event.slot in attempt.slots or not match.policy.remedy


def _takes_out(match: Match) -> bool:
    return match.in_incident and match.policy.takes_node_out and match.policy.rule != HOLD


def _is_silenced(world: World, match: Match) -> bool:
    return world.state.is_silenced(match.event.node, match.policy.rule)


def _is_or_will_be_ours(world: World, node: NodeState) -> bool:
    cordon = node.cordon
    return rungs.is_ours(world, node) or (cordon is not None and cordon.phase == "applying" and not cordon.error)


def _is_a_persons(node: NodeState) -> bool:
    """They have stepped in, so the node is theirs to judge."""
    return node.is_held or node.is_overridden


def _is_away(node: NodeState) -> bool:
    return node.stopped or SILENT in node.conditions


def _has_rebooted(node: NodeState, ladder: Ladder) -> bool:
    return node.boot is not None and node.boot != (ladder.sender or "").partition("/")[2]


def _wake_at(world: World, name: str, *times: float | None) -> None:
    for time in times:
        if time is not None and time > world.now:
            world.timers.set("node", name, time)


def _drain_timeout(world: World) -> str:
    return format_duration(_settings(world).drain_timeout)


def _settings(world: World) -> RemediationSettings:
    assert world.settings.remediation
    return world.settings.remediation
