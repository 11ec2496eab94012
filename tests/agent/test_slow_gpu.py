"""Clocks and power through the real reader and pynvml, against the fake library."""

import pytest

from gpu_watchdog.fleet.slow_gpus import confirm_slow_gpus
from gpu_watchdog.metrics.agent import agent_metrics
from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.probes.nvml.probe import NvmlProbe
from gpu_watchdog.probes.port import FULL_READ, SimulatedProbe
from gpu_watchdog.signals.clocks import slow_gpus
from support.diffs import gpu

BUSY = {"utilization": 100, "reasons": 0, "milliwatts": 629_450}


@pytest.fixture
async def probe(node):
    yield (probe := NvmlProbe(timeout=30))
    await probe.close()


@pytest.mark.parametrize("old_driver", [False, True])
async def test_the_clock_its_gravest_reason_and_the_power_are_read(node, probe, old_driver):
    node.nvml.old = old_driver
    node.settings()  # It points the reader at the library.
    reasons = {0: "none", 0x4000: "none", 0x6: "power_cap", 0x2: "clock_setting", 0x8C: "power_brake", None: None}
    for bits in reasons:
        node.nvml.add(**BUSY | {"reasons": bits, "mhz": 1755})
    node.nvml.add("gb10")
    *cards, bare = (await probe.read()).gpus
    assert [each.clock_reason for each in cards] == list(reasons.values())
    assert {(each.clock_mhz, each.power_watts, each.power_limit_watts) for each in cards} == {(1755, 629, 700)}
    assert (bare.clock_mhz, bare.power_watts, bare.power_limit_watts) == (None, None, None)


async def test_a_clock_from_a_pause_is_never_paired_with_a_load(node, probe):
    card = node.nvml.add()
    node.settings()
    for poll in range(3 * FULL_READ):
        pause = poll % FULL_READ == 0
        card.set(utilization=0 if pause else 100, mhz=345 if pause else 1980)
        assert (await probe.read()).gpus[0].clock_mhz == (345 if pause else 1980)


async def test_a_slow_gpu_opens_an_incident_that_names_its_job_and_ends_with_no_cordon(machine):
    cards = machine.add(4, **BUSY)
    machine.nvml.process(7)
    await machine.start()
    cards[2].set(mhz=396, pids=[7])
    await machine.node.until("clock.lagging")
    assert (await machine.after(3600, polls=0), machine.cordoned) == ({"gpu-lagging"}, False)
    [said] = machine.said("clock.lagging")
    assert (said["gpu"]["pci"], said["clock_mhz"], said["siblings_mhz"]) == (cards[2].pci, 396, 1980)
    assert [each.pid for told in machine.rig.deliver("owner") for each in told.owners] == [7]
    cards[2].set(mhz=1980)
    await machine.node.until("clock.recovered")
    assert await machine.after(60, polls=0) == set()


def test_check_warns_of_a_gpu_at_a_fifth_of_its_siblings_clock(cli, fake_nvml, tmp_path):
    fake_nvml.add(**BUSY)
    fake_nvml.add(**BUSY, mhz=396)
    config = {"state_dir": str(tmp_path / "state"), "agent": fake_nvml.agent_config}
    done = cli.run("check", config=config, env=fake_nvml.env)
    assert done.returncode == 1
    assert done.stdout.startswith("GPU WARNING: GPU 1 runs at 396 MHz, and its siblings at 1,980: the driver gives no")


@pytest.mark.parametrize(
    ("mhz", "load", "slow"), [(396, 100, True), (1980, 100, False), (345, 0, False)], ids=["slow", "start", "end"]
)
async def test_check_believes_a_low_clock_only_if_it_lasts(mhz, load, slow):
    sibling = gpu(1, utilization_percent=100, clock_mhz=1980)
    first = Snapshot(gpus=[gpu(utilization_percent=100, clock_mhz=396), sibling])
    await confirm_slow_gpus(SimulatedProbe([gpu(utilization_percent=load, clock_mhz=mhz), sibling]), first, 0)
    assert bool(slow_gpus(first)) == slow


async def test_the_clock_and_the_power_are_metrics(node):
    node.nvml.add(**BUSY)
    await node.start()
    found = {each.name: each.value for family in agent_metrics(node._agent, "gpu-01") for each in family.samples}
    names = ("clock_hertz", "power_watts", "power_limit_watts")
    assert [found[f"gpu_watchdog_gpu_{name}"] for name in names] == [1.98e9, 629, 700]
