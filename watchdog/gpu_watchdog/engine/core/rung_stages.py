"""One rung of a node's ladder: drain, act, wait for the boot, verify.

Each stage has a function that looks at the node as it is now, so nothing depends on which input came last.
`rung_results` takes the answers to the steps that are started here.
"""

from collections.abc import Callable

from gpu_watchdog.config.remediation import RemediationSettings
from gpu_watchdog.engine.core import ladders, remedy_limits, rungs
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, sender_of
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.remedies import EXPIRES_AFTER, Attempt, GpuWork
from gpu_watchdog.model.snapshot import FABRIC_JOINING
from gpu_watchdog.model.state import SILENT, Action, Ladder, LadderStage, NodeState, Step
from gpu_watchdog.model.text import format_duration

IDLE_FOR = 30.0
"""So long the agent's word holds that the GPUs are idle. A command does not look again."""
SETTLES_WITHIN = 6
"""Times `silent_after`: for a reboot to begin, and for the driver and the links to come up after a remedy."""
_ASK_AGAIN: dict[Action, float] = {"idle": 180, "selftest": 900}
"""An answer can be lost, and these are safe to repeat."""
_TAKES: dict[Action, float] = {"reset_gpu": EXPIRES_AFTER + 720, "reboot": EXPIRES_AFTER + 150, "scheduler_reboot": 300}
AGENT_IS_SILENT = "the node's agent is silent"


def allow_for_outage(world: World, seconds: float) -> None:
    """What the last engine may have started is not started again, and a node is sent nothing on its word alone."""
    for name in sorted(world.mending):
        node = world.state.nodes.edit(name)
        assert node.ladder
        node.ladder.due = max(node.ladder.due or 0, world.now + seconds)
        if node.ladder.stage == "boot":
            # That the agent still seems to be up is old news.
            node.ladder.since = world.now
        elif node.ladder.step and node.ladder.step.action in rungs.FROM_OUTSIDE:
            await_boot(world, name, node.ladder)
        confirm_cordon(node)


def confirm_cordon(node: NodeState) -> None:
    """The last word before a step is the scheduler's."""
    if node.cordon and node.cordon.phase == "held":
        node.cordon.in_doubt = True


def await_boot(world: World, name: str, ladder: Ladder) -> None:
    settings = world.settings.remediation or RemediationSettings()
    ladders.enter(world, name, ladder, "boot", settings.reboot_timeout)


def step_failed(world: World, name: str, ladder: Ladder, error: str) -> None:
    """It may have worked all the same, as when the agent crashed during it. Then the node needs its self-test."""
    node = world.state.nodes[name]
    may_have_worked = bool(ladder.attempts[-1].gpus) or has_rebooted(node, ladder)
    if may_have_worked and not (rungs.is_needed(world, name, ladder) or rungs.is_a_persons(node)):
        start_verifying(world, name, ladder)
    else:
        ladders.fail(world, name, ladder, error)


def start_verifying(world: World, name: str, ladder: Ladder) -> None:
    ladders.enter(world, name, ladder, "verify", SETTLES_WITHIN * world.settings.silent_after)
    ladder.treated, ladder.test_at, ladder.may_yet_boot = world.now, world.now, False


def begin(world: World, name: str, ladder: Ladder, ahead: list[Attempt]) -> None:
    cordon = world.state.nodes[name].cordon
    assert cordon
    ladder.empty &= ladder.cordon == cordon.id
    ladder.cordon, ladder.called_off = cordon.id, None
    ladders.begin(world, name, ladder, ahead)
    _plan_drain(world, name, ladder)


def _plan_drain(world: World, name: str, ladder: Ladder) -> None:
    """The scheduler moves the jobs, and then the agent confirms that the GPUs have no process."""
    attempt = ladder.attempts[-1]
    events = (match.event for match in rungs.faults(world, name) if match.event.slot in attempt.slots)
    owners = [owner for event in events for owner in event.data.get("owners", ())]
    ladder.work = GpuWork(indices=tuple(each.index for each in attempt.gpus if each.index is not None), owners=owners)
    # For a reset, only the agent knows which jobs are on the GPU.
    ladder.to_do = ["idle", "evict", "stop_clients"] if attempt.gpus else ["evict", "idle"]
    ladder.step = ladder.idle_at = None
    if world.settings.scheduler is None:
        ladder.to_do = [action for action in ladder.to_do if action == "idle"]


