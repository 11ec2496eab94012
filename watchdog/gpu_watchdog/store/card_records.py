"""The record of each faulty GPU as one line, for the person who has to return the card."""

from collections.abc import Iterator, Sequence

from gpu_watchdog.bus.port import FAULTS_KEPT, Bus
from gpu_watchdog.model.faults import Fault, FaultRecord, record_of
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.snapshot import Gpu, GpuReading
from gpu_watchdog.model.text import one_line, plural, stamp
from gpu_watchdog.store.fault_log import read_ended
from gpu_watchdog.store.records import read_record

MOST_CARDS = 8


def faulty_gpus(fault: Fault) -> list[Gpu]:
    """Those that had its cause, and those that were reset for it."""
    names = record.cards if (record := record_of(fault)) else []
    gpus = [each.gpu for each in fault.symptoms if each.gpu and (each.gpu.uuid or each.gpu.pci) in names]
    gpus += [gpu for attempt in fault.attempts for gpu in attempt.gpus]
    return list({gpu.uuid or gpu.pci: gpu for gpu in gpus}.values())[:MOST_CARDS]


async def read_readings(bus: Bus, node: str) -> list[GpuReading]:
    return stored.value.gpus if (stored := await read_record(bus, "reports", node, Report)) else []


async def read_failures(bus: Bus, gpus: Sequence[Gpu], now: float) -> list[FaultRecord]:
    """The ended failures that name any of these cards, in whichever node."""
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid]
    return [each for each in (await read_ended(bus, now - FAULTS_KEPT, uuids))[0] if each.failure] if uuids else []


def card_line(gpu: Gpu, readings: Sequence[GpuReading], failures: Sequence[FaultRecord] | None) -> str:
    """`failures` is None if they could not be read. What is unknown is left out."""
    reading = next(
        (each for each in readings if (each.gpu.uuid == gpu.uuid if gpu.uuid else each.slot == gpu.pci)), None
    )
    if reading:
        gpu = reading.gpu.model_copy(update=gpu.model_dump(exclude_none=True))
    facts = {"serial": gpu.serial, "UUID": gpu.uuid}
    if reading:
        facts |= {"VBIOS": reading.vbios_version, "driver": reading.driver_version}
    parts = [", ".join([gpu.label(), *(f"{name} {value}" for name, value in facts.items() if value)])]
    parts += _memory(reading) if reading else ()
    if failures is not None and gpu.uuid:
        own = {each.id: each for each in failures if gpu.uuid in each.cards}
        last = max(own.values(), key=lambda each: each.start, default=None)
        when = f", the last at {stamp(last.start)} ({last.kind})" if last else " on record"
        parts.append(f"{plural(len(own), 'earlier failure') if own else 'no earlier failure'}{when}")
    return one_line("; ".join(parts), 600)


def _memory(reading: GpuReading) -> Iterator[str]:
    counts = {"uncorrected": reading.ecc.lifetime_uncorrected, "corrected": reading.ecc.lifetime_corrected}
    if known := [f"{count:,} {kind}" for kind, count in counts.items() if count is not None]:
        yield f"lifetime ECC errors: {', '.join(known)}"
    for state, repairs in (("pending", reading.repairs_pending), ("failed", reading.repairs_failed)):
        if names := [name for name, is_so in repairs.items() if is_so]:
            yield f"{state} repairs: {', '.join(names)}"
