"""The agent's other sources, the kernel log and custom checks, and what it keeps on the bus."""

import asyncio
import json
import signal
import subprocess
import sys

import nats
import pytest

from gpu_watchdog.bus.port import BusError, TooLargeError
from gpu_watchdog.fleet.check import poll_once
from gpu_watchdog.model.records import Requests
from gpu_watchdog.model.snapshot import Gpu, GpuReading
from gpu_watchdog.probes.port import SimulatedProbe
from support.agents import published, types
from support.parts import eventually


class Refusing:
    """The node's real bus, but for the calls of which `refuses` gives a reason."""

    def __init__(self, bus, refuses):
        self._bus, self._refuses = bus, refuses

    def __getattr__(self, name):
        async def call(*args):
            if reason := self._refuses(name, args[0]):
                raise BusError(reason)
            return await getattr(self._bus, name)(*args)

        return call


async def test_an_xid_from_both_the_log_and_nvml_is_one_event_and_nvml_alone_is_enough(node):
    gpu = node.nvml.add()
    await node.start()
    gpu.xid(48)
    data = await node.only("xid.logged")
    assert (data["code"], data["count"], data["gpu"]["uuid"]) == (48, 1, gpu.uuid)
    assert await node.rest(10) == []
    gpu.xid(63, logged=False)
    assert (await node.only("xid.logged"))["code"] == 63


async def test_the_log_does_not_wait_for_a_look(node):
    gpu = node.nvml.add()
    await node.start(interval="1h")
    gpu.xid(79)
    assert (await node.only("xid.logged"))["code"] == 79


async def test_a_jobs_own_xid_names_only_that_job_and_a_hardware_one_everybody(node):
    gpu = node.nvml.add(pids=[10, 11])
    for pid in (10, 11, 12):
        node.nvml.process(pid)
    await node.start()
    for code, pid, owners in ((31, 11, [11]), (13, 12, [12]), (48, 11, [10, 11])):
        gpu.xid(code, pid=pid, nvml=False)
        assert [owner["pid"] for owner in (await node.only("xid.logged"))["owners"]] == owners


async def test_no_xid_is_missed_or_repeated_across_restarts_and_a_reboot_comes_before_its_xids(node):
    gpu = node.nvml.add()
    await node.start()
    gpu.xid(48, nvml=False)
    await node.only("xid.logged")
    await node.stop()
    node.nvml.reboot()
    gpu.xid(48, nvml=False)
    node.launch()
    events = await node.until("xid.logged") + await node.rest(5)
    assert [name for name in types(events) if name != "agent.started"] == ["node.rebooted", "xid.logged"]
    await node.stop()
    assert types(await node.start() + await node.rest(5)) == ["agent.started"]


async def test_an_unreadable_log_is_a_condition(node, tmp_path):
    node.nvml.add()
    node.launch(kernel_log=tmp_path / "absent.log")
    assert "absent.log" in (await node.until("log.unreadable"))[-1].data["reason"]
    (tmp_path / "absent.log").touch()
    await node.until("log.readable")


async def test_a_check_raises_and_clears_and_is_cleared_when_it_is_no_longer_configured(node, tmp_path):
    node.nvml.add()
    (broken := tmp_path / "broken").touch()
    node.launch(checks={"nic": {"argv": ["sh", "-c", f"test ! -e {broken} || exit 2"], "interval": "20ms"}})
    assert (await node.until("check.failed"))[-1].data["status"] == "critical"
    broken.unlink()
    await node.until("check.passed")
    broken.touch()
    await node.until("check.failed")
    await node.watching(True)  # All this can be over before the first look.
    await node.stop()
    changed, started = await node.start()
    assert (changed.data["status"], started.data["conditions"]) == ("removed", [])


