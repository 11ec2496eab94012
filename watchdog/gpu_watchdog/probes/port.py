"""The interface of a source of GPU readings, and a simulated one."""

from collections.abc import Collection
from typing import Protocol

from gpu_watchdog.model.snapshot import DriverProblem, GpuReading, Snapshot

FULL_READ = 5
"""A probe takes some readings in turns, such as the processes. So many polls in a row renew them."""


class Probe(Protocol):
    async def read(self) -> Snapshot:
        """One poll. It returns in bounded time, and reports a broken driver in the snapshot, not by raising."""

    async def close(self) -> None:
        """Release the driver. A later `read` opens it again."""


class SimulatedProbe:
    """Change `gpus` or `driver` to script a fault."""

    def __init__(self, gpus: list[GpuReading]) -> None:
        self.gpus = gpus
        self.driver: DriverProblem | None = None

    async def read(self) -> Snapshot:
        if self.driver:
            return Snapshot(driver=self.driver)
        return Snapshot(gpus=[reading.model_copy(deep=True) for reading in self.gpus])

    async def close(self) -> None:
        pass

    def reset(self, uuids: Collection[str]) -> None:
        """What a reset does to the readings of these GPUs. A lost one stays lost."""
        for reading in self.gpus:
            if reading.gpu.uuid in uuids:
                counts = reading.ecc
                counts.corrected, counts.uncorrected = counts.corrected and 0, counts.uncorrected and 0
                reading.repairs_pending = dict.fromkeys(reading.repairs_pending, False)
                reading.recovery_action = reading.recovery_action and "none"
