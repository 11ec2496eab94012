"""The symptoms that trace_replay.py supplies, and the events that the agent's diff, parser and merger make of them.

A trace says only that a node had a fault of some class from one time to another. All else here is our assumption.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gpu_watchdog.agent.diff import NodeDiff
from gpu_watchdog.agent.log_merger import LogMerger
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.lifecycle import AgentStarted
from gpu_watchdog.model.snapshot import (
    Component,
    DriverProblem,
    EccCounts,
    Gpu,
    GpuReading,
    Owner,
    Snapshot,
    Temperature,
)
from gpu_watchdog.probes import bmc_listing
from gpu_watchdog.probes.components import SOURCES
from gpu_watchdog.probes.host import BOOT_GRACE
from gpu_watchdog.probes.kernel_log.parser import Parser
from gpu_watchdog.signals.ports import Port
from gpu_watchdog.signals.state import DiffState

GPUS = 8
LINKS = 4
LINKS_TRAIN_FOR = 60
# An agent looks every second. Between changes each look gives the same, so only those around a change are taken.
LOOKS_AFTER_A_CHANGE = 15
READINGS_AFTER_A_CHANGE = 3


@dataclass(frozen=True)
class Symptom:
    name: str
    reading: Callable[[Any], None] = lambda reading: None
    xid: int | None = None
    driver_hangs: bool = False
    part: str = "GPU"
    """Or the kind of component."""

    @property
    def topic(self) -> str | None:
        return {"GPU": None, "port": "ports"}.get(self.part, "sensors")


@dataclass
class SensorRow:
    """Of ipmitool's listing."""

    name: str
    text: str
    status: str = "ok"


def _set(**readings: object) -> Callable[[Any], None]:
    return lambda reading: reading.__dict__.update(readings)


def _port_down(reason: str) -> Callable[[Port], None]:
    return _set(working=False, reason=reason, rate=None, pcie_width=None)


def _fan(name: str, **row: str) -> Symptom:
    return Symptom(name, _set(**row), part="fan")


def _core(celsius: int) -> dict[str, Temperature]:
    return {"core": Temperature(celsius=celsius, maximum=87, slowdown=89, shutdown=92)}


def _ecc(corrected: int = 0, uncorrected: int = 0) -> EccCounts:
    return EccCounts(corrected=corrected, uncorrected=uncorrected)


# By the trace's own description. Where it leaves the severity open, the faults take the variants in turn.
SYMPTOMS: dict[str, list[Symptom]] = {
    "GPU DBE(Double Bit ECC) > Threshold": [Symptom("2 uncorrected errors, Xid 48", _set(ecc=_ecc(0, 2)), 48)],
    "GPU SBE(Single Bit ECC) > Threshold": [Symptom("1,000 corrected errors", _set(ecc=_ecc(1000)))],
    "GPU Lost": [Symptom("off the bus, Xid 79", _set(lost="fell_off_bus"), 79)],
    "GPU device unknow error": [Symptom("unknown error", _set(lost="unknown_error"))],
    "GPU PCI link width low": [Symptom("x8 of x16", _set(pcie_width=8))],
    "GPU Temperature High": [Symptom(f"{celsius} °C", _set(temperatures=_core(celsius))) for celsius in (86, 90)],
    "GPU xid Error": [Symptom(f"Xid {code}", xid=code) for code in (13, 31, 43, 48, 63, 74, 79, 94, 95, 109, 119)],
    "nvidia-smi Timeout": [Symptom("the driver hangs", driver_hangs=True)],
    # Only an active bandwidth test shows it.
    "GPU P2P Bandwidth Low": [],
    "Link Down": [Symptom("no link", _port_down("no_link"), part="port")],
    "NIC Lost": [Symptom("the card is gone", _port_down("card_lost"), part="port")],
    "NIC Link Speed low": [Symptom("200 Gb/s of 400", _set(rate=200), part="port")],
    "NIC PCI link Width low": [Symptom("a card at x8", _set(pcie_width=8), part="port")],
    "Speed Critical (Sensor)": [_fan("a fan at 500 RPM", status="lcr", text="500 RPM")],
    "Redundancy Lost": [_fan("no spare fan", text="Redundancy Lost")],
    "Power Supply Failure detected": [
        Symptom("a failed supply", _set(text="Presence detected, Failure detected"), part="power supply")
    ],
}

# What healthy nodes do too, and for how many seconds.
HARMLESS = [
    (Symptom("a job's page fault", xid=31), 1),
    (Symptom("a contained memory error", _set(ecc=_ecc(0, 2)), xid=94), 1),
    (Symptom("3 corrected errors", _set(ecc=_ecc(3))), 60),
    (Symptom("a spike to 90 °C", _set(temperatures=_core(90))), 30),
    (Symptom("a narrow link at idle", _set(pcie_width=8, utilization_percent=0, performance_state=8)), 3600),
    (Symptom("a port down for 20 s", _port_down("no_link"), part="port"), 20),
    (Symptom("5 symbol errors", _set(errors={"symbol": 5}), part="port"), 60),
    (_fan("one reading of 0 RPM", status="lcr", text="0 RPM"), 30),
]


@dataclass(frozen=True)
class Spell:
    start: float
    end: float
    index: int
    """Which of the node's parts of that kind."""
    symptom: Symptom