def _drain(world: World, name: str, ladder: Ladder) -> None:
    node, attempt = world.state.nodes[name], ladder.attempts[-1]
    if reason := _why_stop(world, name, ladder):
        return ladders.call_off(world, name, ladder, reason)
    ahead = rungs.ahead(world, name, ladder)
    if not ahead or ahead[0].step != attempt.step:
        return ladders.call_off(world, name, ladder, "the fault needs another step")
    if rungs.lacks_agent(world, name, ladder, attempt):
        return ladders.call_off(world, name, ladder, AGENT_IS_SILENT)
    if is_silent := SILENT in node.conditions:
        # The scheduler's drain has to do. On a machine that hangs, it may never end.
        ladder.overdue |= ladder.to_do[:1] == ["evict"] and ladder.waits_for is not None
        if ladder.to_do[:1] == ["idle"]:
            ladder.step, ladder.idle_at, ladder.to_do = None, None, []
            confirm_cordon(node)
    if world.now >= (ladder.due or 0):
        asked = "the node's agent" if ladder.to_do[:1] == ["idle"] else "the scheduler"
        waited = format_duration(world.remediation.drain_timeout)
        late = f"the drain to {attempt.in_words()} has not finished in {waited}"
        return ladders.give_up(world, name, ladder, f"{late}; it waits for {ladder.waits_for or asked}")
    if [gpu.uuid for gpu in ahead[0].gpus] != [gpu.uuid for gpu in attempt.gpus]:
        attempt.gpus = ahead[0].gpus
        _plan_drain(world, name, ladder)
    assert node.cordon
    if _is_asked(world, ladder) or node.cordon.phase == "applying" or node.cordon.in_doubt:
        return None
    if not (ladder.to_do or is_silent) and world.now > (ladder.idle_at or 0) + IDLE_FOR:
        ladder.to_do = ["idle"]
    if ladder.to_do:
        node.clients_stopped |= ladder.to_do[0] == "stop_clients"
        return _ask(world, ladder, ladder.to_do[0])
    return _send(world, name, ladder)


def _why_stop(world: World, name: str, ladder: Ladder) -> str | None:
    """Why a rung that has begun must not go on to its step."""
    node = world.state.nodes[name]
    if has_booted_late(node, ladder):
        return "the node has rebooted after all"
    if reason := why_wait(world, name) or rungs.why_a_person(world, name, ladder):
        return reason
    if node.cordon and node.cordon.id != ladder.cordon:
        return "the node was back in service for a moment"
    return None if rungs.is_needed(world, name, ladder) else "the fault has gone by itself"


def why_wait(world: World, name: str) -> str | None:
    return "the engine is in a dry run" if world.settings.dry_run else rungs.hindrance(world, name)


def _send(world: World, name: str, ladder: Ladder) -> None:
    node, attempt = world.state.nodes[name], ladder.attempts[-1]
    action, command = rungs.action_of(world, attempt), attempt.step.removeprefix("run ")
    seconds = world.settings.commands[command].timeout + 60 if action == "run" else _TAKES[action]
    ladders.enter(world, name, ladder, "act", seconds)
    attempt.acted, ladder.empty = world.now, ladder.empty or not attempt.gpus
    ladder.sender = next(reversed(node.senders), sender_of("", node.boot))
    ladder.step = step = Step(id=world.new_id(), action=action, target=command)
    if action == "run":
        match = max(filter(rungs.takes_out, node.matches), key=lambda each: each.event.id == ladder.cause)
        step.match, step.incident = match.model_copy(), world.state.incidents[match.group].id
    assert node.cordon
    node.cordon.rebooted |= not attempt.gpus
    remedy_limits.count_step(world, name)


def _act(world: World, name: str, ladder: Ladder) -> None:
    assert ladder.step
    node, action = world.state.nodes[name], ladder.step.action
    reason = None if action == "run" else _why_stop(world, name, ladder)
    if action != "run" and has_rebooted(node, ladder):
        start_verifying(world, name, ladder)
    elif world.now < (ladder.due or 0):
        if reason:
            ladder.withdrawn = True
        elif ladder.withdrawn and world.now < ladder.since + EXPIRES_AFTER / 2:
            ladder.withdrawn = False
            confirm_cordon(node)
        ladder.delayed |= ladder.withdrawn or bool(node.cordon and node.cordon.in_doubt)
    elif action != "run" and (reason or ladder.delayed) and _was_not_begun(world, name, ladder):
        ladders.call_off(world, name, ladder, reason or "it did not reach the node in time")
    elif action == "reset_gpu":
        step_failed(world, name, ladder, "the agent did not answer")
    else:
        # The shutdown may have cut the answer off.
        await_boot(world, name, ladder)


