import asyncio
import os
import threading
from pathlib import Path

import pytest

from gpu_watchdog.process import ProcessError, in_background, run_process
from support.parts import eventually

pytestmark = pytest.mark.processes


async def test_input_goes_in_and_bounded_output_comes_out():
    finished = await run_process(["sh", "-c", "cat; echo no >&2; exit 3"], timeout=30, stdin=b"x" * 10**6, limit=5)
    assert (finished.status, finished.stdout, finished.stderr) == (3, "xxxxx", "no\n")


async def test_our_settings_are_not_passed_on(monkeypatch):
    monkeypatch.setenv("GPU_WATCHDOG_BUS__TOKEN", "hunter2")
    output = (await run_process(["env"], timeout=30, env={"GIVEN": "1"}, limit=10**6)).stdout
    assert ("hunter2" in output, "GIVEN=1" in output, os.environ["PATH"] in output) == (False, True, True)


async def test_a_time_out_ends_the_children_too(tmp_path):
    with pytest.raises(ProcessError, match="timed out after 1s"):
        await run_process(["sh", "-c", f"sleep 60 & echo $! > {tmp_path}/pid; wait"], timeout=1)
    command_line = Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/cmdline")
    await eventually(lambda: not command_line.exists() or not command_line.read_bytes())


async def test_a_missing_program_is_named():
    with pytest.raises(ProcessError, match="cannot start /no/such: No such file"):
        await run_process(["/no/such"], timeout=30)


async def test_work_that_is_stuck_holds_up_no_other():
    free = threading.Event()
    stuck = [in_background(free.wait) for _ in range(5)]
    with pytest.raises(ZeroDivisionError):
        await in_background(lambda: 1 / 0)
    assert await in_background(lambda: 7) == 7
    free.set()
    assert all(await asyncio.gather(*stuck))
