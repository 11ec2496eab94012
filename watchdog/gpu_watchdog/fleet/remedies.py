"""A node's ladder as `status`, `explain` and the page show it, or why a cordoned node has none."""

import json
from collections import Counter
from datetime import UTC, datetime

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.remediation import RemediationSettings
from gpu_watchdog.engine.core import remedy_limits, remedy_text, rungs
from gpu_watchdog.engine.core.fault_text import Summary
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.remedies import Attempt, allows
from gpu_watchdog.model.snapshot import Gpu
from gpu_watchdog.model.state import Ladder, LadderStage, NodeState, State

RESUME = "gpu-watchdog remediate --resume"
_SUBJECTS = {"idle": "the node's agent", "selftest": "the self-test", "reset_gpu": "the node's agent"}
_SUBJECTS |= {"reboot": "the node's agent", "run": "the command"}


class AttemptView(Model):
    step: str
    gpus: list[Gpu]
    began: datetime
    acted: datetime | None
    outcome: str | None
    summary: str


class RemedyView(Model):
    stage: LadderStage | None = None
    """None if the node has no ladder. `summary` then says why."""
    state: str
    summary: str
    needs_person: bool = False
    since: datetime | None = None
    waits: str | None = None
    deadline: datetime | None = None
    attempts: list[AttemptView] = []


def remediation_settings(state: State) -> RemediationSettings | None:
    """The `steps` and `at_once` of the engine that last led. None if remediation is off."""
    if (memo := state.memos.get(remedy_limits.SETTINGS)) is None:
        return None
    stored = json.loads(memo.value)
    return RemediationSettings(steps=stored["steps"], at_once=stored["at_once"])


def readers_world(state: State, now: float) -> World | None:
    """For asking the engine's own functions about the ladder. None if remediation is off."""
    if (remediation := remediation_settings(state)) is None:
        return None
    guards = state.memos.get("settings")
    settings = EngineSettings.model_validate_json(guards.value if guards else "{}")
    world = World(state, settings.model_copy(update={"remediation": remediation}), "reader")
    world.now = now
    return world


def view_remedy(world: World, name: str, fault: Summary) -> RemedyView | None:
    if ladder := fault.ladder:
        return _view(ladder, is_cured=fault.step is None)
    node = world.state.nodes[name]
    is_cause = any(match in fault.matches for match in rungs.faults(world, name))
    if node.cordon and not node.ladder and is_cause and (reason := _why_not(world, name)):
        return RemedyView(state="no remedy", summary=f"The watchdog is not mending the node: {reason}.")
    return None


def is_being_reset(state: State, name: str) -> bool:
    """The node's agent has been asked to reset a GPU, and has yet to answer."""
    ladder = state.nodes[name].ladder if name in state.nodes else None
    return ladder is not None and ladder.stage == "act" and ladder.attempts[-1].step == "reset_gpu"


def why_no_step(node: NodeState, steps: list[str]) -> str | None:
    if node.remedies is None:
        return "its agent has not said which steps it allows"
    if not any(allows(node.remedies, step) for step in steps):
        return f"its agent.remedies does not allow {' or '.join(steps)}"
    return None


def _why_not(world: World, name: str) -> str | None:
    """None if the fault has gone, and there is nothing to mend."""
    ladder = Ladder(since=world.now, rule="", cause="")
    if not any(match.stage == "active" for match in rungs.faults(world, name)):
        return None
    if reason := rungs.why_a_person(world, name, ladder):
        return reason
    if not rungs.lasting(world, name, ladder):
        return None
    if rungs.ahead(world, name, ladder):
        return rungs.hindrance(world, name)
    node = world.state.nodes[name]
    return why_no_step(node, world.remediation.rungs) or (
        "no step that can cure the fault is in both engine.remediation.steps and its agent.remedies"
    )


def _view(ladder: Ladder, is_cured: bool) -> RemedyView:
    has_rung = ladder.is_busy or ladder.stage == "simulated"
    summary = remedy_text.progress(ladder.model_copy(update={"attempts": ladder.attempts[-1:] if has_rung else []}))
    state, needs_person = remedy_text.word(ladder), ladder.stage == "exhausted"
    if needs_person and is_cured:
        state, needs_person = "left to a person", False
        summary = f"The watchdog gave up: {ladder.waits_for}. The fault has gone since."
    elif ladder.stage == "waiting" and ladder.overdue:
        state = "remedy overdue"
    return RemedyView(
        stage=ladder.stage,
        state=state,
        summary=summary or "The node is mended, and returns once its incidents have ended.",
        needs_person=needs_person,
        since=_moment(ladder.since),
        waits=_waits(ladder),
        deadline=_moment(deadline) if (deadline := _deadline(ladder)) else None,
        attempts=[_attempt(each, ladder) for each in ladder.attempts],
    )


def _waits(ladder: Ladder) -> str | None:
    if ladder.stage == "exhausted":
        return None
    if ladder.waits_for:
        return f"It waits{' for' if ladder.stage == 'drain' else ':'} {ladder.waits_for.removesuffix('.')}."
    if ladder.step:
        return f"It waits for {_SUBJECTS.get(ladder.step.action, 'the scheduler')}."
    return "It waits for the fault to clear." if ladder.stage == "verify" and ladder.test_at is None else None


def _deadline(ladder: Ladder) -> float | None:
    if ladder.stage == "waiting":
        return None if ladder.overdue else ladder.patience
    # A self-test that has been asked for may outlast the stage.
    test = ladder.step.deadline if ladder.step and ladder.stage == "verify" else None
    return max(ladder.due or 0, test or 0) or None


def _attempt(attempt: Attempt, ladder: Ladder) -> AttemptView:
    summary = remedy_text.tried([attempt])
    if attempt is ladder.attempts[-1] and (ladder.is_busy or ladder.stage == "simulated"):
        result = {"simulated": "would begin", "drain": "has begun, with its drain"}.get(ladder.stage, "is under way")
        summary = f"The step to {attempt.in_words()} {result}."
    return AttemptView(
        **attempt.model_dump(include={"step", "gpus", "outcome"}),
        began=_moment(attempt.began),
        acted=_moment(attempt.acted) if attempt.acted else None,
        summary=summary,
    )


def verification(node: NodeState) -> list[str]:
    """What the ladder adds to the conditions of the node's return."""
    if (ladder := node.ladder) is None or not (ladder.is_busy or ladder.stage == "waiting"):
        return []
    step = f"the step to {ladder.attempts[-1].in_words()}" if ladder.is_busy else "its next step"
    unless = "" if ladder.keeps_incidents else ", unless the fault goes before that"
    return [f"The watchdog must verify the node after {step}{unless}."]


def remedies_summary(state: State) -> str | None:
    if (settings := remediation_settings(state)) is None:
        return None
    counts = Counter(remedy_text.word(node.ladder) for node in state.nodes.values() if node.ladder)
    nodes = ", ".join(f"{word}: {count:,}" for word, count in sorted(counts.items())) or "none under way"
    if remedy_limits.is_stopped(state):
        return f"STOPPED, since they kept failing; {nodes}. To go on: {RESUME}"
    return f"{nodes}; at most {settings.at_once:,} at once"


def _moment(time: float) -> datetime:
    return datetime.fromtimestamp(round(time), UTC)
