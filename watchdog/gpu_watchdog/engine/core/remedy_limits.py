"""Limits on remedies that outlast a ladder: so many a day for a node, and a stop when they keep failing."""

import json

from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.remedies import RemediationResumed, RemediationStopped
from gpu_watchdog.model.state import State, Tally
from gpu_watchdog.model.subjects import FLEET

DAY = 86_400.0
SETTINGS = "remediation"
"""The key of a memo that has `engine.remediation`, for readers."""
_STOPPED, _FAILED_ON = "remedies stopped", "remedies failed on"


def _key(world: World, name: str) -> str:
    """By the scheduler's name, so that neither a rename nor a replacement of the machine starts the count again."""
    return f"remedies/{world.names.of(name)}"


def steps_today(world: World, name: str) -> list[float]:
    return [time for time in world.state.tallies.get(_key(world, name), Tally()).times if time > world.now - DAY]


def count_step(world: World, name: str) -> None:
    key, expires = _key(world, name), world.now + DAY
    world.state.tallies.put(key, Tally(times=[*steps_today(world, name), world.now], expires=expires))
    world.timers.set("tallies", key, expires)


def is_stopped(state: State) -> bool:
    return _STOPPED in state.memos


def count_cure(world: World) -> None:
    world.state.memos.remove(_FAILED_ON)


def count_failure(world: World, name: str) -> None:
    """A run of failures ends with a cure, or after a day without one more."""
    memo, settings = world.state.memos.get(_FAILED_ON), world.settings.remediation
    nodes = list(dict.fromkeys([*(json.loads(memo.value) if memo else ()), name]))
    if settings is None or is_stopped(world.state):
        return
    world.remember(_FAILED_ON, json.dumps(nodes), DAY)
    if len(nodes) >= settings.stop_after:
        world.remember(_STOPPED)
        world.decide(RemediationStopped(node=FLEET, condition=_STOPPED, nodes=nodes))
        _reconsider(world)


def resume(world: World, reason: str) -> None:
    if is_stopped(world.state):
        world.state.memos.remove(_STOPPED)
        world.state.memos.remove(_FAILED_ON)
        world.decide(RemediationResumed(node=FLEET, condition=_STOPPED, reason=reason))
        _reconsider(world)


def adopt_settings(world: World) -> None:
    memo = world.state.memos.get(SETTINGS)
    if (settings := world.settings.remediation) is None:
        world.state.memos.remove(SETTINGS)
        resume(world, "remediation is switched off")
    elif memo is None or memo.value != settings.model_dump_json():
        world.remember(SETTINGS, settings.model_dump_json())


def _reconsider(world: World) -> None:
    world.unsettled |= {name: None for name, node in world.state.nodes.items() if node.cordon}
