"""`check` debounces nothing, but one low clock may be only a job's start or end. So it reads that again."""

import asyncio

from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.probes.port import FULL_READ, Probe
from gpu_watchdog.signals.clocks import slow_gpus

_SECONDS, _POLLS = 3.0, 3 * FULL_READ


async def confirm_slow_gpus(probe: Probe, snapshot: Snapshot, time_left: float) -> None:
    """Unless most further polls show a GPU lagging too, its clock in `snapshot` becomes unknown."""
    if not (slow := slow_gpus(snapshot)):
        return
    seen: list[str] = []
    for _ in range(_POLLS):
        await asyncio.sleep(min(_SECONDS, time_left / 10) / _POLLS)
        if (later := await probe.read()).driver:
            break
        seen += slow_gpus(later)
    for reading in snapshot.gpus:
        if reading.slot in slow and seen.count(reading.slot) <= _POLLS / 2:
            reading.clock_mhz = None
