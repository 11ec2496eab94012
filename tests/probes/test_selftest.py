"""The self-test's real children, on a fake libcuda.so.1."""

import asyncio
import ctypes.util
import re
import subprocess
from pathlib import Path

import pytest

from gpu_watchdog.agent.pause import Pause
from gpu_watchdog.model.snapshot import Gpu, GpuReading, Owner, Snapshot
from gpu_watchdog.probes.selftest import run_selftest, workload
from support.cuda import CRASH, ECC_UNCORRECTABLE, HANG, HEALTHY, NVLINK_UNCORRECTABLE, OUT_OF_MEMORY
from support.parts import eventually, program

JOB = [Owner(pid=4242, process="train")]


class Machine:
    """Three GPUs behind an NVSwitch. `polls` holds what happens just before each of the next reads."""

    def __init__(self, cuda, host):
        self.gpus = [Gpu(uuid=f"GPU-{n}", index=n, pci=f"0000:{n + 1}b:00.0", vendor="nvidia") for n in range(3)]
        self.readings = [GpuReading(gpu=gpu, owners=[], nvswitch_links=18) for gpu in self.gpus]
        self.polls, self._root = [], host.root
        for gpu in self.gpus:
            host.add_nvidia(gpu.pci)
        cuda.follow(self)

    async def read(self):
        for name, value in (self.polls.pop(0) if self.polls else {}).items():
            setattr(self.readings[1], name, value)
        return Snapshot(gpus=self.readings).model_copy(deep=True)

    async def test(self, **options):
        result = await run_selftest(self.read, self._root, **options)
        print(result.output)
        return result


@pytest.fixture
def machine(cuda, host):
    return Machine(cuda, host)


def blamed(result):
    return [(each.status, *(gpu.index for gpu in each.gpus)) for each in result.findings]


async def test_healthy_gpus_pass_with_most_of_their_memory_tested_and_every_rate_measured(machine, cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = await machine.test()
    assert (result.status, result.findings) == ("ok", ())
    assert result.output.startswith("3 GPUs passed")
    for each in result.gpus:
        assert 0.8 < each.tested_bytes / HEALTHY["free"] <= 0.9
        assert [each.to_gpu, each.from_gpu, *each.to_peers.values()] == pytest.approx([55e9, 52e9, 370e9, 370e9], 1e-4)
        assert each.width == 16
    assert not any(Path(f"/proc/{pid}").exists() for pid in cuda.starts)


@pytest.mark.parametrize(
    ("script", "says"),
    [
        ({"stuck_at": 1_500_000, "stuck_to": 1}, "wrong data: wrote 0x.., read 0x.. at byte 1,500,000"),
        ({"stuck_at": 1_500_000, "stuck_to": 0}, "wrote 0x55, read 0x54 at byte 1,500,000, in the checkerboard"),
        ({"wraps_at": 2**20}, "wrong data: .* in the address pattern"),
        ({"fails_in": "cuMemcpyDtoH_v2", "result": ECC_UNCORRECTABLE}, "memory test: .*CUDA_ERROR_ECC_UNCORRECTABLE"),
        ({"fails_in": "cuDevicePrimaryCtxRetain", "result": ECC_UNCORRECTABLE}, "CUDA_ERROR_ECC_UNCORRECTABLE"),
    ],
)
async def test_a_bad_gpu_is_critical_and_the_others_pass(machine, cuda, script, says):
    cuda.script(machine.gpus[1], **script)
    result = await machine.test()
    assert (result.status, blamed(result)) == ("critical", [("critical", 1)])
    assert re.match(rf"GPU 1 \(0000:2b:00.0\): failed .*{says}.*; 2 GPUs passed", result.output)


@pytest.mark.parametrize(
    ("function", "code", "says"),
    [
        ("cuMemAlloc_v2", OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuDevicePrimaryCtxRetain", 46, "CUDA_ERROR_DEVICE_UNAVAILABLE"),
        ("cuMemcpyHtoD_v2", 999, "CUDA_ERROR_UNKNOWN"),
        ("cuMemcpyHtoD_v2", CRASH, "the memory test: the process ended with status -9"),
    ],
)
async def test_what_could_not_run_is_unknown_and_names_its_gpu(machine, cuda, function, code, says):
    cuda.script(machine.gpus[1], fails_in=function, result=code)
    result = await machine.test()
    assert (result.status, blamed(result)) == ("unknown", [("unknown", 1)])
    assert says in result.output


async def test_a_hung_gpu_is_named_and_killed_and_the_others_are_still_tested(machine, cuda):
    cuda.script(machine.gpus[0], fails_in="cuDevicePrimaryCtxRetain", result=HANG)
    result = await machine.test(timeout=12, gpus=["GPU-0", "GPU-1"])
    assert (result.status, blamed(result)) == ("unknown", [("unknown", 0)])
    assert re.search("no answer in .*; 1 GPU passed", result.output)
    await eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in cuda.starts))


async def test_a_driver_that_is_never_read_ends_at_the_deadline(host):
    result = await run_selftest(asyncio.Event().wait, host.root, timeout=0.05)
    assert result[:2] == ("unknown", "the test did not finish in 50ms")


async def test_a_gpu_that_falls_off_the_bus_under_the_load_is_critical(machine, cuda):
    cuda.script(machine.gpus[1], fails_in="cuMemcpyHtoD_v2", result=999)
    machine.polls = [{}, {}, {"lost": "fell_off_bus"}]
    result = await machine.test()
    assert result.status == "critical"
    assert result.output.startswith("GPU 1 (0000:2b:00.0): lost: fell_off_bus")