async def test_each_request_for_a_check_is_answered_once(node):
    node.nvml.add()
    agent = {"heartbeat": "20ms", "checks": {"diag": {"argv": ["echo", "fine"], "on_request": True}}}
    await node.bus.put("requests", "gpu-01", b"not a record")
    await node.start(**agent)
    await node.bus.put("requests", "gpu-01", Requests(checks={"1": "diag", "2": "daig"}).model_dump_json().encode())
    known, misspelt = await node.only("check.completed"), await node.only("check.completed")
    assert (known["request"], known["passed"], known["output"]) == ("1", True, "fine")
    assert (misspelt["request"], misspelt["passed"]) == ("2", False)
    assert 'did you mean "diag"' in misspelt["output"]
    await node.stop()
    assert types(await node.start(**agent) + await node.rest(5)) == ["agent.started"]


async def test_events_flow_past_refused_reads_refused_reports_and_an_event_too_large_for_the_server(node):
    def refuses(call, target):
        if target.endswith("temperature.crossed"):
            raise TooLargeError("nats: maximum payload exceeded")
        return target in ("requests", "reports") and "no answer"

    node.nvml.add(celsius=86)
    assert types(await node.start(bus=Refusing(node.bus, refuses))) == ["sku.seen", "agent.started"]
    overflowed = await node.only("outbox.overflowed")
    assert (overflowed["dropped"], [each["type"] for each in overflowed["conditions"]]) == (1, ["temperature.crossed"])


async def test_the_report_keeps_the_driver_version_of_a_lost_gpu(node):
    gpu = node.nvml.add()
    await node.start()
    [before] = (await node.report()).gpus
    gpu.lose()

    async def lost():
        return [reading for reading in (await node.report()).gpus if reading.lost]

    assert before.driver_version
    assert [reading.driver_version for reading in await eventually(lost)] == [before.driver_version]


async def test_the_report_follows_use_and_owners_but_not_every_reading(node, monkeypatch):
    # CUDA's view comes when it will, and is worth a report of its own.
    monkeypatch.setattr("gpu_watchdog.probes.cuda.CudaProbe.saw", lambda probe, snapshot: None)
    gpu = node.nvml.add()
    await node.start()
    await node.report()
    gpu.set(celsius=60)
    await node.rest(8)
    assert (await node.bus.get("reports", "gpu-01")).revision == 1
    gpu.set(pids=[5], used=2**33, utilization=99)

    async def busy():
        return [reading for reading in (await node.report()).gpus if reading.owners]

    (reading,) = await eventually(busy)
    assert (reading.memory_used_bytes, reading.temperatures["core"].celsius) == (2**33, 60)


async def test_a_simulated_agent_reads_nothing_of_the_host(node, tmp_path):
    probe = SimulatedProbe([GpuReading(gpu=Gpu(uuid="GPU-1", pci="0000:01:00.0", sku="Simulated"))])
    assert types(await node.start(probe=probe, kernel_log=tmp_path / "absent")) == ["sku.seen", "agent.started"]
    probe.gpus[0].lost = "fell_off_bus"
    await node.only("device.lost")
    await node.stop()
    assert (await published(node.bus))[-1].type == "agent.stopped"
    assert node.nvml.calls("init") == []


async def test_faults_in_an_outage_survive_sigkill_and_arrive_once_and_in_order(
    fake_nvml, stopped_nats, cli, connect, tmp_path
):
    gpu = fake_nvml.add()
    config = {"state_dir": str(tmp_path / "state"), "bus": {"url": stopped_nats.url}, "agent": fake_nvml.agent_config}
    agent = cli.start("agent", config=config, env=fake_nvml.env)
    await eventually(lambda: "agent.started" in agent.log and "cannot reach the bus" in agent.log)
    faults = {
        "temperature.crossed": lambda: gpu.set(celsius=85),
        "ecc.errors": lambda: gpu.ecc(uncorrected=1),
        "xid.logged": lambda: gpu.xid(79, nvml=False),
        "device.lost": gpu.lose,
    }
    for name, fault in faults.items():
        fault()
        await eventually(lambda name=name: name in agent.log)
    agent.stop(signal.SIGKILL)
    await eventually(lambda: fake_nvml.clients == [])

    stopped_nats.start()
    client, heard = await nats.connect(stopped_nats.url), []

    async def hear(message):
        heard.append(json.loads(message.data)["type"])

    await client.subscribe("gpuwatchdog.events.>", cb=hear)
    await client.flush()
    agent = cli.start("agent", config=config, env=fake_nvml.env)
    await eventually(lambda: "the stream is not there" in agent.log and "agent.started" in agent.log)
    await (bus := connect(config)).prepare()
    await eventually(lambda: heard.count("agent.started") == 2)
    assert await asyncio.to_thread(agent.stop) == 0
    await client.drain()
    assert (
        heard == types(await published(bus)) == ["sku.seen", "agent.started", *faults, "agent.started", "agent.stopped"]
    )


