"""A busy GPU against its equally busy siblings: one that is far slower, and one that is far hotter at the same power.

Neither a clock nor a temperature says much alone, since both follow the job. The margins are wide, because they are
reasoned and not measured.
"""

from collections.abc import Iterator
from statistics import median_high
from typing import Any, Literal

from pydantic import Field

from gpu_watchdog.model.events.base import Blame, EventData, Sign
from gpu_watchdog.model.snapshot import ClockReason, GpuReading, Snapshot
from gpu_watchdog.signals.base import GpuPoll, Metric, Signal
from gpu_watchdog.signals.state import Streak

Reason = ClockReason | Literal["power_limit", "unknown"]
Ending = Literal["measured", "reset", "reboot", "expired"]

BUSY_PERCENT, SAME_LOAD = 50, 20
POLLS_TO_RAISE, POLLS_TO_CLEAR = 60, 30
# A poll that disagrees takes back this many, so one odd sample hides nothing and what comes and goes raises nothing.
SETBACK = 4
EXPIRY = 24 * 3600.0

# Shares of the siblings' clock. A heavy job may take a card down to its base clock, which on a T4 is 37% of its boost.
LAGGING, LEVEL, BELOW_ANY_JOB = 0.75, 0.85, 1 / 3
# Shares of the siblings' power.
HEAVY_JOB, SAME_POWER = 0.8, 0.15
# Degrees above the siblings. The two rows of a healthy board are 15 apart even at idle.
HOTTER, HOTTER_THAN_OTHER_ROW, AS_COOL = 20, 30, 15

_REASONS: dict[Reason, str] = {
    "power_brake": "the power brake is on",
    "hardware_thermal": "its hardware slows it because of heat",
    "software_thermal": "the driver slows it because of heat",
    "hardware": "its hardware slows it",
    "power_cap": "the driver holds it back to save power",
    "power_limit": "its power limit is set lower than theirs",
    "clock_setting": "its clock is set that way",
    "sync_boost": "it is set to follow the slowest GPU of its sync boost group",
    "board_limit": "the driver holds it within the board's limits",
    "reliability": "the driver holds it back for reliability",
    "idle": "the driver takes it for idle",
    "none": "the driver gives no reason",
}
_HEAT: tuple[Reason, ...] = ("hardware_thermal", "software_thermal")
_POWER: tuple[Reason, ...] = ("power_brake", "hardware")
_SETTINGS: tuple[Reason, ...] = ("power_limit", "clock_setting", "sync_boost")
_FOLLOW_THE_JOB: tuple[Reason, ...] = ("power_cap", "board_limit", "reliability", "unknown")
_UNMEASURED: dict[Ending, str] = {
    "reset": "it was reset",
    "reboot": "the node was rebooted",
    "expired": "that has not shown for a day",
}


class ClockLagging(EventData):
    """A busy GPU's clock stays well below those of its equally busy siblings."""

    type = "clock.lagging"
    cleared_by = ("clock.recovered", "device.removed")
    clock_mhz: int
    siblings_mhz: int
    reason: Reason = Field("unknown", description="The driver's; or `power_limit`, for a limit below the siblings'")
    configured: bool = Field(False, description="The reason is a setting, which someone may have chosen")

    def summary(self) -> str:
        why = f": {_REASONS[self.reason]}" if self.reason in _REASONS else ""
        return f"runs at {self.clock_mhz:,} MHz, and its siblings at {self.siblings_mhz:,}{why}"

    def sign(self) -> Sign:
        if self.reason in (*_HEAT, *_POWER):
            return Sign("heat" if self.reason in _HEAT else "power", "symptom", "inspect")
        return Sign("clock setting") if self.configured else Sign("slow GPU", "symptom")

    def blame(self) -> Blame:
        return "slowness"

    def next_step(self) -> str:
        if self.reason in _HEAT:
            return "Check the node's fans, airflow or coolant."
        if self.reason in _POWER:
            return "Check the node's power supplies and the GPU's power cables."
        if self.configured:
            return "If nobody meant that, give the GPU the same clock settings and power limit as its siblings."
        return "Check that nobody has locked its clocks. Then reset the GPU, and if it stays slow, check its power."


class _Ended(EventData):
    ending: Ending = Field("measured", description="Only `measured` is evidence of health")


class ClockRecovered(_Ended):
    """A GPU's clock is level with its siblings' again, or what was known of it is out of date."""

    type = "clock.recovered"
    ends_when = "the GPU keeps up with its siblings again"

    def summary(self) -> str:
        why = _UNMEASURED.get(self.ending)
        return f"is no longer known to be slow: {why}" if why else "keeps up with its siblings again"


