"""The real ipmitool against OpenIPMI's simulated BMC, through the probe and the signal."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.probes import bmc as probe
from gpu_watchdog.probes.bmc_listing import parse
from support import bmc as sim
from support.diffs import Watch, gpu
from support.host import write
from support.parts import eventually


class Machine:
    def __init__(self, host, state_dir):
        state_dir.mkdir()
        self.settings = Settings(state_dir=state_dir, agent={"host_root": host.root})
        self.watch, self.source = Watch(), probe.Bmc(self.settings, once=False)

    @property
    def watched(self):
        topic = self.watch.diff.state.topics.get("sensors")
        return [part.component for part in topic.parts.values()] if topic else []

    @property
    def states(self):
        return {each.component.name: each.state for each in self.readings}

    async def read(self, times=2):
        told = []
        for _ in range(times):
            self.readings = await self.source.read(self.watched)
            told += self.repeat(1)
        return told

    def repeat(self, times):
        """The last reading again, with no BMC."""
        return [describe(each) for each in self.watch.see(gpu(), looks=times, components={"sensors": self.readings})]


@pytest.fixture
def machine(host, tmp_path):
    return Machine(host, tmp_path / "state")


def dumps(bmc):
    return sum("dump" in words for _, words in bmc.calls)


async def test_a_healthy_machine_raises_nothing_and_takes_one_run_a_reading(bmc, machine):
    bmc.add("Inlet Temp", sim.TEMPERATURE, sim.THRESHOLD, unit=1)
    assert await machine.read(3) == []
    names = ["FAN1", "FAN2", "FAN3", "FAN4", "Fan Redundancy", "PS1 Status", "PS2 Status", "PS Redundancy"]
    assert machine.states == dict.fromkeys(names, "works")
    assert [each.rpm for each in machine.readings] == [9000] * 4 + [None] * 4
    assert (dumps(bmc), len(bmc.calls)) == (1, 4)
    assert all(words.startswith("-S ") for _, words in bmc.calls[1:])


async def test_a_fan_fails_and_recovers_but_one_odd_reading_changes_nothing(bmc, machine):
    told = []
    for rpm in (9000, 0, 9000, 0, 0, 9000, 0, 9000, 9000):
        bmc.fans[1].value(rpm)
        told.append(await machine.read(1))
    failed = "fan FAN2 has failed: it turns too slowly, or not at all"
    assert told == [[], [], [], [], [failed], [], [], [], ["fan FAN2 works again"]]


async def test_a_fan_that_is_fast_or_only_a_little_slow_works(bmc, machine):
    bmc.fans[0].value(1500)
    bmc.fans[1].value(25_000)
    assert await machine.read() == []
    assert set(machine.states.values()) == {"works"}


@pytest.mark.parametrize(
    ("kind", "reading", "good", "bad", "words"),
    [
        (sim.POWER_SUPPLY, sim.SPECIFIC, [0], [0, 1], "has failed"),
        (sim.POWER_SUPPLY, sim.SPECIFIC, [0], [0, 1, 2, 3], "has failed"),
        (sim.POWER_SUPPLY, sim.SPECIFIC, [0], [0, 2], "is predicted to fail"),
        *((sim.POWER_SUPPLY, sim.SPECIFIC, [0], [0, state], "has lost its input power") for state in (3, 4, 5)),
        (sim.POWER_SUPPLY, sim.SPECIFIC, [0], [0, 6], "does not match the machine or the other supplies"),
        (sim.POWER_SUPPLY, sim.SPECIFIC, [0, 7], [], "has been removed"),
        (sim.POWER_SUPPLY, sim.SPECIFIC, [], [1], "has failed"),
        (sim.POWER_UNIT, sim.SPECIFIC, [], [6], "has failed"),
        *((sim.POWER_UNIT, sim.REDUNDANCY, [0], [state], "reports that redundancy is lost") for state in range(1, 8)),
        (sim.FAN, sim.REDUNDANCY, [0], [1], "reports that redundancy is lost"),
        (sim.FAN, sim.PRESENCE, [1], [0], "has been removed"),
        (sim.FAN, 0x04, [0], [1], "is predicted to fail"),
        *((sim.FAN, 0x07, [0], [state], "has failed") for state in (2, 3, 5, 6)),
        (sim.FAN, 0x0A, [0], [6], "has failed"),
    ],
)
async def test_each_state_of_the_specification_fails_and_recovers(bmc, machine, kind, reading, good, bad, words):
    sensor, label = bmc.add("X", kind, reading, good), "fan X" if kind == sim.FAN else "power supply X"
    assert await machine.read(1) == []
    sensor.states(*bad)
    assert await machine.read() == [f"{label} {words}"]
    sensor.states(*good)
    assert await machine.read() == [f"{label} works again"]


async def test_a_failure_that_was_predicted_is_told_too(bmc, machine):
    supply = bmc.supplies[0]
    supply.states(sim.PRESENT, sim.PREDICTIVE)
    assert await machine.read() == ["power supply PS1 Status is predicted to fail"]
    supply.states(sim.PRESENT, sim.FAILURE)
    assert await machine.read() == ["power supply PS1 Status has failed"]
    supply.states()
    assert await machine.read() == []
    supply.states(sim.PRESENT)
    assert await machine.read() == ["power supply PS1 Status works again"] * 2


async def test_empty_bays_and_what_they_explain_are_no_fault(bmc, machine):
    bmc.supplies[1].states()
    bmc.add_fan("PS2 Fan", (sim.SUPPLY_BAY, 2), rpm=0)
    bmc.add("PS2 Power", sim.POWER_SUPPLY, sim.THRESHOLD, entity=(sim.SUPPLY_BAY, 2), unit=sim.WATTS).limits(
        100, 0, 900
    )
    bmc.power_redundancy.states(sim.REDUNDANCY_LOST)
    bmc.fans[2].readable(False)
    bmc.fans[3].value(0)
    bmc.add("FAN4 Presence", sim.FAN, sim.PRESENCE, [sim.DEVICE_ABSENT], (sim.FAN_BAY, 4))
    bmc.fan_redundancy.states(sim.REDUNDANCY_LOST)
    bmc.add("Vendor's Own", sim.FAN, 0x03, [1])
    assert await machine.read(3) == []
    assert [each.name for each in machine.watched] == ["FAN1", "FAN2", "PS1 Status"]


async def test_what_had_failed_before_the_agent_started_is_told(bmc, machine):
    bmc.fans[0].value(0)
    bmc.fan_redundancy.states(sim.REDUNDANCY_LOST)
    assert [each.partition(":")[0] for each in await machine.read()] == [
        "fan FAN1 has failed",
        "fan Fan Redundancy reports that redundancy is lost",
    ]


async def test_a_supply_that_is_pulled_is_missed_for_a_day_even_after_a_reboot(bmc, machine):
    await machine.read(1)
    machine.watch.reboot()
    bmc.supplies[1].states()
    bmc.power_redundancy.states(sim.REDUNDANCY_LOST)
    assert await machine.read() == [
        "power supply PS2 Status has been removed",
        "power supply PS Redundancy reports that redundancy is lost",
    ]
    assert machine.repeat(24 * 60 - 3) == []
    assert await machine.read(3) == [
        "power supply PS2 Status is no longer expected",
        "power supply PS Redundancy is no longer expected",
    ]
    assert not machine.watch.diff.state.conditions


async def test_a_fan_that_has_turned_fails_when_it_stands_below_any_threshold(bmc, machine):
    unused = bmc.add_fan("FAN5")
    for fan in (unused, bmc.fans[0]):
        fan.limits(lower_critical=None, lower_warning=2000, upper_critical=24_000)
    unused.value(0)
    assert await machine.read() == []
    bmc.fans[0].value(0)
    assert await machine.read() == ["fan FAN1 has failed: it turns too slowly, or not at all"]


async def test_a_failed_fan_that_gives_no_reading_stays_failed(bmc, machine):
    bmc.fans[0].value(0)
    assert len(await machine.read()) == 1
    for fan in bmc.fans[:2]:
        fan.readable(False)
    assert await machine.read(1) + machine.repeat(24 * 60) == []
    assert {each.name for each in machine.watched} & {"FAN1", "FAN2"} == {"FAN1"}


async def test_a_failed_sensor_that_disappears_is_given_up_after_a_day(bmc, machine, monkeypatch):
    monkeypatch.setattr(probe, "REFRESH_SOON", 1)
    await machine.read(1)
    bmc.fans[0].value(0)
    assert len(await machine.read(1) + machine.repeat(1)) == 1
    bmc.unlist(bmc.fans[0])
    assert await machine.read(1) + machine.repeat(24 * 60 - 2) == []
    assert machine.states["FAN1"] == "no reading"
    assert await machine.read() == ["fan FAN1 is no longer expected"]
    assert "FAN1" not in machine.states


async def test_sensors_of_one_name_are_kept_apart_even_when_one_goes(bmc, machine, monkeypatch):
    monkeypatch.setattr(probe, "REFRESH", 1)
    first, second = (bmc.add("Status", sim.POWER_SUPPLY, sim.SPECIFIC, [sim.PRESENT], (10, n)) for n in (3, 4))
    second.states(sim.PRESENT, sim.FAILURE)
    assert await machine.read() == ["power supply Status (10.4, 39h) has failed"]
    bmc.unlist(first)
    assert await machine.read() == []
    second.states(sim.PRESENT)
    assert await machine.read() == ["power supply Status (10.4, 39h) works again"]


async def test_odd_names_stay_text(bmc, machine):
    for name in ("A | 01h | ok", "\x1b[2J\xff", ""):
        bmc.add_fan(name, rpm=0)
    names = [each.partition(" has failed")[0] for each in await machine.read()]
    assert names == ["fan A | 01h | ok", "fan [2J\ufffd", "fan (7.1, 3Ah)"]


async def test_the_copy_of_the_sdr_is_renewed_before_a_fault_is_confirmed_and_every_hour(bmc, machine, monkeypatch):
    monkeypatch.setattr(probe, "REFRESH", 10)
    await machine.read(probe.REFRESH_SOON + 1)
    bmc.fans[0].value(0)
    bmc.unlist(bmc.fans[0])
    assert (await machine.read(), dumps(bmc)) == ([], 2)
    bmc.add_fan("FAN5")
    await machine.read(10)
    assert machine.states["FAN5"] == "works"


async def test_a_damaged_copy_is_replaced_and_a_reading_needs_none(bmc, machine):
    (machine.settings.state_dir / "bmc.sdr").write_bytes(b"\xff" * 50)
    await machine.read(1)
    assert len(machine.states) == 8
    machine.source = probe.Bmc(machine.settings.model_copy(update={"state_dir": bmc.folder / "absent"}), once=False)
    await machine.read(1)
    assert [each.working for each in machine.readings] == [True] * 8


async def test_a_single_reading_writes_nothing_and_uses_the_agents_copy_while_it_is_fresh(bmc, machine):
    async def uses_copy():
        assert len(await probe.Bmc(machine.settings, once=True).read([])) == 8
        return "-S" in bmc.calls[-1][1].split()

    assert not await uses_copy()
    assert not list(machine.settings.state_dir.iterdir())
    await machine.read(1)
    assert await uses_copy()
    os.utime(machine.settings.state_dir / "bmc.sdr", (0, 0))
    assert not await uses_copy()
    assert dumps(bmc) == 1


@pytest.mark.parametrize("how", ["hung", "no readings"])
async def test_a_bmc_that_does_not_answer_raises_nothing_and_clears_nothing(bmc, machine, monkeypatch, how):
    bmc.fans[0].value(0)
    assert len(await machine.read()) == 1
    bmc.fans[0].value(9000)
    with monkeypatch.context() as patch, capture_logs() as logs:
        if how == "hung":
            patch.setattr(probe, "TIMEOUT", 0.2)
            bmc.hang()
        sensors = [] if how == "hung" else [*bmc.fans, *bmc.supplies, bmc.fan_redundancy, bmc.power_redundancy]
        for sensor in sensors:
            sensor.readable(False)
        assert await machine.read() + machine.repeat(25 * 60) == []
    assert set(machine.states.values()) == {"the BMC does not answer"}
    assert [each["event"] for each in logs] == ["fans and power supplies cannot be read"]
    await eventually(lambda: not bmc.running)
    bmc.resume()
    for sensor in sensors:
        sensor.readable(True)
    assert await machine.read() == ["fan FAN1 works again"]


async def test_no_second_ipmitool_starts_behind_one_that_cannot_be_killed(bmc, machine, monkeypatch):
    await machine.read(1)
    bmc.hang()
    reading = asyncio.create_task(machine.source.read([]))
    await eventually(lambda: len(bmc.calls) == 3)
    os.kill(pid := bmc.calls[-1][0], signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            # As for a process in the kernel's driver, the signals have no effect.
            patch.setattr(os, "killpg", lambda *_: None)
            patch.setattr(os, "kill", lambda *_: None)
            patch.setattr(probe, "_DYING", 0.01)
            reading.cancel()
            with suppress(asyncio.CancelledError):
                await reading
            assert (await machine.read(3), len(bmc.calls)) == ([], 3)
            assert "cannot be killed" in machine.source.problem
    finally:
        os.kill(pid, signal.SIGKILL)
    bmc.resume()
    await eventually(lambda: not bmc.running)
    await machine.read(1)
    assert set(machine.states.values()) == {"works"}


@pytest.mark.parametrize(("pending", "runs"), [("0000000000000100", 0), ("0000000000000000", 1)])
async def test_nor_behind_one_that_another_command_has_left(bmc, host, machine, pending, runs):
    status = f"Name:\tipmitool\nState:\tD (disk sleep)\nSigPnd:\t{pending}\nShdPnd:\t{pending}"
    write(host.root / "proc/77", {"comm": "ipmitool", "status": status})
    await probe.Bmc(machine.settings, once=True).read([])
    assert len(bmc.calls) == runs


@pytest.mark.parametrize("device", ["dev/ipmi/0", "dev/ipmidev/0", "sys/class/ipmi/ipmi0/dev"])
async def test_nothing_is_run_until_there_is_a_device(bmc, host, machine, device):
    (host.root / "dev/ipmi0").unlink()
    assert (await machine.read(1), machine.readings, bmc.calls) == ([], [], [])
    write(host.root, {device: b""})
    await machine.read(1)
    assert len(machine.readings) == 8


async def test_a_machine_with_no_ipmitool_has_no_sensors(host, machine, monkeypatch):
    write(host.root, {"dev/ipmi0": b""})
    monkeypatch.setenv("PATH", str(host.root))
    assert (await machine.read(1), machine.readings, machine.source.problem) == ([], [], None)


def test_a_sensor_may_have_both_a_figure_and_states():
    """ipmitool prints both only for a BMC made by HP."""
    listing = """= Fan \n\
Fan 1            | 07h | ok  |  7.1 | 23.52 percent, Transition to Running
Fan 2            | 08h | ok  |  7.2 | 23.52 percent, Transition to Degraded
= Power Supply \n\
Power Supply 1   | 03h | ok  | 10.1 | 90 Watts, Presence detected
Power Supply 2   | 04h | ok  | 10.2 | 0 Watts, Presence detected, Failure detected
Power Supply 3   | 05h | ok  | 10.3 | 0 Watts
Alert            | 16h | ns  | 208.1 | Event-Only
"""
    assert [(each.working, each.rpm) for each in parse(listing)] == [(True, None), (False, None)] * 2


@given(st.lists(st.tuples(st.text(max_size=40), st.sampled_from(["ok ", "ns ", "lcr"]), st.text()), max_size=5))
def test_any_listing_gives_names_that_are_short_printable_and_unique(rows):
    listing = "= Fan \n" + "".join(
        f"{name:16} | 30h | {status} |  7.1 | 1 RPM{rest}\n" for name, status, rest in rows * 2
    )
    names = [each.component.name for each in parse(listing) or ()]
    assert len(set(names)) == len(names)
    assert all(name.isprintable() and len(name) < 60 for name in names)
