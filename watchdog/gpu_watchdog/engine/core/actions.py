"""Turns what a node's incidents require into stored steps, and starts each through one gate.

A node's plan is a list: cordon, drain, then each command in turn. Checks and requeues run beside it, and the ladder
keeps a step of its own. Workers carry out the steps that are under way, and never decide whether they may.
"""

from collections.abc import Iterator
from typing import Any, Literal

from gpu_watchdog.engine.core import matches, requeues
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.decisions import ActionCompleted, ActionFailed
from gpu_watchdog.model.state import Action, Match, NodeState, Outcome, Step
from gpu_watchdog.model.text import format_duration

ON_SCHEDULER: tuple[Action, ...] = ("cordon", "release", "requeue", "drain")
ON_NODE: tuple[Action, ...] = ("check", "idle", "reset_gpu", "reboot", "selftest")
"""These are sent to the node's agent, as tasks of the same name."""

# A command is killed at its own timeout, which is added to this.
_SECONDS: dict[Action, float] = {"cordon": 900, "release": 900, "requeue": 30, "drain": 3600, "run": 60, "check": 3600}
AFTER_RESTART = 60.0


def advance(world: World, name: str) -> None:
    """Cancel the steps that are no longer wanted, report those that are late, and start the next."""
    node = world.state.nodes[name]
    in_order, beside = dict(_plan(world, name)), dict(_checks(node)) | dict(requeues.plan(world, name))
    incidents = {world.state.incidents[match.group].id for match in node.matches if match.in_incident}
    for key, step in [(key, step) for key, step in node.steps.items() if step.outcome is None]:
        # A command cannot be taken back.
        if step.action != "run" and (world.settings.dry_run or key not in in_order | beside):
            end(world, name, key, "cancelled")
        elif step.deadline is not None and step.deadline <= world.now:
            _report_late(world, name, key)
        else:
            world.timers.set("node", name, step.deadline)
    for key, step in list(node.steps.items()):
        obsolete = step.incident not in incidents if step.incident else key not in beside
        if step.outcome and step.match and obsolete:
            del world.state.nodes.edit(name).steps[key]
    given_up = set()
    for key, step in in_order.items():
        if step.incident not in given_up and not _start(world, name, key, step):
            break
        if step.incident and key in node.steps and node.steps[key].outcome == "failed":
            given_up.add(step.incident)
    for key, step in beside.items():
        _start(world, name, key, step)


def _plan(world: World, name: str) -> Iterator[tuple[str, Step]]:
    node = world.state.nodes[name]
    if (cordon := node.cordon) is None:
        return
    if cordon.phase in ("applying", "releasing"):
        action: Action = "cordon" if cordon.phase == "applying" else "release"
        yield action, Step(action=action)
    # In these phases the node has a place in the budget.
    elif cordon.phase in ("held", "simulated", "reserved"):
        if cordon.drain and not _has_ended(node, "drain all"):
            yield f"drain {cordon.drain}", Step(action="drain", target=cordon.drain)
        # A person who holds the node may be working on it.
        for match in () if cordon.by_hand else matches.acting(world, name):
            incident = world.state.incidents[match.group].id
            for command in match.policy.run:
                key = f"run {incident} {command}{' (dry run)' * _is_pretended(world, match)}"
                yield key, Step(action="run", target=command, match=match.model_copy(), incident=incident)


def _checks(node: NodeState) -> Iterator[tuple[str, Step]]:
    for match in node.matches:
        if match.stage == "checking":
            yield f"check {match.id}", Step(action="check", target=match.policy.check, match=match.model_copy())


def _is_pretended(world: World, match: Match) -> bool:
    """A command that counts on a drain must not run after one that was only recorded."""
    return world.pretends if match.policy.drain else world.settings.dry_run


def _gate(world: World, node: NodeState, step: Step) -> Literal["start", "pretend", "wait"]:
    """Whether the next step may really run."""
    cordon, action = node.cordon, step.action
    really_out = cordon is not None and cordon.phase == "held"
    if action != "check" and cordon and really_out and cordon.in_doubt:
        return "wait"
    if action == "requeue" and not really_out:
        return "wait"
    if action == "run" and step.match:
        is_taken = node.under_way("run") or (node.ladder and node.ladder.keeps_incidents)
        return "wait" if is_taken else "pretend" if _is_pretended(world, step.match) else "start"
    if action == "drain" and not really_out:
        return "pretend"
    if action in ON_SCHEDULER:
        return "wait" if world.pretends else "start"
    # A dry run's result must not end a real cordon.
    may_be_out = cordon is not None and cordon.phase not in ("waiting", "simulated", "reserved", "failed")
    return "start" if not world.settings.dry_run else "wait" if may_be_out else "pretend"


