"""A few seeds hold every promise, and each promise is seen to break when its guard is taken out."""

import pytest

from gpu_watchdog.engine.core import actions, evidence, matches, overrides
from gpu_watchdog.engine.workers import liveness
from gpu_watchdog.model.state import NodeState
from simulation.seeds import broken_promise


# Odd seeds have no remediation. The high ones once found a fault in the engine.
@pytest.mark.parametrize("seed", [*range(1, 32, 2), 954, 1379, 2902, 4260, 5055, 8367, 8915, 9141])
def test_the_promises_hold(seed):
    assert broken_promise(seed) is None


def an_uncordon_is_a_cure(patch):
    real = overrides.uncordoned

    def uncordoned(world, name, cordon):
        real(world, name, cordon)
        matches.dismiss(world, name, "put back", lambda match: match.overridden)

    patch.setattr(overrides, "uncordoned", uncordoned)


def nobody_is_asked_again(patch):
    patch.setattr(liveness.HeartbeatWatch, "to_ask", lambda self, nodes: {})


def a_recovery_is_ignored(patch):
    patch.setattr(evidence, "apply", lambda *given: None)


def dead_nodes_count(patch):
    patch.setattr(NodeState, "is_living", True)


def a_dry_run_runs_commands(patch):
    patch.setattr(actions, "_is_pretended", lambda world, match: False)


@pytest.mark.parametrize(
    ("plant", "caught"),
    [
        (an_uncordon_is_a_cure, "a lasting fault was called resolved"),
        (a_recovery_is_ignored, "a healthy node stays out"),
        (nobody_is_asked_again, "a fault has no incident"),
        (dead_nodes_count, "the budget was exceeded"),
        (a_dry_run_runs_commands, "a dry run started something"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, caught):
    plant(monkeypatch)
    assert any(caught in (broken_promise(seed) or "") for seed in range(1, 200, 2))