def agent_events(node: str, start: float, spells: list[Spell], reboots: list[float], busy: bool) -> Iterator[Event]:
    """What the node's agent would publish from `start` on."""
    diff, parser, merger = NodeDiff(AgentSettings(node=node), DiffState()), Parser(), LogMerger(node, {})
    merger.know(reading.gpu for reading in _snapshot(node, [], busy, False).gpus)
    changes = [time for spell in spells for time in (spell.start, spell.end)]
    boots = [boot + after for boot in reboots for after in (0, LINKS_TRAIN_FOR, BOOT_GRACE)]
    looks = {time + second for time in (start, *changes, *boots) for second in range(-1, LOOKS_AFTER_A_CHANGE)}
    due = {topic: _readings(topic, [start, *boots], spells) for topic in SOURCES}
    looks = looks.union(*due.values())
    booted, shown, snapshot = start - 86_400, None, Snapshot()
    for now in sorted(time for time in looks if time >= start):
        if now in reboots:
            booted = now
            yield from diff.record(merger.drain(), now)
        yield from diff.boot(str(booted), now)
        scene = [spell for spell in spells if spell.start <= now < spell.end], now - booted < LINKS_TRAIN_FOR
        if scene != shown:
            shown, snapshot = scene, _snapshot(node, scene[0], busy, training=scene[1])
        snapshot.booting = now - booted < BOOT_GRACE
        lines = [_xid_line(spell) for spell in spells if spell.start == now and spell.symptom.xid]
        merger.add(filter(None, map(parser.feed, lines)), now)
        yield from diff.record(merger.flush(now), now)
        components: dict[str, Any] = {}
        if now in due["ports"]:
            components["ports"] = _ports(scene[0], [each for each in spells if booted < each.end <= now], scene[1])
        if now in due["sensors"]:
            components["sensors"] = bmc_listing.parse(_sensor_listing(scene[0]))
        read = snapshot.model_copy(update={"contained": merger.contained(), "components": components})
        yield from diff.poll(read, now)
        if now == start:
            # It lists the cards, from which a replay knows their number.
            yield from diff.record([AgentStarted(node=node)], now)


def _readings(topic: str, times: list[float], spells: list[Spell]) -> set[float]:
    """When a topic is read: at each change, and at its source's pace after that."""
    times = [*times, *(time for each in spells if each.symptom.topic == topic for time in (each.start, each.end))]
    return {time + SOURCES[topic].every * count for time in times for count in range(READINGS_AFTER_A_CHANGE)}


def _ports(spells: list[Spell], ended: list[Spell], training: bool) -> list[Port]:
    """One for each GPU, and one more with no cable."""

    def port(index: int, spells: list[Spell]) -> Port:
        component = Component(kind="port", name=f"mlx5_{index}/1", pci=f"0000:{0xA0 + index:02x}:00.0")
        found = Port(component=component, state="", working=True, link_layer="InfiniBand", rate=400, pcie_width=16)
        found.errors = {"symbol": 0}
        for spell in spells:
            if (spell.symptom.part, spell.index) == ("port", index):
                spell.symptom.reading(found)
        return found

    ports = [port(index, spells) for index in range(GPUS + 1)]
    for index, each in enumerate(ports):
        each.flaps = sum(not port(index, [spell]).working for spell in ended)
        if training or index == GPUS:
            _port_down("no_link")(each)
    return ports


def _sensor_listing(spells: list[Spell]) -> str:
    """As ipmitool prints it. The last bay for a supply is empty."""
    rows = {
        "fan": [SensorRow(f"FAN{index}", "9000 RPM") for index in range(GPUS)],
        "power supply": [SensorRow(f"PS{index}", "Presence detected" * (index < GPUS)) for index in range(GPUS + 1)],
    }
    for spell in (each for each in spells if each.symptom.topic == "sensors"):
        spell.symptom.reading(rows[spell.symptom.part][spell.index])
    lines = []
    for kind, entity in (("fan", 30), ("power supply", 10)):
        lines.append(f"= {kind.title()}")
        lines += (
            f"{row.name:16} | {entity + n:02X}h | {row.status:3} | {entity}.{n} | {row.text}"
            for n, row in enumerate(rows[kind])
        )
    return "\n".join(lines)


def _slot(gpu: int) -> str:
    return f"0000:{0x18 + 0x10 * gpu:02x}:00"


def _xid_line(spell: Spell) -> str:
    return f"4,1,1,-;NVRM: Xid (PCI:{_slot(spell.index)}): {spell.symptom.xid}, pid=4000, name=train, Ch 00000008"


def _snapshot(node: str, spells: list[Spell], busy: bool, training: bool) -> Snapshot:
    if any(spell.symptom.driver_hangs for spell in spells):
        return Snapshot(driver=DriverProblem(reason="hung", blocks_jobs=True))
    gpus = [
        GpuReading(
            gpu=Gpu(uuid=f"GPU-{node}-{index}", index=index, pci=f"{_slot(index)}.0", vendor="nvidia", sku="H100"),
            utilization_percent=95 if busy else 0,
            performance_state=0,
            temperatures=_core(65),
            ecc=_ecc(),
            pcie_width=16,
            pcie_max_width=16,
            nvlinks=dict.fromkeys(range(LINKS), not training),
            owners=[Owner(pid=4000, process="train", user="user-1")] if busy else [],
        )
        for index in range(GPUS)
    ]
    for spell in (each for each in spells if each.symptom.part == "GPU"):
        spell.symptom.reading(gpus[spell.index])
    return Snapshot(gpus=gpus)
