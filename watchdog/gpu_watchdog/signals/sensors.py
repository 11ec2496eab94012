"""Fans and power supplies, as the node's BMC reports them."""

from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.signals.base import Signal


class SensorFailed(EventData):
    """The BMC reports that a fan or a power supply has failed."""

    type = "sensor.failed"
    cleared_by = ("sensor.recovered",)
    says = "has failed: {reason}"
    reason: str

    def explains(self) -> tuple[str, ...]:
        return ("heat",) if getattr(self.component, "kind", None) == "fan" else ("power",)


class SensorRecovered(EventData):
    """A fan or a power supply works again."""

    type = "sensor.recovered"
    says = "works again"
    ends_when = "the part works again"


SIGNAL = Signal(gauges=())
