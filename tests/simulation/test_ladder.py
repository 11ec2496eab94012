"""The ladder keeps its promises in seeded histories, and with a crash at each point of all three rungs."""

from collections import Counter
from functools import partial

import pytest

from simulation.full_ladder import FullLadder
from simulation.seeds import broken_promise

STEPS = ["reset_gpu", "reboot", "run cycle"]
WHOLE = ", ".join(STEPS)
SEEDS = [*range(0, 20, 2), 40, 96, 128, 142, 188, 310, 1868]


def test_the_promises_hold_in_seeds_that_reach_each_stage_and_outcome():
    reached = Counter()
    assert {seed: broken_promise(seed, reached) for seed in SEEDS} == dict.fromkeys(SEEDS)
    stages = ("waiting", "drain", "act", "boot", "verify", "probation", "exhausted", "simulated")
    answers = {
        "idle": ("passed", "failed"),
        "reset_gpu": ("passed", "failed", "refused"),
        "reboot": ("passed", "failed", "refused"),
        "selftest": ("passed", "failed", "skipped", "unknown"),
    }
    assert set(reached) >= {
        *(f"{stage}, with {kind}" for stage in stages for kind in ("kubernetes", "slurm", "no scheduler")),
        *(f"{verb}: {step}" for verb in ("started", "called off", "failed", "completed") for step in STEPS),
        *(f"the agent's {task}: {status}" for task, statuses in answers.items() for status in statuses),
        *("exhausted", "stopped", "shown in a dry run", "a job is evicted", "a node does not come back"),
    }


def steps_of(fleet):
    """Of a ladder that has mended its machine."""
    assert (fleet.machine.defects, fleet.owner(fleet.machine.name), fleet.engine.state.incidents) == ({}, "free", {})
    return ", ".join(fleet.promises.carried)


@pytest.mark.parametrize("kind", ["kubernetes", "slurm"])
def test_the_engine_crashes_at_each_point_of_a_full_ladder(kind):
    whole = FullLadder(kind)
    first, outcomes = whole.engine.points + 1, Counter()
    assert steps_of(whole.climb()) == WHOLE
    for point in range(first, whole.engine.points + 1):
        fleet = FullLadder(kind)
        fleet.engine.crash_at = point
        fleet.climb()
        outcomes["needs a person" if fleet.promises.wait_for_a_person() else steps_of(fleet)] += 1
    # A step that was stored and never started is not tried again, and the last has no next.
    assert outcomes.pop("needs a person") == 1
    assert set(outcomes) == {WHOLE, *["reset_gpu, run cycle"] * (kind == "slurm")}


@pytest.mark.parametrize(("kind", "lose_state"), [("kubernetes", False), ("slurm", False), (None, True)])
def test_the_agent_crashes_in_each_round_of_a_full_ladder(kind, lose_state):
    outcomes = Counter()
    for when in range(1, FullLadder(kind).climb().rounds):
        fleet = FullLadder(kind)
        fleet.climb({when: partial(fleet.crash_agent, lose_state)})
        outcomes["needs a person" if fleet.promises.wait_for_a_person() else steps_of(fleet)] += 1
    # A request is for one agent, and a new state makes another.
    assert set(outcomes) == {WHOLE, *["reboot, run cycle", "reset_gpu, run cycle"] * lose_state}
