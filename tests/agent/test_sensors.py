"""The real agent, `check` and `doctor`, with the real ipmitool and a simulated BMC."""

import json

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.doctor import bmc as doctor
from gpu_watchdog.metrics.agent import agent_metrics
from support import bmc as sim
from support.agents import types
from support.host import write, xid
from support.parts import eventually


async def test_a_fan_and_a_supply_fail_and_recover_beside_an_empty_bay(node, fake_nvml, bmc):
    def figures(name):
        found = (each for each in agent_metrics(node._agent, "gpu-01") if each.name == f"gpu_watchdog_{name}")
        return {sample.labels["name"]: sample.value for each in found for sample in each.samples}

    fake_nvml.add("h100")
    bmc.add("PS3 Status", sim.POWER_SUPPLY, sim.SPECIFIC, [], (sim.SUPPLY_BAY, 3))
    bmc.fans[0].value(0)
    bmc.supplies[1].states(sim.PRESENT, sim.FAILURE)
    await node.start()
    failed = [await node.only("sensor.failed") for _ in range(2)]
    assert [(each["component"]["kind"], each["component"]["name"], each["reason"]) for each in failed] == [
        ("fan", "FAN1", "too_slow"),
        ("power supply", "PS2 Status", "failure"),
    ]
    assert figures("fan_speed_rpm") == {"FAN1": 0, "FAN2": 9000, "FAN3": 9000, "FAN4": 9000}
    assert sorted(figures("sensor_ok").values()) == [0] * 2 + [1] * 6
    bmc.fans[0].value(9000)
    bmc.supplies[1].states(sim.PRESENT)
    assert [(await node.only("sensor.recovered"))["condition"] for _ in failed] == [
        each["condition"] for each in failed
    ]


async def test_a_hung_bmc_holds_up_neither_a_gpus_fault_nor_the_agents_end(node, fake_nvml, bmc):
    gpu = fake_nvml.add("h100")
    bmc.hang()
    await node.start()
    await eventually(lambda: bmc.calls)
    fake_nvml.log(xid(79, gpu.pci))
    assert not [each for each in types(await node.until("xid.logged")) if each.startswith("sensor.")]
    await node.stop()
    await eventually(lambda: not bmc.running)


def run(cli, fake_nvml, tmp_path, *words, **env):
    config = {"state_dir": tmp_path / "state", "agent": fake_nvml.agent_config}
    done = cli.run(*words, "-o", "json", config=config, env=fake_nvml.env | env)
    assert not (tmp_path / "state").exists()
    return done.returncode, json.loads(done.stdout)


def test_check_warns_of_a_failed_fan_and_does_without_a_hung_bmc(cli, fake_nvml, tmp_path, bmc):
    fake_nvml.add("h100")
    bmc.fans[2].value(0)
    status, found = run(cli, fake_nvml, tmp_path, "check")
    assert (status, [each["rule"] for each in found["findings"]]) == (1, ["fan-failed"])
    assert "fan FAN3 has failed" in found["summary"]
    bmc.hang()
    assert run(cli, fake_nvml, tmp_path, "check")[0] == 0


async def test_doctor_says_what_keeps_the_bmc_from_being_read(host, tmp_path, bmc, monkeypatch):
    async def diagnosis():
        [found] = await doctor.check_bmc(Settings(state_dir=tmp_path / "state", agent={"host_root": host.root}))
        return f"{found.result}: {found.detail}. {found.mend}"

    assert await diagnosis() == "ok: 5 fan sensors, 3 power supply sensors. None"
    bmc.hang()
    with monkeypatch.context() as patch:
        patch.setattr(doctor, "WAIT", 0.2)
        assert (await diagnosis()).startswith("warning: no answer")
    # From ipmitool's src/plugins/open/open.c. The real one would open this machine's own device.
    refusal = "Could not open device at /dev/ipmi0 or /dev/ipmi/0 or /dev/ipmidev/0: No such file or directory"
    write(bmc.folder, {"bin/ipmitool": f"#!/bin/sh\necho '{refusal}' >&2\nexit 1"})
    assert (await diagnosis()).startswith("warning: ipmitool cannot open the BMC's device. Run as root")
    monkeypatch.setenv("PATH", str(host.root))
    assert (await diagnosis()).endswith("Install ipmitool.")


def test_doctor_checks_the_bmc_of_a_machine_that_has_one(cli, fake_nvml, tmp_path, bmc):
    fake_nvml.add("h100")
    assert [each["result"] for each in run(cli, fake_nvml, tmp_path, "doctor")[1] if each["check"] == "bmc"] == ["ok"]
