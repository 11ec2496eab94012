"""`node_health` as a training job uses it: in a process that it must neither stall nor disturb."""

import asyncio
import re
import signal
import socket
import sys
import threading

import pytest

import gpu_watchdog
from gpu_watchdog import api
from gpu_watchdog.fleet import health_cache
from support.inventory import cards
from support.parts import ROOT, eventually
from support.stored import beat, store

QUICK = "from gpu_watchdog.fleet import health_cache\nhealth_cache.INTERVAL, health_cache.FIRST_WAIT = 0.1, 60\n"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    for name in ("SLURMD_NODENAME", "NODE_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(api, "_cached_for", None)
    monkeypatch.setattr(health_cache, "INTERVAL", 0.1)
    monkeypatch.setattr(health_cache, "FIRST_WAIT", 60)
    yield
    api._cache.close()
    for thread in threading.enumerate():
        if thread.name == "gpu-watchdog":
            thread.join()


@pytest.fixture
async def node(site, monkeypatch):
    """The GPUs of n1, which is this machine."""
    monkeypatch.setenv("GPU_WATCHDOG_BUS__URL", site.config["bus"]["url"])
    monkeypatch.setenv("NODE_NAME", "n1")
    await site.start_engine()
    gpus = site.add("n1", cards("h100", 2))
    await eventually(lambda: site.events("sku.seen"))
    await becomes("healthy")
    return gpus


async def becomes(level, node=None):
    """The calls are made inside a running event loop, as in a notebook."""
    return await eventually(lambda: (health := gpu_watchdog.node_health(node)).level == level and health)


async def python(script):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    return await asyncio.create_subprocess_exec(sys.executable, "-u", "-c", QUICK + script, **pipes)


async def test_the_manuals_loop_saves_once_when_a_gpu_is_lost(node):
    manual = (ROOT / "docs/reference/python.md").read_text()
    [example] = [code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "node_health" in code]
    assert len(example.splitlines()) <= 10
    job = await python(
        "import itertools, random, time\n"
        "saves, seeded = [], random.getstate()\n"
        "batches = itertools.takewhile(lambda step: not saves or step < saves[0] + 50, itertools.count())\n"
        "train = lambda step: print('training') if step == 5 else time.sleep(0.01)\n"
        f"save_checkpoint = saves.append\n{example}"
        "print(len(saves), saves[0] >= 5, random.getstate() == seeded)"
    )
    assert await job.stdout.readline() == b"training\n"
    node[1].lost = "fell_off_bus"
    output, errors = await job.communicate()
    assert re.fullmatch(rb"n1 is critical: .+\n1 True True\n", output)
    assert (errors, job.returncode) == (b"", 0)


async def test_forked_workers_and_their_parent_each_go_on_hearing_of_faults(node):
    job = await python(
        "import gc, os, sys, time, warnings, gpu_watchdog\n"
        "warnings.filterwarnings('ignore', '.*multi-threaded')\n"
        "assert gpu_watchdog.node_health().level == 'healthy'\n"
        "if not os.fork(): gc.collect(); sys.exit(gpu_watchdog.node_health().level != 'healthy')\n"
        "assert os.wait()[1] == 0\n"
        "child = os.fork()\n"
        "if not child: print(gpu_watchdog.node_health().level)\n"
        "while not gpu_watchdog.node_health().should_checkpoint: time.sleep(0.01)\n"
        "sys.exit(child and os.wait()[1])"
    )
    assert await job.stdout.readline() == b"healthy\n"
    node[0].lost = "fell_off_bus"
    assert (await job.communicate(), job.returncode) == ((b"", b""), 0)


async def test_a_frozen_or_stopped_bus_is_unknown_but_a_known_fault_stays(node, site, nats_server, caplog):
    site.add("n2", cards("h100", 1))[0].lost = "fell_off_bus"
    await eventually(lambda: "GPU 0" in (gpu_watchdog.node_health("n2").reason or ""))
    nats_server.process.send_signal(signal.SIGSTOP)
    try:
        assert not (await becomes("unknown")).should_checkpoint
        assert gpu_watchdog.node_health("n2").should_checkpoint
        # It has not waited for the attempt, which would have given the server's address.
        assert gpu_watchdog.node_health("n3").reason == "the bus has not answered in time"
    finally:
        nats_server.process.kill()
    await eventually(lambda: "Connection refused" in gpu_watchdog.node_health().reason)
    await asyncio.sleep(1)
    assert "Connection refused" in gpu_watchdog.node_health().reason
    assert caplog.text.count("Connection refused") == 1
    nats_server.start()
    await becomes("healthy")


def test_a_reader_that_hangs_holds_up_no_call_and_its_last_answer_runs_out(monkeypatch, tmp_path):
    async def read(bus, states, name):
        if answers:
            return answers.pop()
        await asyncio.to_thread(released.wait)
        raise OSError("anything")

    async def catch_up(*_):
        pass

    answers, released = [api.NodeHealth("n1", "healthy", False, None)], threading.Event()
    monkeypatch.setenv("GPU_WATCHDOG_STATE_DIR", str(tmp_path))
    monkeypatch.setattr(health_cache, "read_node_health", read)
    monkeypatch.setattr(health_cache.StateMirror, "catch_up", catch_up)
    try:
        assert gpu_watchdog.node_health("n1").level == "healthy"
        monkeypatch.setattr(health_cache, "FIRST_WAIT", 0.01)
        assert gpu_watchdog.node_health("n2").level == "unknown"
        monkeypatch.setattr(health_cache, "OLDEST", 0)
        assert gpu_watchdog.node_health("n1").level == "unknown"
    finally:
        released.set()


async def test_an_operators_hold_is_no_reason_to_save_and_a_reboot_is(mending, connect, tmp_path, monkeypatch):
    rig, bus = mending(nodes=("held", "rebooted")), connect({"state_dir": str(tmp_path)})
    rig.send("hold.requested", "held", None, by="ada")
    rig.send("remediation.requested", "rebooted", None, by="ada", step="reboot")
    await store(rig, bus)
    monkeypatch.setenv("GPU_WATCHDOG_STATE_DIR", str(tmp_path))
    for name in ("held", "rebooted"):
        await beat(bus, name)
        health = gpu_watchdog.node_health(name)
        assert (health.level, health.should_checkpoint) == ("warning", name == "rebooted")


async def test_a_drill_and_a_probation_are_no_reason_to_save_and_a_further_fault_is(
    make_rig, connect, tmp_path, monkeypatch
):
    rig = make_rig("- {name: lost, event: device.lost, actions: [cordon], until: {for: 10m}}", max_cordoned="100%")
    rig.send("device.lost", "drilled", drill="notify")
    for node in ("recovered", "again"):
        rig.send("device.lost", node)
        rig.send("device.recovered", node)
    rig.send("device.lost", "again", gpu=1)
    await store(rig, bus := connect({"state_dir": str(tmp_path)}))
    monkeypatch.setenv("GPU_WATCHDOG_STATE_DIR", str(tmp_path))
    found = {}
    for name in ("drilled", "recovered", "again"):
        await beat(bus, name)
        found[name] = (health := gpu_watchdog.node_health(name)).level, health.should_checkpoint
    assert found == {"drilled": ("healthy", False), "recovered": ("critical", False), "again": ("critical", True)}
    assert "GPU 1" in health.reason


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({}, "host"),
        ({"SLURMD_NODENAME": "n1"}, "host"),
        ({"SLURMD_NODENAME": "n1", "NODE_NAME": "n2"}, "n1"),
        ({"SLURMD_NODENAME": "slurms-own-name", "NODE_NAME": "n2"}, "n2"),
        ({"GPU_WATCHDOG_AGENT__NODE": "n2", "SLURMD_NODENAME": "n1"}, "n2"),
    ],
)
async def test_this_machine_is_found_by_its_setting_its_scheduler_or_its_host_name(
    connect, tmp_path, monkeypatch, env, name
):
    await (bus := connect({"state_dir": str(tmp_path)})).prepare()
    for node in ("n1", "n2", *[socket.gethostname()] * ("NODE_NAME" not in env)):
        await beat(bus, node)
    for variable, value in (env | {"GPU_WATCHDOG_STATE_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(variable, value)
    health = gpu_watchdog.node_health()
    assert (health.node, health.level) == (name.replace("host", socket.gethostname()), "unknown")
    assert "no engine is running" in health.reason


async def test_mistakes_are_unknown_with_their_cause_and_a_corrected_one_counts_at_once(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_WATCHDOG_CONFIG", str(tmp_path / "absent.yaml"))
    assert "absent.yaml" in (await becomes("unknown")).reason
    await connect({"state_dir": str(tmp_path)}).prepare()
    (config := tmp_path / "config.yaml").write_text(f"state_dir: {tmp_path}")
    monkeypatch.setenv("GPU_WATCHDOG_CONFIG", str(config))
    assert "set NODE_NAME" in gpu_watchdog.node_health().reason
    for name in (7, " n1\n", "_fleet", "a.*.>"):
        assert gpu_watchdog.node_health(name).reason == f"the fleet has no node called {str(name).strip()}"
    for name in ("n" * 5000, "\udc80"):
        assert gpu_watchdog.node_health(name).reason == "no node can have this name"
