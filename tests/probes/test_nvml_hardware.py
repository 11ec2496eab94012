"""Compares the probe with nvidia-smi, on a machine that has a GPU."""

import csv
import shutil
import subprocess

import pytest

from gpu_watchdog.probes.nvml.probe import NvmlProbe
from gpu_watchdog.signals.thermal import thresholds

pytestmark = pytest.mark.hardware

FIELDS = "uuid,name,pci.bus_id,memory.total,temperature.gpu,ecc.errors.uncorrected.volatile.total,driver_version"
FIELDS += ",clocks.max.sm,enforced.power.limit"


@pytest.fixture
async def pairs():
    """Each GPU as the probe reads it, with its row from nvidia-smi."""
    argv = ["nvidia-smi", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits"]
    done = shutil.which(argv[0]) and subprocess.run(argv, capture_output=True, text=True, timeout=60)
    if not done or done.returncode:
        pytest.skip("there is no NVIDIA GPU")
    rows = {
        row["uuid"]: row for row in csv.DictReader(done.stdout.splitlines(), FIELDS.split(","), skipinitialspace=True)
    }
    probe = NvmlProbe(timeout=60)
    snapshot = await probe.read()
    await probe.close()
    assert snapshot.driver is None
    assert {reading.gpu.uuid for reading in snapshot.gpus} == rows.keys()
    return [(reading, rows[reading.gpu.uuid]) for reading in snapshot.gpus]


def number(text):
    return int(text) if text.isdigit() else None


async def test_identity_and_counts_equal_those_of_nvidia_smi(pairs):
    for reading, row in pairs:
        assert (reading.gpu.sku, reading.driver_version) == (row["name"], row["driver_version"])
        assert row["pci.bus_id"].lower().endswith(reading.gpu.pci)
        assert (reading.memory_bytes and reading.memory_bytes / 2**20) == pytest.approx(
            number(row["memory.total"]), abs=1
        )
        assert reading.ecc.uncorrected == number(row["ecc.errors.uncorrected.volatile.total"])


async def test_the_temperature_is_that_of_nvidia_smi_and_its_thresholds_are_degrees(pairs):
    for reading, row in pairs:
        core = reading.temperatures.get("core")
        assert (core and core.celsius) == pytest.approx(number(row["temperature.gpu"]), abs=10)
        assert not core or 70 <= thresholds(core, None)["critical"] <= 110


async def test_the_clock_and_the_power_are_within_what_nvidia_smi_allows(pairs):
    """Both move from one moment to the next, so only their limits can be compared."""
    for reading, row in pairs:
        if fastest := number(row["clocks.max.sm"]):
            assert 100 <= reading.clock_mhz <= fastest
            assert reading.clock_reason
        limit = number(row["enforced.power.limit"].partition(".")[0])
        assert reading.power_limit_watts == pytest.approx(limit, abs=1)
        assert not (limit and reading.power_watts) or reading.power_watts <= 2 * limit
