"""The node's side of the ladder: the real agent, with stand-ins for the driver's library and nvidia-smi."""

import asyncio
import os
import signal
import sqlite3
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpu_watchdog.agent.pause import Pause
from gpu_watchdog.model.snapshot import EccCounts, Gpu, GpuReading
from gpu_watchdog.probes.nvml.device import SLOW_EVERY
from gpu_watchdog.probes.port import FULL_READ, SimulatedProbe
from support.agents import published, types
from support.cuda import HANG
from support.host import Host
from support.parts import eventually

QUICK = {"heartbeat": "100ms"}
RESETS = QUICK | {"remedies": {"reset_gpu": {}}}


@pytest.fixture
def reboots(tmp_path):
    """Settings whose reboot command leaves a line in a file and then runs a script; and the number of lines."""
    (path := tmp_path / "reboots").touch()

    def settings(script="true"):
        reboot = {"argv": ["sh", "-c", f"echo >> {path}; {script}"]}
        return QUICK | {"remedies": {"reset_gpu": {}, "reboot": reboot}}

    settings.count = lambda: len(path.read_text())
    return settings


def pause(node):
    Pause(node.state_dir, None).ask(datetime.now(UTC) + timedelta(hours=1))


def pids(answer, field="owners"):
    return [owner["pid"] for owner in answer.get(field, [])]


def job(node, gpu, pid, name="python"):
    node.nvml.process(pid, name)
    gpu.set(pids=[*gpu.values["pids"], pid])


async def daemon(node, cli, **agent):
    started = cli.start("agent", config=node.config(**agent), env=node.nvml.env)
    await node.until("agent.started")
    return started


async def answers(node):
    return [event.data for event in await published(node.bus) if event.type == "task.completed"]


def test_a_full_read_spans_the_turns_of_the_driver_reader():
    assert FULL_READ >= SLOW_EVERY


async def test_idle_names_the_processes_in_the_way_from_a_poll_after_the_request(node):
    first, second = node.nvml.add(), node.nvml.add()
    await node.start(interval="1h", **QUICK)
    job(node, second, 12)
    free = await node.answer("idle", [first], name="reset_gpu")
    assert (free["status"], pids(free), pids(free, "elsewhere")) == ("passed", [], [12])
    busy = await node.answer("idle", name="reboot")
    assert (busy["status"], pids(busy), busy["output"]) == ("failed", [12], "python (pid 12) of root")


async def test_the_same_processes_are_not_reported_again_until_they_change_or_a_while_passes(node, monkeypatch):
    job(node, gpu := node.nvml.add(), 12)
    await node.start(**QUICK)
    await node.answer("idle")
    await node.ask("idle")
    assert await node.rest(20) == []
    job(node, gpu, 13)
    assert pids(await node.only("task.completed")) == [12, 13]
    monkeypatch.setattr("gpu_watchdog.agent.tasks.idle.LONGEST_WAIT", 1)
    assert pids(await node.answer("idle")) == [12, 13]


async def test_a_withdrawn_wait_gives_way_to_the_next_task(node):
    job(node, node.nvml.add(), 12)
    await node.start(**QUICK)
    await node.answer("idle")
    await node.ask("idle")
    await node.rest(20)
    assert (await node.answer("reboot"))["status"] == "refused"


async def test_a_lost_gpu_is_busy_for_as_long_as_its_last_processes_live(node):
    job(node, gpu := node.nvml.add(), 12)
    await node.start(**QUICK)
    gpu.lose()
    await node.until("device.lost")
    assert pids(await node.answer("idle")) == [12]
    node.nvml.end_process(12)
    assert (await node.answer("idle"))["status"] == "passed"


async def test_an_mps_server_without_clients_blocks_only_a_reset(node):
    job(node, gpu := node.nvml.add(), 12, "nvidia-cuda-mps")
    await node.start(**QUICK)
    told = [(await node.answer("idle", name=step))["status"] for step in ("reboot", "run power-cycle", "reset_gpu")]
    assert told == ["passed", "passed", "failed"]
    gpu.set(mps_pids=[13])
    assert pids(await node.answer("idle", name="reboot")) == [12, 13]


async def test_a_paused_node_is_not_idle_and_refuses_remedies(node, reboots):
    gpu = node.nvml.add()
    await node.start(**reboots())
    pause(node)
    told = [await node.answer(kind, [gpu]) for kind in ("idle", "reset_gpu", "reboot")]
    assert [each["status"] for each in told] == ["failed", "refused", "refused"]
    assert all("a person has paused the agent" in each["output"] for each in told)
    assert (node.nvml.smi.calls, reboots.count()) == ([], 0)


