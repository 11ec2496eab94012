"""The transitions of a node's ladder, each with its event and its notice. `remediation` decides when to make them."""

from typing import Any

from gpu_watchdog.engine.core import faults, matches, notices, remedy_limits, rungs
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.remedies import (
    RemediationCompleted,
    RemediationExhausted,
    RemediationFailed,
    RemediationStarted,
)
from gpu_watchdog.model.remedies import Attempt
from gpu_watchdog.model.state import BY_HAND, HOLD, Ladder, LadderStage, Match
from gpu_watchdog.model.text import one_line


def enter(world: World, name: str, ladder: Ladder, stage: LadderStage, seconds: float | None = None) -> None:
    """The one place where a stage changes, which keeps the count for `at_once` right."""
    world.state.nodes.edit(name)
    ladder.stage, ladder.since, ladder.due = stage, world.now, None if seconds is None else world.now + seconds
    ladder.step = ladder.waits_for = None
    ladder.withdrawn = ladder.delayed = ladder.starting = ladder.hindered = False
    (world.mending.add if ladder.is_busy else world.mending.discard)(name)
    world.unsettled[name] = None
    world.finishing.add(name)


def wake_at(world: World, name: str, *times: float | None) -> None:
    for time in times:
        if time is not None and time > world.now:
            world.timers.set("node", name, time)


def be_patient(world: World, name: str, ladder: Ladder) -> None:
    """Between rungs, it gets as long as a drain does, besides the rules' own probation."""
    probation = max((match.policy.probation for match in rungs.faults(world, name)), default=0)
    ladder.patience = world.now + world.remediation.drain_timeout + probation


def begin(world: World, name: str, ladder: Ladder, ahead: list[Attempt], dry_run: bool = False) -> None:
    ladder.attempts.append(attempt := ahead[0])
    then = [each.step for each in ahead[1:]]
    world.decide(RemediationStarted(**_about(name, ladder, attempt), then=then, dry_run=dry_run))
    if dry_run:
        enter(world, name, ladder, "simulated")
    else:
        enter(world, name, ladder, "drain", world.remediation.drain_timeout)
    notices.notify_updated(world, name)


def call_off(world: World, name: str, ladder: Ladder, reason: str) -> None:
    """The step was not carried out, so it may yet be."""
    about = _about(name, ladder, ladder.attempts.pop())
    world.decide(RemediationFailed(**about, error=one_line(reason, 600), called_off=True))
    enter(world, name, ladder, "waiting")
    ladder.called_off = one_line(reason, 600)
    notices.notify_updated(world, name)


def fail(world: World, name: str, ladder: Ladder, error: str) -> None:
    attempt = ladder.attempts[-1]
    attempt.outcome, attempt.detail = "failed", one_line(error, 600)
    world.decide(RemediationFailed(**_about(name, ladder, attempt), error=attempt.detail))
    enter(world, name, ladder, "waiting")
    be_patient(world, name, ladder)


def complete(world: World, name: str, ladder: Ladder) -> None:
    attempt = ladder.attempts[-1]
    ladder.request, ladder.unproven = None, False
    # After a step that had failed, something else has cured the fault.
    if attempt.outcome is None:
        attempt.outcome = "verified"
        world.decide(RemediationCompleted(**_about(name, ladder, attempt), detail=attempt.detail))
    enter(world, name, ladder, "probation")
    be_patient(world, name, ladder)
    end_request(world, name, "the remedy is verified")
    notices.notify_updated(world, name)


def end_request(world: World, name: str, reason: str) -> None:
    matches.dismiss(world, name, reason, lambda match: match.policy.rule == BY_HAND)


