"""`check` and `doctor` on a machine with ports and a BMC, with and without an agent's history."""

import json
import signal

import pytest

from gpu_watchdog.fleet.agent_history import read_history
from support.host import write
from support.parts import eventually
from support.rdma import RdmaCard, add_ports

UP = "up, 400 Gb/s, InfiniBand"


class Machine:
    def __init__(self, cli, nvml, host, folder):
        nvml.add("h100")
        self.host, self.state_dir, self.env = host, folder / "state", nvml.env
        self.ports = add_ports(self.host, 4)
        self.uncabled = RdmaCard(self.host, 9, up=False)
        self._cli, self._nvml = cli, nvml

    def config(self, **agent):
        return {"state_dir": str(self.state_dir), "agent": self._nvml.agent_config | agent}

    def run(self, *args, **agent):
        done = self._cli.run(*args, config=self.config(**agent), env=self.env)
        print(done.stdout, done.stderr)
        return done.returncode, done.stdout

    def check(self, **agent):
        status, text = self.run("check", **agent)
        return status, "\n".join(" ".join(line.split()) for line in text.splitlines())

    def doctor(self, **agent):
        found = json.loads(self.run("doctor", "-o", "json", "--role", "agent", **agent)[1])
        return next((each["result"], each["detail"]) for each in found if each["check"] == "ports")

    async def start_agent(self, topic="ports"):
        daemon = self._cli.start("agent", config=self.config(), env=self.env)
        await eventually(lambda: (found := read_history(self.state_dir).topics.get(topic)) and len(found.parts) >= 4)
        return daemon


@pytest.fixture
def machine(cli, fake_nvml, host, tmp_path):
    return Machine(cli, fake_nvml, host, tmp_path)


def test_healthy_ports_take_one_line_and_one_with_no_cable_is_no_fault(machine):
    status, text = machine.check()
    assert (status, text.splitlines()[0].endswith(" components=4 components_faulty=0")) == (0, True)
    assert f"\nport 4 healthy {UP}" in text
    assert "\nport 1 not watched down: it has no link mlx5_9/1" in text
    assert not machine.state_dir.exists()
    result, detail = machine.doctor()
    assert (result, detail.startswith("4 of 5 RDMA ports watched: mlx5_0/1, ")) == ("ok", True)
    assert detail.endswith("not watched: mlx5_9/1 (down: it has no link)")


def test_with_no_history_a_dead_port_is_known_by_its_traffic_or_by_the_expected_number(machine):
    machine.ports[2].down()
    assert (machine.check(expected={"ports": 4})[0], machine.doctor(expected={"ports": 4})[0]) == (1, "warning")
    machine.ports[2].count(port_rcv_data=10**9)
    status, text = machine.check()
    assert (status, text.startswith("GPU WARNING: port mlx5_2/1 is down: it has no link |")) == (1, True)
    assert "[rule port-down, would cordon after 4m]" in text
    found = json.loads(machine.run("check", "-o", "json")[1])
    assert [(each["name"], each["health"]) for each in found["components"][:2]] == [
        ("mlx5_2/1", "faulty"),
        ("mlx5_0/1", "healthy"),
    ]


@pytest.mark.parametrize("how", [None, signal.SIGTERM, signal.SIGKILL], ids=["running", "stopped", "killed"])
async def test_the_agents_history_shows_a_port_that_is_dead_slow_or_gone(machine, how):
    machine.uncabled.count(port_rcv_data=10**9)
    agent = await machine.start_agent()
    if how:
        agent.stop(how)
    assert machine.check()[0] == 0
    files = {path.name: how and path.read_bytes() for path in machine.state_dir.glob("agent.db*")}

    machine.ports[0].down()
    machine.ports[1].up(200)
    machine.ports[2].remove()
    status, text = machine.check()
    assert (status, "(and 2 more) | " in text, "components=4 components_faulty=2" in text) == (1, True, True)
    for words in (
        "mlx5_0/1 is down: it has no link",
        "mlx5_1/1 runs at 200 Gb/s instead",
        "mlx5_2/1 is down: its card",
    ):
        assert f"WARNING: port {words}" in text
    assert ("port 1 degraded up, 200 Gb/s" in text, "port 1 not watched" in text) == (True, True)
    result, detail = machine.doctor()
    assert (result, "not up: mlx5_0/1 (down: it has no link), mlx5_2/1" in detail) == ("warning", True)
    assert files == {path.name: how and path.read_bytes() for path in machine.state_dir.glob("agent.db*")}


async def test_a_port_that_is_still_down_just_after_a_boot_is_not_ok(machine):
    (await machine.start_agent()).stop()
    write(machine.host.root, {"proc/uptime": "20.00 100.00"})
    machine.ports[0].down()
    status, text = machine.check()
    assert (status, "port mlx5_0/1 is down: it has no link [may still be starting]" in text) == (1, True)


@pytest.mark.parametrize("content", [b"", b"no database" * 1000], ids=["empty", "damaged"])
def test_a_history_that_cannot_be_read_is_done_without(machine, content):
    write(machine.state_dir, {"agent.db": content})
    assert (machine.check()[0], (machine.state_dir / "agent.db").read_bytes()) == (0, content)


def test_ports_are_judged_while_the_gpus_driver_is_away(machine, fake_nvml):
    fake_nvml.fail(18)
    status, text = machine.check()
    assert (status, f"port 4 healthy {UP}" in text) == (3, True)


def test_a_failed_fan_is_a_warning_and_its_name_stays_text(machine, bmc):
    machine.env = machine.env | bmc.attach(machine.host)
    for number in range(5, 40):
        bmc.add_fan(f"FAN{number}")
    bmc.add_fan("FAN\x1b[2J=1", rpm=0)
    status, text = machine.check()
    assert (status, text.startswith("GPU WARNING: fan FAN"), "[rule fan-failed]" in text) == (1, True, True)
    assert (text.count("|"), "\x1b" in text, len(text.splitlines()) < 20) == (1, False, True)


async def test_the_fans_of_a_bmc_that_hangs_are_unknown(machine, bmc):
    machine.env = machine.env | bmc.attach(machine.host)
    (await machine.start_agent("sensors")).stop()
    bmc.hang()
    status, text = machine.check()
    assert (status, "unknown no answer in time FAN1" in text) == (0, True)