async def test_a_gpu_that_cuda_lacks_is_critical_only_if_cuda_has_another(machine, cuda):
    cuda.set(0, machine.gpus[0].pci, machine.gpus[2].pci)
    assert blamed(await machine.test()) == [("critical", 1)]
    cuda.set(0)
    assert (await machine.test()).status == "unknown"


@pytest.mark.parametrize(("code", "status"), [(802, "unknown"), (CRASH, "unknown"), (34, "skipped")])
async def test_cuda_that_does_not_start_fails_no_gpu(machine, cuda, code, status):
    cuda.set(code)
    assert (await machine.test()).status == status


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has CUDA")
async def test_without_the_library_it_is_skipped(machine, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert (await machine.test())[:2] == ("skipped", "skipped: there is no CUDA library (libcuda.so.1)")


async def test_with_a_library_that_lacks_a_function_it_is_skipped(machine, cuda):
    cuda.only_list()
    assert (await machine.test())[:2] == ("skipped", "skipped: the CUDA library lacks cuDeviceGetAttribute")


def test_the_functions_that_it_checks_for_are_those_that_nvidias_header_names(cuda_library):
    symbols = subprocess.check_output([program("nm"), "-D", "--defined-only", cuda_library], text=True)
    assert set(re.findall(r" T (cu\w+)", symbols)) == set(workload.FUNCTIONS)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ({"garbles_peers": 1}, ("critical", 1, 0)),
        ({"fails_in": "cuMemcpyPeerAsync", "result": NVLINK_UNCORRECTABLE}, ("critical", 0, 1)),
        ({"fails_in": "cuMemcpyPeerAsync", "result": CRASH}, ("unknown", 0, 1)),
        ({"to_peer": 20}, ("warning", 1)),
        ({"to_gpu": 3}, ("warning", 1)),
        ({"from_gpu": 3}, ("warning", 1)),
    ],
)
async def test_a_bad_link_is_put_down_to_its_gpu_or_pair(machine, cuda, script, expected):
    cuda.script(machine.gpus[1], **script)
    assert blamed(await machine.test()) == [expected]


async def test_a_gpu_with_no_peer_access_passes(machine, cuda):
    cuda.script(machine.gpus[1], to_peer=0)
    result = await machine.test()
    assert (result.status, [len(each.to_peers) for each in result.gpus]) == ("ok", [1, 0, 1])


async def test_an_integrated_gpu_leaves_most_memory_to_the_host(machine, cuda):
    cuda.script(machine.gpus[0], integrated=1)
    [gpu] = (await machine.test(gpus=["GPU-0"])).gpus
    assert 0 < gpu.tested_bytes <= HEALTHY["free"] / 4


async def test_the_width_that_counts_is_the_one_under_load(machine, cuda, host):
    for gpu in machine.gpus:
        host.set(gpu.pci, {"current_link_width": 4})
    for gpu in machine.gpus[:2]:
        cuda.script(gpu, link=host.device(gpu.pci) / "current_link_width")
    result = await machine.test()
    assert blamed(result) == [("warning", 2)]
    assert "x4 under load, against its siblings' x16" in result.output
    assert (await machine.test(pcie_width=4)).status == "ok"


@pytest.mark.parametrize("polls_before", [0, 1])
async def test_a_gpu_with_a_job_gets_no_context_even_if_the_job_came_while_cuda_started(machine, cuda, polls_before):
    machine.polls = [*[{}] * polls_before, {"owners": JOB}]
    result = await machine.test()
    assert result.status == "ok"
    assert re.fullmatch(r"2 GPUs passed .*; GPU 1 .*: not tested: in use by process 4242 \(train\)", result.output)
    assert set(cuda.contexts) == {machine.gpus[0].pci, machine.gpus[2].pci}


@pytest.mark.parametrize("polls_before", [2, 3])
async def test_a_job_that_comes_after_the_memory_test_keeps_its_gpu_out_of_the_peer_copies(machine, cuda, polls_before):
    machine.polls = [*[{}] * polls_before, {"owners": JOB}]
    await machine.test()
    assert [cuda.contexts.count(gpu.pci) for gpu in machine.gpus] == [2, 1, 2]


async def test_its_own_child_that_the_driver_still_lists_is_not_taken_for_a_job(machine):
    machine.polls = [{}, {}, {"owners": JOB}, {}, {"owners": []}]
    assert (await machine.test(gpus=["GPU-0", "GPU-1"])).status == "ok"


async def test_only_the_named_gpus_are_touched_and_a_busy_one_among_them_is_unknown(machine, cuda):
    machine.polls = [{}, {"owners": JOB}]
    assert blamed(await machine.test(gpus=["GPU-1", "GPU-2"])) == [("unknown", 1)]
    assert cuda.contexts == [machine.gpus[2].pci]


async def test_the_children_hold_the_lock_and_cancelling_kills_them(machine, cuda, tmp_path):
    cuda.script(machine.gpus[0], fails_in="cuDevicePrimaryCtxRetain", result=HANG)
    pause = Pause(tmp_path, None)
    test = asyncio.create_task(machine.test(lock=pause.lock_path))
    await eventually(lambda: cuda.contexts)
    assert not pause.driver_is_free()
    test.cancel()
    await eventually(pause.driver_is_free)
    assert test.cancelled()
