"""Reads an AMD GPU through the files that its driver keeps in sysfs."""

import re
from pathlib import Path

from gpu_watchdog.model.snapshot import EccCounts, GpuReading, Sensor, Temperature
from gpu_watchdog.model.text import one_line
from gpu_watchdog.probes.pci import PciDevice
from gpu_watchdog.probes.sysfs import list_folder, read_number, read_text

# The junction is the hottest spot, and the one that the firmware throttles on.
_LABELS: dict[Sensor, tuple[str, ...]] = {"core": ("junction", "edge"), "memory": ("mem",)}


def read_amdgpu(device: PciDevice) -> GpuReading:
    """These files ask the GPU's firmware and can block, so call this off the event loop, with a deadline."""
    reading, path = device.reading(), device.path
    if not device.answers or device.asleep:
        return reading
    reading.gpu.uuid = _name(path / "unique_id")
    reading.gpu.serial = _name(path / "serial_number")
    reading.gpu.sku = _name(path / "product_name") or device.sku
    reading.vbios_version = _name(path / "vbios_version")
    reading.pcie_replays = read_number(path / "pcie_replay_count")
    # An MI300A uses the host's memory. Its driver gives a size of zero, and no use however busy it is.
    reading.memory_bytes = read_number(path / "mem_info_vram_total") or None
    reading.memory_used_bytes = read_number(path / "mem_info_vram_used") if reading.memory_bytes else None
    reading.utilization_percent = read_number(path / "gpu_busy_percent")
    if hwmon := next((f"{path}/hwmon/{name}" for name in list_folder(path / "hwmon")), None):
        reading.temperatures = _temperatures(hwmon)
        reading.clock_mhz = _millions(f"{hwmon}/freq1_input")
        # A card has one of these or both. An MI300 has no average.
        reading.power_watts = _millions(f"{hwmon}/power1_average") or _millions(f"{hwmon}/power1_input")
    # Only the memory controller: the other blocks count link errors too, and all of them reach the kernel log.
    counts = dict(re.findall(r"^(ue|ce): (\d{1,20})$", read_text(path / "ras/umc_err_count") or "", re.MULTILINE))
    corrected, uncorrected = (int(counts[kind]) if kind in counts else None for kind in ("ce", "ue"))
    reading.ecc = EccCounts(corrected=corrected, uncorrected=uncorrected)
    return reading


def _name(path: Path) -> str | None:
    """Cards that have no id or serial number give zeros."""
    text = read_text(path)
    return one_line(text, 100) if text and text.strip("0") else None


def _millions(path: str) -> int | None:
    """Hertz as MHz, or microwatts as watts. Firmware that does not measure it gives zero."""
    return round((read_number(path) or 0) / 1e6) or None


def _temperatures(hwmon: str) -> dict[Sensor, Temperature]:
    inputs = (name for name in reversed(list_folder(hwmon)) if name.startswith("temp") and name.endswith("_input"))
    stems = [f"{hwmon}/{name.removesuffix('_input')}" for name in inputs]
    by_label = {read_text(f"{stem}_label") or "edge": stem for stem in stems}
    found = {}
    for sensor, labels in _LABELS.items():
        stem = next((by_label[label] for label in labels if label in by_label), None)
        if stem and (celsius := _degrees(f"{stem}_input")) is not None:
            limits = {"slowdown": _degrees(f"{stem}_crit"), "shutdown": _degrees(f"{stem}_emergency")}
            found[sensor] = Temperature(celsius=celsius, **limits)
    return found


def _degrees(path: str) -> float | None:
    """A sensor or limit that is not set reads as zero, or as a figure that no chip survives."""
    millidegrees = read_number(path)
    return millidegrees / 1000 if millidegrees and 0 < millidegrees < 200_000 else None