def _was_not_begun(world: World, name: str, ladder: Ladder) -> bool:
    """The agent answers every step that it begins. But a fault that has gone speaks for a reset."""
    node = world.state.nodes[name]
    is_heard = node.is_known_whole and not node.is_away and ladder.sender in node.senders
    return is_heard and (rungs.is_needed(world, name, ladder) or not ladder.attempts[-1].gpus)


def _boot(world: World, name: str, ladder: Ladder) -> None:
    node, begins_by = world.state.nodes[name], ladder.since + SETTLES_WITHIN * world.settings.silent_after
    is_still_up = world.now >= min(begins_by, ladder.due or 0) and node.is_known_whole and not node.is_away
    # A command need not reboot the node.
    if has_rebooted(node, ladder) or (is_still_up and ladder.attempts[-1].step != "reboot"):
        start_verifying(world, name, ladder)
    elif is_still_up or world.now >= (ladder.due or 0):
        ladder.may_yet_boot, waited = True, format_duration(world.remediation.reboot_timeout)
        missed = "reboot" if is_still_up else f"come back within {waited}"
        ladders.fail(world, name, ladder, f"the node did not {missed}")
    else:
        ladders.wake_at(world, name, begins_by)


def _verify(world: World, name: str, ladder: Ladder) -> None:
    node, attempt, hindrance = world.state.nodes[name], ladder.attempts[-1], why_wait(world, name)
    if hindrance:
        ladder.step, ladder.waits_for = None, hindrance
    if not attempt.gpus:
        _allow_for_start(world, node, ladder)
    present = [each for each in rungs.lasting(world, name, ladder) if rungs.treats(attempt, each)]
    treatable = [each for each in present if each.policy.remedy]
    is_tested = ladder.test_at is None
    due = (ladder.due or 0) + (_ASK_AGAIN["selftest"] if ladder.step else 0)
    is_late = world.now >= due
    ladders.wake_at(world, name, due)
    # A condition may take minutes to clear, as while a link trains. Any other fault is either cured or not.
    sure = [each for each in treatable if not each.condition_open and (is_tested or each.shown > ladder.treated)]
    if node.is_known_whole and (left := sure or (treatable if is_late else [])):
        ladders.fail(world, name, ladder, f"the fault is still there: {left[0].message}")
    elif is_tested and node.is_known_whole and (is_late or not present):
        ladders.complete(world, name, ladder)
    elif is_late:
        ladder.unproven |= not rungs.is_a_persons(node)
        problem = ladder.waits_for or "the agent has not run the self-test"
        ladders.give_up(world, name, ladder, f"the node could not be verified: {problem}")
    elif ladder.test_at is not None and not hindrance and not _is_asked(world, ladder):
        if blind := [each for each in node.conditions.values() if each.type in ("device.lost", "driver.unavailable")]:
            ladder.waits_for = describe(blind[0])
        if ladder.test_at > world.now:
            ladders.wake_at(world, name, ladder.test_at)
        elif not blind:
            _ask(world, ladder, "selftest")


def _allow_for_start(world: World, node: NodeState, ladder: Ladder) -> None:
    """A driver may be built at boot. The links get their time once it is up."""
    is_starting = node.maintenance is not None or any(map(_is_starting, node.conditions.values()))
    latest = ladder.treated + world.remediation.reboot_timeout
    if is_starting and world.now < latest:
        ladder.starting, ladder.due = True, max(latest, ladder.due or 0)
    elif ladder.starting and not is_starting:
        ladder.starting, ladder.due = False, world.now + SETTLES_WITHIN * world.settings.silent_after


STAGES: dict[LadderStage, Callable[[World, str, Ladder], None]] = {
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


def _is_starting(condition: Event) -> bool:
    joins = condition.type == "fabric.unhealthy" and condition.data.get("reason") in FABRIC_JOINING
    return joins or condition.type == "driver.unavailable"


def has_booted_late(node: NodeState, ladder: Ladder) -> bool:
    return ladder.may_yet_boot and has_rebooted(node, ladder)


def has_rebooted(node: NodeState, ladder: Ladder) -> bool:
    return node.boot is not None and node.boot != (ladder.sender or "").partition("/")[2]