def give_up(world: World, name: str, ladder: Ladder, reason: str) -> None:
    step, was_blocked = ladder.attempts[-1].step if ladder.attempts else None, ladder.stage == "drain"
    ladder.attempts = ladder.carried_out
    if ladder.unproven or ladder.may_yet_boot:
        # The rules' own evidence would return a node that has not passed its test.
        for match in world.state.nodes[name].matches:
            if rungs.is_fault(match) and not (match.overridden or match.policy.manual):
                match.policy = match.policy.model_copy(update={"manual": True})
                matches.enter(world, match, "active")
                ladder.kept_out.append(match.id)
    ladder.request, ladder.unproven, tried = None, False, [each.step for each in ladder.attempts]
    enter(world, name, ladder, "exhausted")
    ladder.waits_for = reason = one_line(reason, 600)
    world.decide(RemediationExhausted(**_about(name, ladder), step=step, tried=tried, reason=reason))
    notices.notify_updated(world, name)
    if any(each.outcome == "failed" for each in ladder.attempts):
        for match in [each for each in world.state.nodes[name].matches if each.policy.rule == BY_HAND]:
            _make_a_failure(world, match)
    # Jobs that will not leave say nothing of the remedies.
    if ladder.attempts and ladder.attempts[-1].outcome != "verified" and not was_blocked:
        remedy_limits.count_failure(world, name)


def _make_a_failure(world: World, match: Match) -> None:
    """A node that had no fault has failed a person's remedy. That is one now, and is told to pagers too."""
    incident = world.state.incidents.edit(match.group)
    if match.policy.severity != "critical" and (found := faults.find(world, match.event.node, incident.id)):
        match.policy = incident.first.policy = match.policy.model_copy(update={"severity": "critical"})
        fault, symptom = found
        world.state.faults.edit(fault.id)
        symptom.severity, symptom.role, symptom.kind, incident.told = "critical", "cause", "failed remedy", None
        matches.announce(world, match.group)


def take_back(world: World, name: str, ladder: Ladder) -> bool:
    """Lets the incidents that `give_up` left to a person end by their rules again. Returns whether there are any."""
    kept = [match for match in world.state.nodes[name].matches if match.id in ladder.kept_out]
    for match in kept:
        match.policy = match.policy.model_copy(update={"manual": False})
        if not (match.condition_open or match.awaits_event):
            matches.enter(world, match, "probation", match.policy.probation)
    return bool(kept)


def close(world: World, name: str, reason: str, replaced: bool = False) -> None:
    """Its incidents have ended, or it is not to go on. A command may have been meant to have the machine `replaced`."""
    node = world.state.nodes[name]
    world.turns.pop(name, None)
    if (ladder := node.ladder) is None:
        return
    attempt = ladder.attempts[-1] if ladder.attempts else None
    if attempt and ladder.stage == "drain":
        call_off(world, name, ladder, reason)
    elif attempt and ladder.is_busy and attempt.outcome is None:
        if attempt.step.startswith("run ") and (replaced or node.is_missing or node.presence == "gone"):
            attempt.outcome, attempt.detail = "verified", reason
            world.decide(RemediationCompleted(**_about(name, ladder, attempt), detail=reason))
        else:
            world.decide(RemediationFailed(**_about(name, ladder, attempt), error=f"it was not verified: {reason}"))
    if attempt and attempt.outcome == "verified":
        remedy_limits.count_cure(world)
    tell_faults(world, name, ladder)
    world.state.nodes.edit(name).ladder = None
    world.mending.discard(name)
    world.finishing.add(name)
    end_request(world, name, reason)
    notices.notify_updated(world, name)


def tell_faults(world: World, name: str, ladder: Ladder, mending: bool | None = None) -> None:
    """A fault outlasts the ladder, and takes what was tried into its last message and the report."""
    for fault in world.faults_on(name):
        is_out = any(each.takes_node_out and each.ended is None and each.rule != HOLD for each in fault.symptoms)
        if is_out and not fault.drill and fault.id not in ladder.faults:
            ladder.faults.append(fault.id)
    ladder.faults = [key for key in ladder.faults if key in world.state.faults]
    attempts = [each.model_copy() for each in ladder.carried_out]
    for fault in (world.state.faults[key] for key in ladder.faults if world.state.faults[key].remaining):
        if fault.attempts != attempts or mending not in (None, fault.mending):
            world.state.faults.edit(fault.id)
            fault.attempts, fault.mending = attempts, fault.mending if mending is None else mending


def _about(name: str, ladder: Ladder, attempt: Attempt | None = None) -> dict[str, Any]:
    about: dict[str, Any] = {"node": name, "rule": ladder.rule, "cause": ladder.cause}
    return about | {"step": attempt.step, "gpus": attempt.gpus} if attempt else about