class TemperatureDiverged(EventData):
    """A busy GPU's core stays far hotter than those of its siblings that draw the same power."""

    type = "temperature.diverged"
    shows = Sign("heat", "cause", "inspect")
    cleared_by = ("temperature.converged", "device.removed")
    says = "runs at {celsius} °C, and its siblings at {siblings_celsius} °C, for the same power ({power_watts:,} W)"
    advises = "Check this GPU's heat sink or cold plate, and the fans, airflow or coolant that serve it."
    celsius: int
    siblings_celsius: int
    power_watts: int

    def blame(self) -> Blame:
        return "slowness"


class TemperatureConverged(_Ended):
    """A GPU is about as cool as its siblings again, or what was known of it is out of date."""

    type = "temperature.converged"
    ends_when = "the GPU is about as cool as its siblings again"

    def summary(self) -> str:
        why = _UNMEASURED.get(self.ending)
        return f"is no longer known to run hot: {why}" if why else "is about as cool as its siblings again"


def _load(gpu: GpuReading) -> int:
    """0 unless it is busy. Under MIG no figure says how much of the card is at work."""
    load = gpu.utilization_percent or 0
    return load if load >= BUSY_PERCENT and gpu.sharing != "mig" and not gpu.lost else 0


def _equally_busy(gpu: GpuReading, snapshot: Snapshot) -> list[GpuReading]:
    if not (load := _load(gpu)) or not (sku := gpu.gpu.sku):
        return []
    alike = (each for each in snapshot.gpus if each is not gpu and each.gpu.sku == sku)
    return [each for each in alike if (theirs := _load(each)) and abs(theirs - load) <= SAME_LOAD]


def _median(gpus: list[GpuReading], figure: str) -> int:
    """0 if none of them has it."""
    values: list[int] = [value for each in gpus if (value := getattr(each, figure))]
    return median_high(values or [0])


def _jobs(gpu: GpuReading) -> set[str | None]:
    return {owner.slurm_job or owner.pod_uid or owner.user for owner in gpu.owners or ()}


def _lag(gpu: GpuReading, siblings: list[GpuReading], reason: Reason) -> dict[str, Any] | None:
    """The fields of `clock.lagging`, if this poll shows it."""
    clock, theirs = gpu.clock_mhz, _median(siblings, "clock_mhz")
    if not clock or clock >= LAGGING * theirs:
        return None
    if reason == "power_cap" and 0 < (gpu.power_limit_watts or 0) < _median(siblings, "power_limit_watts"):
        reason = "power_limit"
    draws_less = 0 < (gpu.power_watts or 0) < HEAVY_JOB * _median(siblings, "power_watts")
    # With no reason from the driver, a lighter job cannot be told from a slow card.
    if reason == "unknown" and (jobs := _jobs(gpu)) and all(jobs.isdisjoint(_jobs(each)) for each in siblings):
        draws_less = False
    if reason in _FOLLOW_THE_JOB and not draws_less and clock >= BELOW_ANY_JOB * theirs:
        return None
    return {"clock_mhz": clock, "siblings_mhz": theirs, "reason": reason, "configured": reason in _SETTINGS}


def slow_gpus(snapshot: Snapshot) -> list[str]:
    """Those that lag in this one poll."""
    gpus = snapshot.gpus
    return [each.slot for each in gpus if _lag(each, _equally_busy(each, snapshot), each.clock_reason or "unknown")]


def compare(poll: GpuPoll) -> Iterator[EventData]:
    if poll.slot.streaks or poll.state.conditions or not _is_like_the_rest(poll.reading, poll.snapshot):
        siblings = _equally_busy(poll.reading, poll.snapshot)
        yield from _clock(poll, siblings)
        if poll.debounce:  # One poll cannot tell a hot card from siblings that are still warming up.
            yield from _heat(poll, siblings)


def _is_like_the_rest(gpu: GpuReading, snapshot: Snapshot) -> bool:
    """A short cut for nearly every poll: no card at all is far faster or cooler."""
    if not _load(gpu):
        return True
    fastest, core = (gpu.clock_mhz or 0) / LAGGING, gpu.temperatures.get("core")
    coolest = core.celsius - HOTTER if core else 0
    for each in snapshot.gpus:
        if (each.clock_mhz or 0) > fastest or ((core := each.temperatures.get("core")) and core.celsius <= coolest):
            return False
    return True


