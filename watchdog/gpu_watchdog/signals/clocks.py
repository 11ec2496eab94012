"""The slow GPU: one that is well behind its equally busy siblings."""

from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.signals.base import Signal


class ClockLagging(EventData):
    """A busy GPU's clock stays well below those of its equally busy siblings."""

    type = "clock.lagging"
    cleared_by = ("clock.recovered", "device.removed")
    says = "runs at {clock_mhz:,} MHz, and its siblings at {siblings_mhz:,}"
    clock_mhz: int
    siblings_mhz: int


class ClockRecovered(EventData):
    """A GPU's clock is level with its siblings' again."""

    type = "clock.recovered"
    says = "keeps up with its siblings again"


SIGNAL = Signal(gauges=())
