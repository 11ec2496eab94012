"""Runs the self-test on a machine that has an idle GPU."""

from pathlib import Path

import pytest

from gpu_watchdog.probes.nvml.probe import NvmlProbe
from gpu_watchdog.probes.selftest import run_selftest
from gpu_watchdog.probes.selftest.verdict import choose

pytestmark = pytest.mark.hardware


async def test_healthy_gpus_pass_with_plausible_rates():
    probe = NvmlProbe(timeout=60)
    try:
        if not choose(await probe.read(), (), need_all=False)[0]:
            pytest.skip("there is no idle NVIDIA GPU")
        result = await run_selftest(probe.read, Path("/"), timeout=280)
    finally:
        await probe.close()
    assert result.status == "ok", result.output
    for gpu in result.gpus:
        # An integrated GPU has no memory of its own to report.
        assert gpu.tested_bytes > (gpu.reading.memory_bytes or 0) / 2
        assert all(1e8 < rate < 5e12 for rate in (gpu.to_gpu, gpu.from_gpu, *gpu.to_peers.values()))
