"""The demo's fleet, and what goes wrong in it."""

from collections.abc import Callable
from functools import partial

from gpu_watchdog.model.snapshot import EccCounts, Gpu, GpuReading, Owner, Temperature

Fleet = dict[str, list[GpuReading]]

_NODES = {
    "sim-h100-1": ("nvidia", "NVIDIA H100 80GB HBM3", 80, 8),
    "sim-h100-2": ("nvidia", "NVIDIA H100 80GB HBM3", 80, 8),
    "sim-v100-1": ("nvidia", "Tesla V100-SXM2-32GB", 32, 4),
    "sim-mi300-1": ("amd", "AMD Instinct MI300X", 192, 8),
}


def simulated_fleet() -> Fleet:
    return {node: simulated_gpus(node, *kind) for node, kind in _NODES.items()}


def simulated_gpus(node: str, vendor: str, sku: str, gibibytes: int, count: int) -> list[GpuReading]:
    return [
        GpuReading(
            gpu=Gpu(
                uuid=f"GPU-{node}-{index}",
                index=index,
                pci=f"0000:{0x18 + 0x10 * index:02x}:00.0",
                vendor=vendor,
                sku=sku,
            ),
            resource=f"{vendor}.com/gpu",
            sharing="whole",
            memory_bytes=gibibytes * 2**30,
            temperatures={"core": Temperature(celsius=45 + 2 * index, maximum=87, slowdown=89, shutdown=92)},
            ecc=EccCounts(corrected=0, uncorrected=0),
            owners=[Owner(pid=4000 + index, process="train")] if index < 2 else [],
        )
        for index in range(count)
    ]


def lose(reading: GpuReading, reason: str | None = "fell_off_bus") -> None:
    reading.lost = reason


def heat(reading: GpuReading, celsius: float) -> None:
    reading.temperatures["core"].celsius = celsius


def _corrupt(reading: GpuReading) -> None:
    reading.ecc.uncorrected, reading.owners = 2, []


# The caption, the node and its GPU, what happens to that, and the event which shows that the scene has played out.
SCENES: list[tuple[str, str, int, Callable[[GpuReading], None], str]] = [
    ("A GPU falls off the bus.", "sim-v100-1", 2, lose, "node.cordoned"),
    ("It comes back, and stays up.", "sim-v100-1", 2, partial(lose, reason=None), "node.released"),
    ("A fan fails: a warning, then a cordon.", "sim-h100-1", 3, partial(heat, celsius=91), "node.cordoned"),
    ("The fan is replaced.", "sim-h100-1", 3, partial(heat, celsius=58), "node.released"),
    ("A memory error. The watchdog resets that GPU, and returns the node.", "sim-h100-2", 1, _corrupt, "node.released"),
]
