"""What to ask of the scheduler next for a node, and what its answer means."""

from functools import partial
from typing import Final

from gpu_watchdog.engine.core import actions, cordons, matches, nodes, notices, overrides, requeues, rung_results
from gpu_watchdog.engine.core.inputs import Done, Draining, Failed, Surveyed, Task
from gpu_watchdog.engine.core.world import SURVEYED, World
from gpu_watchdog.model.actions import CordonOwner
from gpu_watchdog.model.events.decisions import ActionFailed, CordonOrphaned
from gpu_watchdog.model.state import Cordon, NodeState
from gpu_watchdog.model.text import one_line

RETRY_UNKNOWN_NODE = 300.0
_OF_LADDER: Final = ("evict", "stop_clients", "scheduler_reboot")
_REPORT_AGAIN = 3600.0


def next_task(world: World, name: str, inspect: bool = False) -> Task | None:
    """With `inspect`, reading the node comes before any drain: the scheduler seems to disagree with the state."""
    node = world.state.nodes.get(name)
    if node is None or world.pretends:
        return None
    cordon = node.cordon
    inspect |= cordon is not None and cordon.in_doubt
    held = cordon is not None and (cordon.announced or cordon.phase == "orphaned") and not cordon.taken_over
    if inspect and (cordon is None or _expected_owner(cordon)):
        return Task("inspect", name, cordon.id if cordon else None, held=held)
    steps = {step.action: step for step in node.under_way(*actions.ON_SCHEDULER, *_OF_LADDER).values() if cordon}
    call = partial(Task, node=name, cordon=cordon.id if cordon else None, held=held)
    if cordon and "cordon" in steps:
        covers = tuple(match.id for match in matches.acting(world, name))
        return call("cordon", reason=cordon.reason, matches=covers)
    if cordon and "release" in steps:
        return call("release", rebooted=cordon.rebooted)
    if node.clients_stopped and not _is_resetting(node):
        return call("restart_clients")
    if "requeue" in steps:
        return call("requeue", job=steps["requeue"].target or "", even_running=requeues.will_drain(node))
    for kind in (kind for kind in _OF_LADDER if kind in steps):
        work = node.ladder.work if node.ladder and _is_resetting(node) else None
        return call(kind, step=steps[kind].id, work=work, scope=None if work else "all")
    return call("drain", scope=cordon.drain) if cordon and "drain" in steps else None


def _is_resetting(node: NodeState) -> bool:
    return node.ladder is not None and node.ladder.is_resetting


def is_suspect(node: NodeState, surveyed: CordonOwner) -> bool:
    """Whether a survey gives cause to inspect the node. One that was deleted may be back."""
    if node.cordon is None:
        return surveyed in ("ours", "lifted") or (node.presence == "deleted" and bool(node.matches))
    return _expected_owner(node.cordon) not in (None, surveyed)


def _expected_owner(cordon: Cordon | None) -> CordonOwner | None:
    """What the scheduler should show, or None while that is changing or irrelevant."""
    phase = cordon and cordon.phase
    return "ours" if phase in ("held", "orphaned") else "foreign" if phase == "foreign" else None


def done(world: World, outcome: Done) -> None:
    task, name = outcome.task, outcome.task.node
    if task.kind == "restart_clients":
        if name in world.state.nodes:
            world.state.nodes.edit(name).clients_stopped = _is_resetting(world.state.nodes[name])
        return
    rung_results.from_scheduler(world, outcome)
    if not _is_current(world, task):
        # A cordon that took effect just as its fault cleared is still part of the history.
        late = world.state.nodes[name].cordon if name in world.state.nodes else None
        if late and (late.id, late.phase, task.kind, outcome.owner) == (task.cordon, "releasing", "cordon", "ours"):
            world.state.nodes.edit(name)
            cordons.announce(world, name, late)
        return
    node = world.state.nodes.edit(name)
    world.unsettled[name] = None
    recreated = outcome.scheduler_id and node.scheduler_id not in (None, outcome.scheduler_id)
    if recreated or (task.kind == "inspect" and node.presence == "deleted"):
        nodes.place(world, name, "up", outcome.scheduler_id)
        if not _is_current(world, task):
            return
    cordon = node.cordon
    if cordon is None:
        if outcome.owner == "ours":
            _orphan(world, name)
        elif outcome.owner == "lifted":
            cordons.move(world, name, "releasing")
        return
    cordon.error, cordon.in_doubt = None, False
    if task.kind == "release":
        cordons.finish(world, name, cordon, foreign_remains=outcome.owner == "foreign")
    elif task.kind == "drain" and outcome.owner == "ours":
        actions.end(world, name, f"drain {task.scope}", "done")
    elif task.kind == "requeue" and outcome.owner == "ours":
        actions.end(world, name, f"requeue {task.job}", "done" if outcome.requeued else "failed")
    else:
        _observed(world, task, cordon, outcome.owner)


