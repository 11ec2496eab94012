"""The self-test as the engine asks for it. What it measures is tested in tests/probes/."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpu_watchdog.agent.pause import Pause
from support.cuda import HANG, OUT_OF_MEMORY
from support.parts import eventually


@pytest.fixture
def start(node, cuda, monkeypatch):
    async def start(**agent):
        cuda.follow(node.nvml)
        node.launch(heartbeat="100ms", **agent)
        monkeypatch.setenv("LD_LIBRARY_PATH", cuda.env["LD_LIBRARY_PATH"])
        await node.until("agent.started")

    return start


@pytest.mark.parametrize(
    ("trouble", "task", "check"),
    [
        ({}, "passed", (True, "ok")),
        ({"stuck_at": 70_000}, "failed", (False, "critical")),
        ({"fails_in": "cuMemAlloc_v2", "result": OUT_OF_MEMORY}, "unknown", (False, "unknown")),
        (None, "skipped", (True, "skipped")),
    ],
)
async def test_the_result_answers_a_task_and_the_built_in_check(node, cuda, start, trouble, task, check):
    gpu, _ = node.nvml.add(), node.nvml.add()
    await start()
    if trouble is None:
        (cuda.folder / "libcuda.so.1").unlink()
    else:
        cuda.script(gpu, **trouble)
    assert (await node.answer("selftest", [gpu]))["status"] == task
    answer = await node.answer("check", [gpu], name="selftest")
    assert (answer["passed"], answer["status"]) == check
    assert set(cuda.contexts) <= {gpu.pci}


async def test_an_operators_check_of_that_name_comes_first_but_not_for_a_remedy(node, cuda, start):
    node.nvml.add()
    await start(checks={"selftest": {"argv": ["sh", "-c", "echo mine; exit 1"], "on_request": True}})
    answer = await node.answer("check", name="selftest")
    assert (answer["status"], answer["output"], cuda.contexts) == ("warning", "mine", [])
    assert (await node.answer("selftest"))["status"] == "passed"


async def test_its_process_is_nobodys_job_and_a_pause_interrupts_it(node, cuda, start):
    gpu, pause = node.nvml.add(), Pause(node.state_dir, None)
    await start()
    cuda.script(gpu, fails_in="cuMemAlloc_v2", result=HANG)
    await node.ask("selftest")
    await eventually(lambda: cuda.contexts)
    gpu.set(pids=[child := int(cuda.file.with_suffix(".contexts").read_text().split()[0])])
    await node.rest(10)
    gpu.ecc(uncorrected=1)
    assert not (await node.only("ecc.errors")).get("owners")
    pause.ask(datetime.now(UTC) + timedelta(hours=1))
    await eventually(lambda: pause.driver_is_free() and not Path(f"/proc/{child}").exists())
    cuda.mend(gpu)
    gpu.set(pids=[])
    pause.end()
    assert (await node.until("task.completed"))[-1].data["status"] == "passed"