async def test_a_reset_cures_one_gpu_beside_a_job_and_its_evidence_comes_before_the_answer(node):
    sick, other = node.nvml.add(), node.nvml.add()
    job(node, other, 12)
    await node.start(**RESETS)
    sick.ecc(uncorrected=1)
    await node.rest(10)
    await node.ask("reset_gpu", [sick])
    events = await node.until("task.completed")
    assert types(events) == ["device.reset", "task.completed"]
    assert (events[0].data["gpu"]["uuid"], events[1].data["status"]) == (sick.uuid, "passed")
    assert (sick.values["uncorrected"], sick.values["persistence"]) == (0, 1)
    assert all(call[-2:] == ["-i", sick.uuid] for call in node.nvml.smi.calls)
    assert not (node.state_dir / "pause.json").exists()
    await node.watching(True)
    await node.stop()
    assert types(await node.start(**RESETS) + await node.rest(10)) == ["agent.started"]
    assert node.nvml.smi.resets == [[sick.uuid]]


async def test_a_reset_that_no_counter_shows_is_reported_and_persistence_that_was_off_stays_off(node):
    gpus = [node.nvml.add("geforce"), node.nvml.add("geforce")]
    await node.start(**RESETS)
    await node.ask("reset_gpu", gpus)
    assert types(await node.until("task.completed") + await node.rest(10)) == [*["device.reset"] * 2, "task.completed"]
    assert node.nvml.smi.resets == [[gpu.uuid for gpu in gpus]]
    assert not any("-pm" in call for call in node.nvml.smi.calls)


async def test_a_reset_that_leaves_the_fault_is_no_evidence(node):
    gpu = node.nvml.add(uncorrected=1)
    node.nvml.smi.cures = False
    await node.start(**RESETS)
    await node.ask("reset_gpu", [gpu])
    assert (await node.only("task.completed"))["status"] == "passed"
    assert await node.rest(10) == []


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"status": 3}, "does not support it (nvidia-smi ended with status 3"),
        ({"status": 255}, "status 255: The following GPUs could not be reset: GPU 00000000:1B:00.0: Unknown Error"),
        ({"hangs": True}, "nvidia-smi timed out after 1s"),
    ],
)
async def test_a_failed_reset_says_why_and_puts_persistence_back(node, trouble, words):
    gpu = node.nvml.add()
    vars(node.nvml.smi).update(trouble)
    await node.start(**QUICK, remedies={"reset_gpu": {"timeout": "1s" if "hangs" in trouble else "1m"}})
    await node.ask("reset_gpu", [gpu])
    answer = await node.only("task.completed")
    assert (answer["status"], gpu.values["persistence"]) == ("failed", 1)
    assert words in answer["output"]


async def test_another_monitor_or_a_lost_gpu_fails_a_reset(node, cli, tmp_path):
    gpu = node.nvml.add()
    await node.start(**RESETS)
    other = cli.start("agent", config=node.config() | {"state_dir": tmp_path / "other"}, env=node.nvml.env)
    await eventually(lambda: "agent.started" in other.log)
    assert "another program has the GPU open" in (await node.answer("reset_gpu", [gpu]))["output"]
    gpu.lose()
    assert "fallen off the bus" in (await node.answer("reset_gpu", [gpu]))["output"]


async def test_persistence_that_cannot_be_put_back_is_reported_and_tried_again(node, monkeypatch):
    monkeypatch.setattr("gpu_watchdog.agent.tasks.gpu_reset.RESTORE_EVERY", 0.2)
    gpu = node.nvml.add()
    node.nvml.smi.persistence_status = 255
    await node.start(**RESETS)
    assert "persistence mode is still off" in (await node.answer("reset_gpu", [gpu]))["output"]
    node.nvml.smi.persistence_status = 0
    await eventually(lambda: gpu.values["persistence"])


async def test_during_a_reset_checks_stop_while_heartbeats_and_other_gpus_faults_go_on(node, tmp_path):
    sick, other = node.nvml.add(), node.nvml.add()
    ticks, runs = [], tmp_path / "runs"
    checks = {"long": {"argv": ["sh", "-c", f"echo $$ >> {runs}; exec sleep 600"], "timeout": "10m"}}
    node.nvml.smi.hangs = True
    await node.start(progress=lambda: ticks.append(1), checks=checks, **RESETS)
    await eventually(lambda: runs.exists() and runs.read_text())
    await node.ask("reset_gpu", [sick])
    await eventually(lambda: node.nvml.smi.resets)
    await node.watching(False)
    await eventually(lambda: not Path(f"/proc/{int(runs.read_text())}").exists())
    ticks.clear()
    await eventually(lambda: ticks)
    other.xid(48)
    other.ecc(uncorrected=1)
    assert (await node.only("xid.logged"))["gpu"]["uuid"] == other.uuid
    assert not Pause(node.state_dir, None).driver_is_free()
    node.nvml.smi.hangs = False
    seen = {event.type: event.data.get("gpu", {}).get("uuid") for event in await node.until("task.completed")}
    assert seen == {"device.reset": sick.uuid, "ecc.errors": other.uuid, "task.completed": None}
    await eventually(lambda: len(runs.read_text().split()) == 2)


