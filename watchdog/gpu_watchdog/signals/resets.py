"""Notices that a GPU was reset or its driver reloaded. No driver reports that, but several readings restart."""

from collections.abc import Iterator

from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.model.events.devices import DeviceReset
from gpu_watchdog.model.snapshot import GpuReading
from gpu_watchdog.signals.base import LINK_GRACE, GpuPoll, Signal
from gpu_watchdog.signals.memory import RESET_ACTIONS
from gpu_watchdog.signals.state import Slot, Uptime


def evidence(slot: Slot, reading: GpuReading) -> str | None:
    """Why the reading shows a reset since the last one. None while a fault that a reset clears remains."""
    if not (before := slot.uptime):
        return None
    counts, action, pending = reading.ecc, reading.recovery_action, reading.repairs_pending
    if (
        (before.uncorrected and (counts.uncorrected or 0) >= before.uncorrected)
        or (before.wants_reset and action in RESET_ACTIONS)
        or any(raised and kind in before.repairs_pending for kind, raised in pending.items())
    ):
        return None
    if before.reset_by_agent:
        return "the agent has reset it"
    if _changed(before.driver_version, reading.driver_version):
        return "its driver has another version"
    if _changed(before.driver_binding, reading.driver_binding):
        return "its driver has started it again"
    if before.wants_reset and action == "none":
        return "the driver no longer asks for a reset"
    if any(kind in pending for kind in before.repairs_pending):
        return "its pending repair is done"
    if _fell(before.uncorrected, counts.uncorrected) or _fell(before.corrected, counts.corrected):
        return "its error counts started again"
    return "its energy count started again" if _fell(before.energy_joules, reading.energy_joules) else None


def note_reset(slot: Slot) -> None:
    """The agent has reset this GPU, which no counter may show."""
    slot.uptime = slot.uptime or Uptime()
    slot.uptime.reset_by_agent = True


def reset(poll: GpuPoll) -> Iterator[EventData]:
    slot, reading = poll.slot, poll.reading
    if slot.reset_at is not None and abs(poll.now - slot.reset_at) >= LINK_GRACE:
        slot.reset_at = None
    if why := evidence(slot, reading):
        # Errors that it has now are all new, and those held back belong to the time before.
        slot.counters.pop("uncorrected", None)
        slot.uptime, slot.reset_at, slot.pcie.retrained = None, poll.now, True
        yield DeviceReset(**poll.about(), evidence=why)
    _remember(slot, reading)


def _remember(slot: Slot, reading: GpuReading) -> None:
    """A value that cannot be read just now keeps its last one."""
    uptime = slot.uptime = slot.uptime or Uptime()
    uptime.reset_by_agent = False
    for source, names in (
        (reading, ("driver_binding", "driver_version", "energy_joules")),
        (reading.ecc, ("corrected", "uncorrected")),
    ):
        for name in names:
            if (value := getattr(source, name)) is not None:
                setattr(uptime, name, value)
    if reading.recovery_action:
        uptime.wants_reset = reading.recovery_action in RESET_ACTIONS
    pending = dict.fromkeys(uptime.repairs_pending, True) | {**reading.repairs_pending}
    uptime.repairs_pending = [kind for kind, raised in pending.items() if raised]


def _changed(before: object, now: object) -> bool:
    return before is not None and now is not None and before != now


def _fell(before: int | None, now: int | None) -> bool:
    return before is not None and now is not None and now < before


SIGNAL = Signal(each_gpu=[reset], gauges=())