async def test_one_look_finds_faults_from_every_source_and_writes_nothing(node):
    gpu = node.nvml.add(uncorrected=1, width=8, utilization=50)
    gpu.xid(79, nvml=False)
    report, events = await poll_once(
        node.settings(expected_gpus=2, expected={"pcie_width": 16}, checks={"fan": {"argv": ["false"]}})
    )
    assert [reading.gpu.uuid for reading in report.gpus] == [gpu.uuid]
    assert types(events) == ["sku.seen", "ecc.errors", "pcie.narrowed", "device.lost", "xid.logged", "check.failed"]
    assert node.nvml.clients == []
    assert not (node.state_dir / "agent.db").exists()


async def test_one_look_at_a_hung_driver_says_so_and_its_process_ends(node):
    node.nvml.hang()
    script = (
        "import asyncio, sys; from gpu_watchdog.fleet.check import *;"
        "print(asyncio.run(poll_once(Settings.model_validate_json(sys.argv[1])))[1][0].data['reason'])"
    )
    node.settings()
    argv = [sys.executable, "-c", script, json.dumps(node.config(timeout="200ms"))]
    assert subprocess.run(argv, capture_output=True, text=True, timeout=60).stdout == "hung\n"
    assert node.nvml.clients == []


@pytest.mark.slow
async def test_800_000_repeats_of_an_xid_are_a_handful_of_events_with_the_right_total(node):
    gpu = node.nvml.add()
    await node.start(interval="1s")
    with node.nvml.kernel_log.open("a") as log:
        log.writelines(f"NVRM: Xid (PCI:{gpu.pci[:-2]}): 13, Graphics Exception\n" for _ in range(800_000))
    gpu.xid(79, nvml=False)
    while (await node.until("xid.logged", timeout=200))[-1].data["code"] != 79:
        pass
    await node.stop()
    node.nvml.reboot()
    await node.start()
    counts = [event.data["count"] for event in await published(node.bus) if event.data.get("code") == 13]
    assert (sum(counts), len(counts) <= 5) == (800_000, True)


async def test_the_heartbeat_after_an_outage_tells_of_no_refusal(fake_nvml, stopped_nats, cli, connect, tmp_path):
    gpu, section = fake_nvml.add(), fake_nvml.agent_config | {"heartbeat": "5m"}
    config = {"state_dir": str(tmp_path / "state"), "bus": {"url": stopped_nats.start().url}, "agent": section}
    await (bus := connect(config)).prepare()
    agent = cli.start("agent", config=config, env=fake_nvml.env)

    async def is_watching():
        return (record := await bus.get("heartbeats", "gpu-01")) and json.loads(record.value)["watching"]

    await eventually(is_watching)
    stopped_nats.stop()
    gpu.lose()
    await eventually(lambda: "cannot reach the bus" in agent.log)
    await asyncio.sleep(2)
    agent.process.send_signal(signal.SIGSTOP)
    try:
        async with await nats.connect(stopped_nats.start().url) as client:
            beats = await client.subscribe("$KV.gpuwatchdog_heartbeats.>")
            await client.flush()
            agent.process.send_signal(signal.SIGCONT)
            assert json.loads((await beats.next_msg(30)).data)["refused"] is None
    finally:
        agent.process.send_signal(signal.SIGCONT)