async def test_our_commands_stay_off_the_driver_during_a_reset(node, cli, cuda):
    sick, _ = node.nvml.add(), node.nvml.add()
    cuda.follow(node.nvml)
    node.nvml.smi.hangs = True
    await node.start(**RESETS)
    await node.ask("reset_gpu", [sick])
    await eventually(lambda: node.nvml.smi.resets)
    await node.watching(False)
    looks, told = node.nvml.looks, {}
    for command in ("check", "selftest", "doctor"):
        told[command] = await asyncio.to_thread(cli.run, command, config=node.config(**RESETS), env=cuda.env)
        assert "a GPU is being reset" in told[command].stdout
    assert (told["check"].returncode, told["selftest"].returncode) == (3, 3)
    assert told["doctor"].stdout.count("a GPU is being reset") == 2 and "pause" not in told["doctor"].stdout
    assert (node.nvml.looks, cuda.contexts) == (looks, [])
    node.nvml.smi.hangs = False
    assert (await node.until("task.completed"))[-1].data["status"] == "passed"
    assert (await asyncio.to_thread(cli.run, "check", config=node.config(), env=cuda.env)).returncode == 0


async def test_a_reset_waits_for_a_selftest_on_another_gpu_and_is_refused_if_that_goes_on(node, cli, cuda, monkeypatch):
    sick, other = node.nvml.add(), node.nvml.add()
    cuda.follow(node.nvml)
    cuda.script(other, fails_in="cuMemcpyDtoH_v2", result=HANG)
    await node.start(**RESETS)
    command = cli.start("selftest", "--gpu", "1", config=node.config(), env=cuda.env)
    await eventually(lambda: cuda.contexts)
    with monkeypatch.context() as patch:
        patch.setattr("gpu_watchdog.agent.tasks.gpu_reset.WAIT_FOR_COMMANDS", 0.2)
        answer = await node.answer("reset_gpu", [sick])
    assert answer["status"] == "refused" and "still using the driver" in answer["output"]
    await node.ask("reset_gpu", [sick])
    assert (await node.rest(20), node.nvml.smi.calls) == ([], [])
    command.process.send_signal(signal.SIGTERM)
    assert (await node.until("task.completed"))[-1].data["status"] == "passed"


async def test_any_user_may_read_the_resets_lock_whatever_the_umask(node):
    node.nvml.add()
    before = os.umask(0o077)
    try:
        await node.start(**RESETS)
    finally:
        os.umask(before)
    assert (node.state_dir / "reset.lock").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("kind", ["reset_gpu", "reboot"])
async def test_a_remedy_that_is_not_allowed_late_or_in_a_jobs_way_is_refused(node, reboots, kind):
    gpu = node.nvml.add()
    await node.start(**QUICK)
    told = [await node.answer(kind, [gpu])]
    await node.stop()
    await node.start(interval="1h", **reboots())
    told += [await node.answer(kind, [gpu], expires=expires) for expires in (time.time() - 60, None)]
    job(node, gpu, 12)
    told.append(await node.answer(kind, [gpu]))
    for answer, words in zip(told, ["does not allow", "clocks", "no expiry", "python (pid 12)"], strict=True):
        assert answer["status"] == "refused" and words in answer["output"]
    assert (node.nvml.smi.calls, reboots.count()) == ([], 0)


async def test_only_this_nodes_own_uuids_reach_nvidia_smi(node):
    gpu = node.nvml.add()
    await node.start(**RESETS)
    for gpus in ([], ["0"], [gpu, "--help"], [f"{gpu.uuid},1"]):
        assert (await node.answer("reset_gpu", gpus))["status"] == "refused"
    assert node.nvml.smi.calls == []


async def test_a_remedy_for_another_agent_or_boot_gets_no_answer(node, reboots):
    node.nvml.add()
    await node.start(**reboots())
    before = await node.task("reboot")
    await node.stop()
    node.nvml.reboot()
    await node.start(**reboots())
    others = {str(each): await node.task("reboot", sender=each) for each in (before.sender, "twin/", None)}
    await node.request(others | {"last": await node.task("idle")})
    assert (await node.only("task.completed"))["request"] == "last"
    assert reboots.count() == 0


async def test_a_remedy_that_cannot_be_stored_is_refused(node, reboots, monkeypatch):
    def full(*_, **__):
        raise sqlite3.OperationalError("database or disk is full")

    node.nvml.add()
    await node.start(**reboots())
    monkeypatch.setattr("gpu_watchdog.agent.store.Store._write", full)
    assert ((await node.answer("reboot"))["status"], reboots.count()) == ("refused", 0)


