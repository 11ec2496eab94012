"""Takes the answers to the ladder's steps: from the node's agent, the scheduler and the operator's command."""

from gpu_watchdog.engine.core import ladders, rung_stages
from gpu_watchdog.engine.core.inputs import Done, Draining, Failed
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import typed
from gpu_watchdog.model.events.checks import CheckCompleted
from gpu_watchdog.model.events.remedies import TaskCompleted
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.state import Ladder
from gpu_watchdog.model.text import one_line

_MAX_OWNERS = 256


def _awaiting(world: World, name: str, step: str | None) -> Ladder | None:
    """The node's ladder, if it waits for that step."""
    ladder = world.state.nodes[name].ladder if name in world.state.nodes else None
    if not (ladder and ladder.step and ladder.step.id == step and world.settings.remediation):
        return None
    world.state.nodes.edit(name)
    world.unsettled[name] = None
    return ladder


def from_node(world: World, event: Event) -> None:
    name, node = event.node, world.state.nodes[event.node]
    match typed(event) if node.ladder and world.settings.remediation else None:
        case TaskCompleted() as answer if ladder := _awaiting(world, name, answer.request):
            {"drain": _listed_processes, "act": _acted, "verify": _tested}[ladder.stage](world, name, ladder, answer)
        case CheckCompleted(status="warning" | "critical") as check if node.ladder and node.ladder.stage == "probation":
            # A rule's `until.check` is part of the proof.
            if any(step.id == check.request.partition("+")[0] for step in node.under_way("check").values()):
                node.ladder.unproven = True
                ladders.fail(world, name, node.ladder, f"the check {check.name} failed: {check.output}")


def _listed_processes(world: World, name: str, ladder: Ladder, answer: TaskCompleted) -> None:
    owners = [*answer.owners, *(each for each in ladder.work.owners if each not in answer.owners)]
    elsewhere = tuple(answer.elsewhere[:_MAX_OWNERS])
    ladder.work = GpuWork(indices=ladder.work.indices, owners=tuple(owners[:_MAX_OWNERS]), elsewhere=elsewhere)
    _drained(ladder)
    ladder.occupied = answer.status != "passed"
    if ladder.occupied:
        ladder.waits_for = one_line(answer.output, 300) or None
        rest = [action for action in ladder.to_do if action != "evict"]
        ladder.to_do = ["evict", "idle", *rest] if world.settings.scheduler else ["idle"]
        return
    ladder.idle_at = world.now
    rung_stages.confirm_cordon(world.state.nodes[name])


def _drained(ladder: Ladder) -> None:
    ladder.step, ladder.to_do = None, ladder.to_do[1:]


def _acted(world: World, name: str, ladder: Ladder, answer: TaskCompleted) -> None:
    if answer.status == "refused":
        ladders.call_off(world, name, ladder, reason := f"the agent refused: {answer.output}")
        if ladder.request:
            # `max_per_day` would not end the retries.
            ladders.give_up(world, name, ladder, reason)
    elif answer.status != "passed":
        rung_stages.step_failed(world, name, ladder, answer.output or "the agent says that it failed")
    elif ladder.attempts[-1].gpus:
        # Such as that persistence mode is still off.
        ladder.attempts[-1].detail = one_line(answer.output, 300)
        rung_stages.start_verifying(world, name, ladder)
    else:
        rung_stages.await_boot(world, name, ladder)


def _tested(world: World, name: str, ladder: Ladder, answer: TaskCompleted) -> None:
    ladder.step = None
    if answer.status == "failed":
        ladder.unproven = True
        ladders.fail(world, name, ladder, answer.summary())
    elif answer.status in ("passed", "skipped"):
        ladder.test_at = ladder.waits_for = None
        if (attempt := ladder.attempts[-1]).outcome is None:
            said = "the self-test passed" if answer.status == "passed" else one_line(answer.summary())
            attempt.detail = "; ".join(filter(None, (said, attempt.detail)))
    else:
        ladder.test_at, ladder.waits_for = world.now + world.settings.silent_after / 2, one_line(answer.summary(), 600)


def from_scheduler(world: World, outcome: Done | Draining | Failed) -> None:
    """A drain that fails is tried again until its deadline. A reboot never is."""
    name = outcome.task.node
    if (ladder := _awaiting(world, name, outcome.task.step)) is None:
        return
    match outcome, ladder.stage:
        case Draining(waits_for=waits_for), _:
            ladder.waits_for, attempt = one_line(waits_for, 300), ladder.attempts[-1]
            if outcome.task.kind == "evict":
                attempt.drained = attempt.drained or ladder.waits_for.replace(" (terminating)", "")
        case Failed(error=error), "drain":
            ladder.waits_for = one_line(f"the scheduler, which fails: {error}", 300)
        case Failed(error=error, permanent=True), _:
            ladders.fail(world, name, ladder, error)
        case Done(owner=owner), _ if owner != "ours":
            ladders.call_off(world, name, ladder, "the cordon is no longer the watchdog's")
        case _, "drain":
            _drained(ladder)
        case _:
            rung_stages.await_boot(world, name, ladder)


def from_command(world: World, name: str, step: str, error: str | None) -> None:
    if (ladder := _awaiting(world, name, step)) and error:
        rung_stages.step_failed(world, name, ladder, error)
    elif ladder:
        rung_stages.await_boot(world, name, ladder)
