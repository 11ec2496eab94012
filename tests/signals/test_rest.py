"""A look that finds nothing new takes short cuts, and none of them may change what comes of it."""

import random
from collections import Counter

import pytest

from gpu_watchdog.agent.diff import NodeDiff
from gpu_watchdog.agent.store import AgentState
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.probes.host import HostProbe
from gpu_watchdog.probes.nvml.device import RARE_EVERY
from gpu_watchdog.signals.state import DiffState
from support.parts import eventually

GAUGES = {
    "temperatures": [{"core": {"celsius": celsius, "slowdown": 89}} for celsius in (40, 41, 80, 85, 90)],
    "utilization_percent": [0, 50, 99, 100],
    "memory_used_bytes": [0, 2**30],
    "process_memory": [None, {7: 2**30}],
    "clock_mhz": [400, 1200, 1980],
    "clock_reason": ["none", "power_cap"],
    "power_watts": [300, 700],
}
READINGS = {
    "lost": [None, None, None, "fell_off_bus"],
    "slowdowns": [None, [], ["hardware"]],
    "ecc": [{"corrected": count, "uncorrected": count // 3} for count in range(9)],
    "repairs_pending": [{}, {"row_remap": False}, {"row_remap": True}],
    "recovery_action": ["none", "reset_gpu"],
    "pcie_width": [8, 16],
    "nvlinks": [{}, {0: True}, {0: False}],
    "fabric": ["healthy", "failed"],
    "sharing": ["whole", "mig"],
    "owners": [None, [], [{"pid": 7}]],
}
NODE = {"booting": [False, False, True], "driver": [None, None, {"reason": "no_permission"}]}


@pytest.mark.parametrize("seed", range(5))
def test_a_diff_at_rest_gives_the_events_and_state_of_one_that_judges_everything(seed):
    pick, settings, rested = random.Random(seed).choice, AgentSettings(node="n"), Counter()
    resting, state = NodeDiff(settings, DiffState()), DiffState()
    cards, node = [{"uuid": f"GPU-{n}", "vendor": "nvidia", "sku": "H100"} for n in range(2)], {}
    gpus = [{"gpu": card, "pcie_max_width": 16} for card in cards]
    for now in range(1, 3000):
        for values, choices, odds in ((pick(gpus), GAUGES, 4), (pick(gpus), READINGS, 12), (node, NODE, 150)):
            if not pick(range(odds)):
                name = pick(list(choices))
                values[name] = pick(choices[name])
        # A new diff has no last look to compare with.
        diffs = resting, NodeDiff(settings, state)
        ours, full = (diff.poll(Snapshot(gpus=gpus, **node), now) for diff in diffs)
        assert [(event.type, event.data) for event in ours] == [(event.type, event.data) for event in full]
        assert (resting.state.slots, list(resting.state.conditions)) == (state.slots, list(state.conditions))
        rested[not resting.state_changed] += 1
    assert min(rested[True], rested[False]) > 300


def test_errors_that_were_held_back_are_sent_although_the_count_has_stopped_rising():
    diff, sent = NodeDiff(AgentSettings(node="n"), DiffState()), []
    for now in range(100):
        snapshot = Snapshot(gpus=[{"gpu": {"uuid": "GPU-0"}, "ecc": {"corrected": min(now, 10)}}])
        sent += [event.data["delta"] for event in diff.poll(snapshot, now)]
    assert (sent, diff.state_changed) == ([1, 1, 1, 7], False)


async def test_sharing_is_whole_again_when_the_mps_server_has_gone(node):
    node.nvml.process(7, name="nvidia-cuda-mps")
    gpu, probe = node.nvml.add(pids=[7]), HostProbe(node.settings().agent, debounce=False)

    async def shared_as(mode):
        return (await probe.read()).gpus[0].sharing == mode

    try:
        assert await shared_as("mps")
        gpu.set(pids=[])
        await eventually(lambda: shared_as("whole"))
    finally:
        await probe.close()


async def test_a_reading_is_made_anew_only_if_it_has_changed_and_then_in_the_same_poll(node):
    gpu, _, probe = node.nvml.add(), node.nvml.add(), HostProbe(node.settings().agent, debounce=False)
    try:
        first = (await probe.read()).gpus
        for step in range(1, 2 * RARE_EVERY):
            gpu.set(celsius=40 + step // 2, uncorrected=(step + 1) // 2)
            changed, still = (await probe.read()).gpus
            assert (changed.temperatures["core"].celsius, changed.ecc.uncorrected) == (40 + step // 2, (step + 1) // 2)
            assert still is first[1]
        assert (first[0].temperatures["core"].celsius, first[0].ecc.uncorrected) == (40, 0)
    finally:
        await probe.close()


async def test_a_count_that_waits_for_its_event_is_stored_by_a_poll_that_finds_nothing_new(node):
    gpu = node.nvml.add()
    await node.start()
    gpu.xid(31, nvml=False)
    await node.until("xid.logged")
    await node.rest(5)
    gpu.xid(31, nvml=False)
    store = node._agent._store
    await eventually(lambda: [each.total for each in store.state.log.occurrences.values()] == [2])
    await node.rest(2)
    stored = AgentState.model_validate_json(store._db.execute("SELECT value FROM state").fetchone()[0])
    assert (stored.cursor, stored.log) == (store.state.cursor, store.state.log)