def draining(world: World, outcome: Draining) -> None:
    rung_results.from_scheduler(world, outcome)
    if outcome.task.kind == "drain" and _is_current(world, outcome.task):
        for step in world.state.nodes.edit(outcome.task.node).under_way("drain").values():
            step.waits_for = one_line(outcome.waits_for, 300)


def failed(world: World, outcome: Failed) -> None:
    task, name = outcome.task, outcome.task.node
    rung_results.from_scheduler(world, outcome)
    if task.kind == "restart_clients" and (key := f"restarting clients {name}") not in world.state.memos:
        world.remember(key, seconds=_REPORT_AGAIN)
        world.decide(ActionFailed(node=name, action=task.kind, error=one_line(outcome.error), retrying=True))
    # The others have deadlines of their own, and say nothing of the cordon.
    if task.kind not in ("cordon", "release", "inspect", "drain"):
        return
    # A failed read is ignored, unless a node that we cordoned has been deleted.
    if (task.kind == "inspect" and not (outcome.permanent and task.cordon)) or not _is_current(world, task):
        return
    cordon = world.state.nodes.edit(name).cordon
    assert cordon
    if outcome.unknown_node and nodes.presence_of(world.state.nodes[name], None) == "deleted":
        nodes.place(world, name, "deleted", None)
        return
    error = one_line(outcome.error)
    if cordon.error is None:
        action = "cordon" if task.kind == "inspect" else task.kind
        world.decide(
            ActionFailed(node=name, action=action, rule=cordon.rule, cause=cordon.cause, error=error, retrying=True)
        )
    cordon.error = error
    if task.kind != "release" and outcome.permanent:
        # A node that cannot be cordoned must not keep a place in the budget from one that can.
        cordon.retry_at, cordon.announced = world.now + RETRY_UNKNOWN_NODE, False
        cordons.move(world, name, "failed")


def surveyed(world: World, survey: Surveyed) -> None:
    """Nothing is sent before a state's first survey, so a cordon that it finds has not just been lifted.

    Later ones may be out of date, and only bring a node that has no record to be inspected.
    """
    state, first = world.state, SURVEYED not in world.state.memos
    world.remember(SURVEYED)
    for key in [key for key in state.memos if key.startswith(nodes.FORGOTTEN)]:
        if key.removeprefix(nodes.FORGOTTEN) not in survey.ours:
            state.memos.remove(key)
    for name in sorted(without_record(world, survey.ours)):
        world.enrol(name, None).stopped = True
        world.recount(name)
    if not first:
        return
    found = sorted(name for name in state.nodes if world.names.of(name) in survey.ours)
    news = [name for name in found if not ((cordon := state.nodes[name].cordon) and cordon.announced)]
    # Places in the budget were given out while its use was unknown.
    for name, node in state.nodes.items() if news else ():
        if node.cordon and node.cordon.phase == "applying" and not node.cordon.announced:
            cordons.move(world, name, "waiting")
    for name in news:
        if (cordon := state.nodes[name].cordon) is None:
            _orphan(world, name)
        elif cordon.phase in ("waiting", "failed"):
            cordons.move(world, name, "applying")


def without_record(world: World, marked: set[str]) -> list[str]:
    """Of the scheduler's nodes that carry our cordon, those that the engine has never heard of."""
    return world.strangers(name for name in marked if nodes.FORGOTTEN + name not in world.state.memos)


def _orphan(world: World, name: str) -> None:
    cordons.move(world, name, "orphaned")
    world.decide(CordonOrphaned(node=name))


def _is_current(world: World, task: Task) -> bool:
    """The state may have changed during the call. The next task then corrects it."""
    node = world.state.nodes.get(task.node)
    if node is None or (node.cordon and node.cordon.id) != task.cordon:
        return False
    if node.cordon is None:
        return True
    phases = {"cordon": ("applying",), "release": ("releasing",)}.get(task.kind, ("held", "foreign", "orphaned"))
    return node.cordon.phase in phases


def _observed(world: World, task: Task, cordon: Cordon, owner: CordonOwner | None) -> None:
    name = task.node
    node = world.state.nodes[name]
    cordon.taken_over = owner == "foreign"
    if owner == "ours":
        if task.kind == "cordon":
            actions.end(world, name, "cordon", "done")
            for match in node.matches:
                match.covered |= match.id in task.matches
        if cordon.phase != "orphaned":
            cordons.move(world, name, "held")
            cordons.announce(world, name, cordon)
        overrides.confirmed(world, name)
    elif owner == "foreign":
        if cordon.phase != "foreign":
            cordons.move(world, name, "foreign")
            notices.notify_updated(world, name)
    elif cordon.phase == "foreign" and not cordon.announced:
        # Someone ended their own cordon. That does not dismiss a fault that they may never have seen.
        cordons.move(world, name, None)
    else:
        overrides.uncordoned(world, name, cordon)