def _start(world: World, name: str, key: str, step: Step) -> bool:
    """Returns whether the step has ended, so that the next may follow."""
    node = world.state.nodes[name]
    if key in node.steps and node.steps[key].outcome != "cancelled":
        return _has_ended(node, key)
    if (verdict := _gate(world, node, step)) == "wait":
        return False
    step.id, step.deadline = world.new_id(), world.now + _allowed(world, step)
    world.state.nodes.edit(name).steps[key] = step
    if verdict == "pretend":
        end(world, name, key, "dry_run")
    else:
        world.timers.set("node", name, step.deadline)
    return verdict == "pretend"


def end(world: World, name: str, key: str, outcome: Outcome, error: str = "") -> None:
    node = world.state.nodes.edit(name)
    if (step := node.steps.get(key)) is None or _has_ended(node, key):
        return
    step.outcome = outcome
    if outcome == "cancelled":
        return
    if outcome != "dry_run":
        world.unsettled[name] = None
    if step.action == "run" and outcome != "dry_run" and node.cordon:
        # A person may have put the node back meanwhile.
        node.cordon.in_doubt = True
    if step.action == "run" and outcome == "failed":
        world.decide(ActionFailed(**_about(name, node, step), error=error, retrying=False))
    # A cordon, a release and a real check each have an event of their own.
    elif (step.action in ("drain", "run", "requeue") and outcome == "done") or outcome == "dry_run":
        world.decide(ActionCompleted(**_about(name, node, step), dry_run=outcome == "dry_run"))
    for match in [match for match in node.matches if key == f"check {match.id}" and match.stage == "checking"]:
        del node.steps[key]
        matches.check_ended(world, match, passed=outcome != "failed")


def answered(world: World, event: Event) -> None:
    """A node answers a check with an event that has one of the step's ids as `request`, and `passed`."""
    for key, step in world.state.nodes[event.node].under_way("check").items():
        if step.id == str(event.data.get("request")).partition("+")[0]:
            end(world, event.node, key, "done" if event.data.get("passed") is True else "failed")


def ask_again(world: World, node: NodeState) -> None:
    """After a reboot, an answer that was lost can no longer be restated. The deadline stays."""
    for step in node.under_way("check", "idle", "selftest").values():
        step.id = world.new_id()


def forget(node: NodeState, *actions: Action) -> None:
    """Makes these run again the next time that they are in the plan."""
    node.steps = {key: step for key, step in node.steps.items() if step.action not in actions}


def allow_for_outage(world: World) -> None:
    """No step progressed while no engine ran. A deadline of 0 is that of a migrated step, whose start is unknown."""
    for node in world.state.nodes.values():
        for step in node.steps.values():
            if step.deadline is not None:
                step.deadline = max(step.deadline or world.now + _allowed(world, step), world.now + AFTER_RESTART)


def _report_late(world: World, name: str, key: str) -> None:
    """Reported once. Every step but a command or requeue keeps running, and a node is asked again at each deadline."""
    node = world.state.nodes.edit(name)
    step = node.steps[key]
    step.deadline, error = None, f"it has not finished in {format_duration(_allowed(world, step))}"
    error += f"; it waits for {step.waits_for}" if step.waits_for else ""
    if step.action in ON_NODE:
        step.deadline, step.repeats = world.now + _allowed(world, step), step.repeats + 1
        world.timers.set("node", name, step.deadline)
    if step.action in ("run", "requeue"):
        end(world, name, key, "failed", error)
    elif step.repeats == 1 if step.match else not (node.cordon and node.cordon.error):
        world.decide(ActionFailed(**_about(name, node, step), error=error, retrying=True))


def _allowed(world: World, step: Step) -> float:
    command = world.settings.commands.get(step.target or "") if step.action == "run" else None
    return _SECONDS[step.action] + (command.timeout if command else 0)


def _has_ended(node: NodeState, key: str) -> bool:
    return key in node.steps and node.steps[key].outcome not in (None, "cancelled")


def _about(name: str, node: NodeState, step: Step) -> dict[str, Any]:
    about = {"node": name, "action": step.action}
    if match := step.match:
        return about | {"target": step.target, "rule": match.policy.rule, "cause": match.event.id}
    assert node.cordon
    target = step.target if step.action == "requeue" else None
    return about | {"target": target, "rule": node.cordon.rule, "cause": node.cordon.cause}