def _clock(poll: GpuPoll, siblings: list[GpuReading]) -> Iterator[EventData]:
    gpu, conditions, key = poll.reading, poll.state.conditions, poll.key("clock")
    # Slow cards must not vouch for each other.
    siblings = [each for each in siblings if each.clock_mhz and f"clock/{each.slot}" not in conditions]
    # The driver's reason is a sample, which comes and goes during a slowdown.
    slowdowns = (cause for cause in (*_HEAT, *_POWER) if conditions and poll.key("slowdown", cause) in conditions)
    lag = _lag(gpu, siblings, next(slowdowns, gpu.clock_reason or "unknown"))
    if not (cause := conditions.get(key)):
        if _opens(poll, key, bool(lag), bool(gpu.clock_mhz and siblings)) and lag:
            yield ClockLagging(**poll.about(key), **lag)
        return
    was, clock = cause.data, gpu.clock_mhz or 0
    # Siblings that have come down to its clock do not cure it, unless they were set to.
    rose = was.get("configured") or LEVEL * clock > was["clock_mhz"]
    level = bool(_load(gpu) and rose and clock >= LEVEL * (_median(siblings, "clock_mhz") or was["siblings_mhz"]))
    ending = "reset" if poll.slot.reset_at == poll.now else _ending(poll, key, bool(lag), level)
    if ending:
        poll.slot.streaks.pop(key, None)
        yield ClockRecovered(**poll.about(key), ending=ending)


def _heat(poll: GpuPoll, siblings: list[GpuReading]) -> Iterator[EventData]:
    core, watts, key = poll.reading.temperatures.get("core"), poll.reading.power_watts or 0, poll.key("hotter")
    alike = (each for each in siblings if each.power_watts and abs(each.power_watts - watts) <= SAME_POWER * watts)
    degrees = sorted(round(other.celsius) for each in alike if (other := each.temperatures.get("core")))
    ours = theirs = 0
    hot = cool = False
    if core and degrees:
        # Half the cards may be in a cooler row. Only the coolest beyond that half is sure to be in no better place.
        half = sum(each.gpu.sku == poll.reading.gpu.sku for each in poll.snapshot.gpus) // 2
        theirs, margin = (degrees[half], HOTTER) if len(degrees) > half else (degrees[-1], HOTTER_THAN_OTHER_ROW)
        ours = round(core.celsius)
        hot, cool = ours - theirs >= margin, ours - theirs <= AS_COOL
    if key not in poll.state.conditions:
        # It is an early warning, and adds nothing to one that has been given.
        warned = poll.key("temperature", "core", "warning") in poll.state.conditions
        if _opens(poll, key, hot and not warned, bool(theirs)):
            yield TemperatureDiverged(**poll.about(key), celsius=ours, siblings_celsius=theirs, power_watts=watts)
    elif ending := _ending(poll, key, hot, cool):
        del poll.slot.streaks[key]
        yield TemperatureConverged(**poll.about(key), ending=ending)


def _opens(poll: GpuPoll, key: str, faulty: bool, healthy: bool) -> bool:
    if not faulty and key not in poll.slot.streaks:
        return False
    streak = _count(poll, key, faulty, healthy)
    opens = streak.polls >= (POLLS_TO_RAISE if poll.debounce else 1)
    if opens or not streak.polls:
        del poll.slot.streaks[key]
    return opens


def _ending(poll: GpuPoll, key: str, faulty: bool, healthy: bool) -> Ending | None:
    """An idle GPU shows nothing, so its condition lasts until a reboot or the expiry."""
    streak = _count(poll, key, healthy and not faulty, faulty)
    if faulty:
        streak.seen_at = poll.now
    if streak.polls >= POLLS_TO_CLEAR:
        return "measured"
    if poll.state.conditions[key].bootid != poll.state.boot_id:
        return "reboot"
    return "expired" if abs(poll.now - streak.seen_at) >= EXPIRY else None


def _count(poll: GpuPoll, key: str, agrees: bool, disagrees: bool) -> Streak:
    """A poll that does neither, as between two training steps, leaves the count. A long run of them forgets it."""
    streak = poll.slot.streaks[key] = poll.slot.streaks.get(key) or Streak(seen_at=poll.now)
    streak.unknown = 0 if agrees or disagrees else streak.unknown + 1
    if agrees:
        streak.polls += 1
    elif disagrees:
        streak.polls = max(streak.polls - SETBACK, 0)
    elif streak.unknown >= POLLS_TO_RAISE:
        streak.polls = 0
    return streak


SIGNAL = Signal(
    each_gpu=[compare],
    metrics=[
        Metric("clock_hertz", "The clock of the compute cores.", lambda gpu: gpu.clock_mhz and gpu.clock_mhz * 1e6),
        Metric("power_watts", "The power that the GPU draws.", lambda gpu: gpu.power_watts),
        Metric("power_limit_watts", "The most that the GPU may draw.", lambda gpu: gpu.power_limit_watts),
    ],
    gauges=["temperatures", "utilization_percent", "clock_mhz", "clock_reason", "power_watts"],
)
