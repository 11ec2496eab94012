"""Temperatures against their thresholds, and the slowdowns that heat and power cause."""

import math
from collections.abc import Iterator
from typing import Literal

from gpu_watchdog.config.agent import Thresholds
from gpu_watchdog.model.events.base import EventData, Priority, Sign
from gpu_watchdog.model.snapshot import GpuReading, Sensor, Slowdown, Temperature
from gpu_watchdog.signals.base import GpuPoll, Metric, Signal

Level = Literal["warning", "critical"]

HYSTERESIS = 5
# A healthy GPU may work for days just under its critical temperature, so staying there for this many polls, or as many
# seconds if that is sooner, is a recovery too.
POLLS_TO_COOL = 30
WARNING_GAP = 5
CRITICAL_WITHOUT_LIMITS = 100
# The driver gives a sample: one bit shows briefly at any change of clocks, and the others come and go at the limit.
POLLS_TO_SLOW, POLLS_TO_SPEED_UP = 3, 30


_SLOWDOWNS: dict[Slowdown, str] = {
    "software_thermal": "the driver, because of heat",
    "hardware_thermal": "its hardware, because of heat",
    "power_brake": "the power brake",
    "hardware": "its hardware",
}


class _Temperature(EventData):
    sensor: Sensor
    level: Level
    celsius: int | float
    threshold: int | float

    def importance(self) -> Priority:
        return Priority.ROUTINE if self.level == "warning" else super().importance()


class TemperatureCrossed(_Temperature):
    """A sensor reached a threshold."""

    type = "temperature.crossed"
    shows = Sign("heat", "cause", "inspect")
    cleared_by = ("temperature.recovered", "device.removed")
    says = "is hot: {sensor} at {celsius:g} °C, {level} from {threshold:g} °C"
    advises = "Check the node's fans, airflow or coolant."


class TemperatureRecovered(_Temperature):
    """A sensor fell clearly below a threshold that it had reached, or has stayed below the critical one."""

    type = "temperature.recovered"
    says = "has cooled: {sensor} at {celsius:g} °C, no longer {level}"
    ends_when = "the GPU has cooled"


class SlowdownStarted(EventData):
    """A GPU's clocks are held down by heat or the power brake. The ordinary power cap does not count."""

    type = "slowdown.started"
    cleared_by = ("slowdown.ended", "device.removed")
    cause: Slowdown

    def summary(self) -> str:
        return f"is slowed by {_SLOWDOWNS.get(self.cause, self.cause)}"

    def sign(self) -> Sign:
        return (
            Sign("heat", "symptom", "inspect") if self.cause.endswith("thermal") else Sign("power", "cause", "inspect")
        )

    def next_step(self) -> str:
        if self.cause.endswith("thermal"):
            return "Check the node's fans, airflow or coolant."
        return "Check the node's power supplies and the GPU's power cables."


class SlowdownEnded(EventData):
    """A slowdown has not recurred for a while."""

    type = "slowdown.ended"
    ends_when = "the GPU runs at full speed again"
    cause: Slowdown

    def summary(self) -> str:
        return f"is no longer slowed by {_SLOWDOWNS.get(self.cause, self.cause)}"


def thresholds(sensor: Temperature, override: Thresholds | None) -> dict[Level, float]:
    warning, critical = (override.warning, override.critical) if override else (None, None)
    own = sensor.slowdown or sensor.maximum or (sensor.shutdown and sensor.shutdown - WARNING_GAP)
    critical = critical or own or CRITICAL_WITHOUT_LIMITS
    critical = min(critical, sensor.slowdown or critical)
    warning = warning or min(critical - WARNING_GAP, sensor.maximum or critical)
    return {"warning": min(warning, critical), "critical": critical}


def temperatures(poll: GpuPoll) -> Iterator[EventData]:
    for name, sensor in poll.reading.temperatures.items():
        for level, threshold in thresholds(sensor, poll.settings.thresholds(poll.slot.gpu.sku, name)).items():
            if sensor.celsius < threshold and not (poll.state.conditions or poll.slot.doubts):
                continue
            cause = poll.state.conditions.get(key := poll.key("temperature", name, level))
            if cause and not (sensor.slowdown or sensor.maximum or sensor.shutdown):
                # A limit that cannot be read just now has not gone up.
                threshold = min(threshold, cause.data["threshold"])
            cooled = sensor.celsius <= threshold - HYSTERESIS
            hot = sensor.celsius >= threshold or (cause is not None and level == "warning" and not cooled)
            polls = 1 if cooled else min(POLLS_TO_COOL, math.ceil(POLLS_TO_COOL / poll.settings.interval))
            if poll.flips(key, hot, to_clear=polls):
                event, celsius = TemperatureCrossed if hot else TemperatureRecovered, _plain(sensor.celsius)
                yield event(**poll.about(key), sensor=name, level=level, celsius=celsius, threshold=_plain(threshold))


def slowdowns(poll: GpuPoll) -> Iterator[EventData]:
    if poll.reading.slowdowns is None:
        return
    for cause in _SLOWDOWNS:
        key, slowed = poll.key("slowdown", cause), cause in poll.reading.slowdowns
        if cause == "hardware" and not poll.debounce:
            continue
        if poll.flips(key, slowed, POLLS_TO_SLOW, POLLS_TO_SPEED_UP):
            yield (SlowdownStarted if slowed else SlowdownEnded)(**poll.about(key), cause=cause)


def _plain(degrees: float) -> float:
    """91 rather than 91.0 in messages."""
    return int(degrees) if degrees == int(degrees) else round(degrees, 1)


def _by_sensor(gpu: GpuReading) -> list[tuple[str, float]]:
    return [(name, sensor.celsius) for name, sensor in gpu.temperatures.items()]


SIGNAL = Signal(
    each_gpu=[temperatures, slowdowns],
    metrics=[Metric("temperature_celsius", "The temperature at a sensor.", _by_sensor, ("sensor",))],
    gauges=["temperatures"],
)