async def test_a_request_that_is_withdrawn_while_another_runs_does_not_run(node, reboots):
    gpu = node.nvml.add()
    node.nvml.smi.hangs = True
    await node.start(**reboots())
    await node.request({"1": await node.task("reset_gpu", [gpu]), "2": await node.task("reboot")})
    await eventually(lambda: node.nvml.smi.resets)
    await node.request({"3": await node.task("idle")})
    node.nvml.smi.hangs = False
    await node.until("task.completed")
    assert ((await node.only("task.completed"))["request"], reboots.count()) == ("3", 0)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_a_reset_that_is_cut_off_fails_once_and_leaves_persistence_as_it_was(node, cli, how):
    gpu = node.nvml.add()
    node.nvml.smi.hangs = True
    agent = await daemon(node, cli, **RESETS)
    request = await node.ask("reset_gpu", [gpu])
    await eventually(lambda: node.nvml.smi.resets)
    agent.stop(how)
    assert gpu.values["persistence"] == (how == signal.SIGTERM)
    await node.start(**RESETS)
    await eventually(lambda: gpu.values["persistence"])
    await eventually(lambda: answers(node))
    await node.rest(10)
    assert [(each["request"], each["status"]) for each in await answers(node)] == [(request, "failed")]
    assert len(node.nvml.smi.resets) == 1


async def test_a_reset_gets_to_finish_when_the_agent_is_told_to_stop(node):
    gpu = node.nvml.add(uncorrected=1)
    node.nvml.smi.hangs = True
    await node.start(**RESETS)
    await node.ask("reset_gpu", [gpu])
    await eventually(lambda: node.nvml.smi.resets)
    node._task.cancel()
    node.nvml.smi.hangs = False
    await eventually(node._task.done)
    await node.stop()
    node.launch(**RESETS)
    events = await node.until("task.completed")
    assert "device.reset" in types(events)
    assert (events[-1].data["status"], gpu.values["persistence"]) == ("passed", 1)


@pytest.mark.parametrize(
    ("script", "status", "output"),
    [
        ("true", "passed", ""),
        ("echo Access denied >&2; exit 1", "failed", "sh ended with status 1: Access denied"),
        ("kill $$", "passed", "it was ended by a signal, as in a shutdown"),
        ("sleep 600", "failed", "sh timed out after 2s"),
    ],
)
async def test_the_reboot_command_runs_once_and_its_end_is_reported(node, reboots, monkeypatch, script, status, output):
    if "sleep" in script:
        monkeypatch.setattr("gpu_watchdog.agent.tasks.reboot.TIMEOUT", 2)
    node.nvml.add()
    await node.start(**reboots(script))
    answer = await node.answer("reboot")
    assert (answer["status"], answer.get("output", "")) == (status, output)
    assert (await node.rest(10), reboots.count()) == ([], 1)


@pytest.mark.parametrize(
    ("how", "rebooted", "expected"),
    [("TERM", False, ["passed"]), ("KILL", False, ["failed"]), ("TERM", True, []), ("KILL", True, [])],
)
async def test_a_shutdown_that_ends_the_agent_first_is_no_failure(node, cli, reboots, how, rebooted, expected):
    node.nvml.add()
    agent = await daemon(node, cli, **reboots(f"kill -{how} $PPID; sleep 2; exit 1"))
    await node.ask("reboot")
    await eventually(lambda: agent.process.poll() is not None)
    if rebooted:
        node.nvml.reboot()
    await node.start(**reboots())
    await node.rest(10)
    assert ([each["status"] for each in await answers(node)], reboots.count()) == (expected, 1)


async def test_a_simulated_node_resets_only_its_readings(node, reboots):
    gpu = Gpu(uuid=node.nvml.add().uuid, pci="0000:01:00.0", vendor="nvidia", sku="Simulated")
    probe = SimulatedProbe([GpuReading(gpu=gpu, ecc=EccCounts(uncorrected=2), recovery_action="reset_gpu")])
    await node.start(probe=probe, **reboots())
    told = [(await node.answer(kind, [gpu]))["status"] for kind in ("idle", "reset_gpu", "selftest", "reboot")]
    assert told == ["passed", "passed", "skipped", "refused"]
    assert "device.reset" in types(await published(node.bus))
    assert (probe.gpus[0].ecc.uncorrected, probe.gpus[0].recovery_action) == (0, "none")
    assert (node.nvml.smi.calls, reboots.count()) == ([], 0)


async def test_rocms_processes_keep_an_amd_node_busy(node):
    Host(node.nvml.root).add_amd("0000:03:00.0")
    node.nvml.process(12)
    (node.nvml.root / "sys/class/kfd/kfd/proc/12").mkdir(parents=True)
    await node.start(**QUICK)
    assert pids(await node.answer("idle", name="reboot")) == [12]
