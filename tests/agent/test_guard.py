"""No test can reach a real nvidia-smi or reboot command. Decoys later on the PATH play the real ones."""

import os
import shutil
import subprocess
import sys

import pytest

from support.guard import REFUSED
from support.parts import ROOT

pytestmark = pytest.mark.processes


@pytest.fixture
def decoys(tmp_path, guard, monkeypatch):
    """Returns the file of their calls. Nothing else is on the PATH, so a broken guard would still do no harm."""
    (folder := tmp_path / "decoys").mkdir()
    (calls := tmp_path / "calls").touch()
    for name in (*REFUSED, "nvidia-smi"):
        (folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {calls}\n')
        (folder / name).chmod(0o755)
    assert os.environ["PATH"].startswith(f"{guard.folder}:")
    monkeypatch.setenv("PATH", f"{guard.folder}:{folder}")
    return calls


def test_only_queries_reach_the_real_programs(decoys, guard):
    harmful = ["nvidia-smi -r", "nvidia-smi -q --gpu-reset", "nvidia-smi -pm 0", "systemctl reboot", "shutdown -r now"]
    for command in (harmful := [*harmful, *(f"{name} -f" for name in REFUSED)]):
        assert subprocess.run(command.split(), capture_output=True).returncode == 4
    assert guard.take_refusals() == harmful
    subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv"], check=True)
    assert decoys.read_text() == "nvidia-smi --query-gpu=uuid --format=csv\n"


async def test_an_agent_without_the_stand_in_is_stopped_by_the_guard(node, cli, decoys, guard, tmp_path):
    gpu = node.nvml.add()
    (tmp_path / "nvml.smi").unlink()
    remedies = {"reset_gpu": {}, "reboot": {"argv": ["systemctl", "reboot"]}}
    cli.start("agent", config=node.config(heartbeat="100ms", remedies=remedies), env=node.nvml.env)
    await node.until("agent.started")
    assert [(await node.answer(kind, [gpu]))["status"] for kind in remedies] == ["failed", "failed"]
    assert guard.take_refusals()[-2:] == [f"nvidia-smi --gpu-reset -i {gpu.uuid}", "systemctl reboot"]
    assert decoys.read_text() == ""


def test_a_refusal_fails_the_test(decoys, tmp_path):
    (tmp_path / "test_careless.py").write_text("import subprocess\ndef test(): subprocess.run(['reboot'])")
    argv = [sys.executable, "-m", "pytest", "-p", "support.guard", "test_careless.py"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "would have acted on the real machine" in done.stdout
    assert decoys.read_text() == ""


def test_the_path_of_slurms_daemons_and_jobs_keeps_the_guard(slurm, guard):
    for name in (*REFUSED, "nvidia-smi"):
        assert shutil.which(name, path=slurm.env["PATH"]) == str(guard.folder / name)
