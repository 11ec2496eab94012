"""CUDA's view, through a fake libcuda.so.1."""

import asyncio
import ctypes.util
from pathlib import Path

import pytest

from gpu_watchdog.agent.pause import Pause
from gpu_watchdog.model.snapshot import CudaView, DriverProblem, Snapshot
from gpu_watchdog.probes.cuda import MAX_HANGS, CudaProbe
from support.inventory import GIB, cards
from support.parts import eventually

HANG, CRASH = -1, -2
SEEN = Snapshot(gpus=cards("h100", 2))
AWAY = Snapshot(driver=DriverProblem(reason="not_loaded"))


async def answer(probe, snapshot=SEEN):
    probe.saw(snapshot)
    return await eventually(lambda: probe.view)


async def test_cuda_is_asked_once_for_each_start_of_the_driver(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cuda.set(0, "0000:3b:00.0", "0000:1b:00.0")
    probe = CudaProbe(30)
    view = await answer(probe)
    assert [(each.pci, each.memory_bytes) for each in view.devices] == [
        ("0000:3b:00.0", 79 * GIB),
        ("0000:1b:00.0", 79 * GIB),
    ]
    assert await answer(probe) is view
    assert not Path(f"/proc/{cuda.starts[0]}").exists()
    probe.saw(AWAY)
    assert probe.view is None
    await answer(probe)
    assert len(cuda.starts) == 2


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has CUDA")
async def test_without_the_library_nothing_is_known():
    assert await answer(CudaProbe(30)) == CudaView()


async def test_a_refusal_is_named_and_asked_about_again(cuda):
    cuda.set(802)
    probe = CudaProbe(30, first_retry=0.05)
    assert (await answer(probe)).error == "cuInit: CUDA_ERROR_SYSTEM_NOT_READY (802)"
    cuda.set(0, "0000:3b:00.0")
    await eventually(lambda: probe.view.devices)


async def test_a_crash_is_an_error_of_cuda(cuda):
    cuda.set(CRASH)
    probe = CudaProbe(30)
    assert "ended with status -9" in (await answer(probe)).error
    await probe.close()


async def test_a_hang_ends_at_the_deadline_and_hung_children_do_not_pile_up(cuda):
    cuda.set(HANG)
    probe = CudaProbe(0.2)
    for _ in range(MAX_HANGS):
        assert (await answer(probe)).error == "no answer in 200ms"
        probe.saw(AWAY)
    running = asyncio.all_tasks()
    probe.saw(SEEN)
    assert asyncio.all_tasks() == running


async def test_a_pause_waits_for_the_child_and_closing_ends_it(cuda, tmp_path):
    cuda.set(HANG)
    pause = Pause(tmp_path, None)
    probe = CudaProbe(60, pause.lock_path)
    probe.saw(SEEN)
    await eventually(lambda: cuda.starts)
    assert not pause.driver_is_free()
    await probe.close()
    await eventually(pause.driver_is_free)


async def test_cuda_is_asked_although_the_lock_file_cannot_be_made(cuda, tmp_path):
    cuda.set(0, "0000:3b:00.0")
    view = await answer(CudaProbe(30, tmp_path / "no-such-folder/driver.lock"))
    assert (view.error, len(view.devices or ())) == (None, 1)


async def test_the_real_agent_reports_cudas_view_and_a_missing_gpu_is_an_event(cuda, fake_nvml, site):
    first, second, _ = (fake_nvml.add() for _ in range(3))
    cuda.set(0, second.pci, first.pci)
    await site.start_engine(reconcile_interval="100ms")
    env = fake_nvml.env | {"LD_LIBRARY_PATH": f"{fake_nvml.env['LD_LIBRARY_PATH']}:{cuda.folder}"}
    config = site.config | {"agent": fake_nvml.agent_config}
    site.cli.start("agent", config=config, env=env)
    [alarm] = await eventually(lambda: site.events("census.disagreed"))
    assert (alarm["source"], alarm["present"], alarm["listed"]) == ("cuda", 3, 2)
    rows = await site.gpus("--source", "cuda")
    assert [(row["index"], row["uuid"], row["memory_bytes"]) for row in rows] == [
        (0, second.uuid, 79 * GIB),
        (1, first.uuid, 79 * GIB),
    ]
    assert len(cuda.starts) == 1

    assert (await site.run("pause", "--for", "10m", agent=fake_nvml.agent_config)).returncode == 0
    await site.until(**{"gpu-01": ["unknown"] * 3})
    assert len(cuda.starts) == 1
    cuda.set(0, *(gpu.pci for gpu in fake_nvml.gpus))
    Pause(Path(site.config["state_dir"]), None).end()
    await eventually(lambda: site.events("census.agreed"))
    assert len(cuda.starts) == 2
