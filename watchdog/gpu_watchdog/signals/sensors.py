"""Fans and power supplies, as the node's BMC reports them. A bay that has always been empty raises nothing."""

from collections.abc import Iterator

from pydantic import Field

from gpu_watchdog.model.events.base import EventData, Sign
from gpu_watchdog.model.snapshot import ComponentReading
from gpu_watchdog.signals.base import Metric, PartPoll, Signal, TopicPoll

FAN, SUPPLY = "fan", "power supply"
_READINGS = 2
"""In a row, to raise a condition or to clear it."""
_GONE = 24 * 60
"""After a day of readings without it, a part is no longer expected."""

REASONS = {
    "too_slow": "has failed: it turns too slowly, or not at all",
    "failure": "has failed",
    "input_lost": "has lost its input power",
    "misconfigured": "does not match the machine or the other supplies",
    "removed": "has been removed",
    "redundancy_lost": "reports that redundancy is lost",
    "predicted": "is predicted to fail",
}
"""The worst first."""
_ADVICE = {
    "input_lost": "Check its power cord, and the outlet and breaker that feed it.",
    "misconfigured": "Fit a supply of the same model as the others.",
    "removed": "Put it back, or reseat it. If it was taken out for good, this ends after a day.",
    "redundancy_lost": "Find the part that has failed or is missing, with ipmitool sdr elist.",
}


class BmcSensor(ComponentReading):
    reason: str | None = Field(None, description="A key of REASONS")
    rpm: float | None = None
    present: bool = Field(False, description="It says that its part is there")
    blank: bool = Field(False, description="It has no state: an empty bay, or a sensor that shows only faults")
    may_be_empty: bool = Field(False, description="An empty bay would explain `reason`")
    gone: bool = Field(False, description="The BMC answers, but has no reading of it")
    listed: bool = True


class SensorFailed(EventData):
    """The BMC reports that a fan or a power supply has failed."""

    type = "sensor.failed"
    cleared_by = ("sensor.recovered",)
    reason: str = Field(description=f"One of {', '.join(REASONS)}")

    @property
    def _kind(self) -> str:
        return getattr(self.component, "kind", "part")

    def summary(self) -> str:
        return REASONS.get(self.reason, f"has failed: {self.reason}")

    def next_step(self) -> str:
        return _ADVICE.get(self.reason, f"Replace the {self._kind}.")

    def sign(self) -> Sign:
        if self.reason == "predicted":
            return Sign(f"failing {self._kind}", "symptom", "inspect")
        return Sign(self._kind, "symptom" if self.reason == "redundancy_lost" else "cause", "inspect")

    def explains(self) -> tuple[str, ...]:
        return () if self.reason == "predicted" else ("heat",) if self._kind == FAN else ("power",)


class SensorRecovered(EventData):
    """A fan or a power supply works again, or is no longer expected."""

    type = "sensor.recovered"
    ends_when = "the part works again"
    retired: bool = Field(False, description="It has been absent for a day")

    def summary(self) -> str:
        return "is no longer expected" if self.retired else "works again"


def sensors(poll: TopicPoll) -> Iterator[EventData]:
    parts, given_up = poll.topic.parts, set()
    for sensor in poll.readings:
        if sensor.component.slot in parts or sensor.working or (sensor.reason and not sensor.may_be_empty):
            part = poll.watch(sensor.component)
            yield from _judge(part, sensor)
            # A dead part may give no reading, so that ends no fault.
            is_gone = (sensor.gone and not (sensor.listed and _open(part))) or sensor.reason == "removed"
            if (
                poll.debounce
                and (is_gone or sensor.working is not None)
                and part.flips(part.key("gone"), is_gone, _GONE)
            ):
                given_up.add(sensor.component.kind)
                yield from _forget(poll, part)
            elif sensor.blank and sensor.working and not _open(part):
                del parts[sensor.component.slot]
    # What only the empty bay explains, such as lost redundancy, ends with it.
    for sensor in poll.readings:
        component = sensor.component
        if (
            component.kind in given_up
            and component.slot in parts
            and sensor.may_be_empty
            and sensor.reason != "removed"
        ):
            yield from _forget(poll, poll.watch(component))


def _judge(poll: PartPoll, sensor: BmcSensor) -> Iterator[EventData]:
    if sensor.present:
        poll.slot.best["present"] = 1
    if sensor.blank:
        # Only its past tells what that means.
        sensor.working = "present" not in poll.slot.best
        sensor.reason, sensor.state = (None, "works") if sensor.working else ("removed", REASONS["removed"])
    if sensor.working is None:
        return
    # A prediction has its own condition, so that the failure is told when it comes. Both last until the part works.
    failed, predicted = poll.key("failed"), poll.key("predicted")
    now = predicted if sensor.reason == "predicted" and failed not in poll.state.conditions else failed
    for key in (failed, predicted):
        is_open = key in poll.state.conditions
        if poll.flips(key, not sensor.working and (is_open or key == now), _READINGS, _READINGS):
            yield SensorFailed(**poll.about(key), reason=sensor.reason) if sensor.reason else _recovered(poll, key)


def _open(poll: PartPoll) -> list[str]:
    return [key for key in (poll.key("failed"), poll.key("predicted")) if key in poll.state.conditions]


def _recovered(poll: PartPoll, key: str, retired: bool = False) -> SensorRecovered:
    return SensorRecovered(**poll.about(key), retired=retired)


def _forget(topic: TopicPoll, poll: PartPoll) -> Iterator[EventData]:
    yield from (_recovered(poll, key, retired=True) for key in _open(poll))
    del topic.topic.parts[poll.slot.component.slot]


SIGNAL = Signal(
    components=sensors,
    metrics=[
        Metric("sensor_ok", "1 if the fan or power supply works.", lambda sensor: sensor.working),
        Metric("fan_speed_rpm", "The fan's revolutions per minute.", lambda sensor: sensor.rpm),
    ],
    gauges=(),
)
