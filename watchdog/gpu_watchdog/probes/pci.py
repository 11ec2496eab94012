"""Finds the accelerators on the PCI bus, of any vendor, with no help from their drivers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpu_watchdog.model.snapshot import Gpu, GpuReading
from gpu_watchdog.probes.sysfs import read_bytes, read_link, read_number, read_text

_VGA, _3D, _DISPLAY, _ACCELERATOR, _COPROCESSOR = 0x0300, 0x0302, 0x0380, 0x1200, 0x0B40
_CLASSES = (_VGA, _3D, _DISPLAY, _ACCELERATOR, _COPROCESSOR)
_INTEL, _AMD, _AMD_CHIPSET = 0x8086, 0x1002, 0x1022


class _Vendor(NamedTuple):
    name: str
    title: str
    resource: str | None
    classes: tuple[int, ...] = _CLASSES
    devices: range = range(0x10000)


# The classes matter: these vendors also make switches, audio functions, BMC graphics and chipsets.
_VENDORS = {
    0x10DE: _Vendor("nvidia", "NVIDIA", "nvidia.com/gpu", (_VGA, _3D)),
    _AMD: _Vendor("amd", "AMD", "amd.com/gpu", (_VGA, _DISPLAY, _ACCELERATOR)),
    _AMD_CHIPSET: _Vendor("amd", "AMD", None, ()),
    _INTEL: _Vendor("intel", "Intel", "gpu.intel.com/i915", (_VGA, _DISPLAY)),
    0x1DA3: _Vendor("habana", "Intel Gaudi", "habana.ai/gaudi"),
    # A Kunpeng processor's own engines, such as the one for compression, have the same class and lower ids.
    0x19E5: _Vendor("huawei", "Huawei Ascend", "huawei.com/Ascend910", (_ACCELERATOR,), range(0xD000, 0xE000)),
    # FPGAs leave the bus whenever they are programmed.
    0x10EE: _Vendor("xilinx", "Xilinx", None, devices=range(0)),
    0xCABC: _Vendor("cambricon", "Cambricon", "cambricon.com/mlu"),
    0x1D94: _Vendor("hygon", "Hygon", "hygon.com/dcu", (_COPROCESSOR, _ACCELERATOR, _DISPLAY)),
    0x1ED5: _Vendor("mthreads", "Moore Threads", "mthreads.com/vgpu"),
    0x9999: _Vendor("metax", "MetaX", "metax-tech.com/gpu"),
    0x1E36: _Vendor("enflame", "Enflame", "enflame.com/gcu"),
    0x1E3E: _Vendor("iluvatar", "Iluvatar", "iluvatar.ai/gpu"),
}
_MODELS = {
    "1da3:1020": "Intel Gaudi2",
    "1da3:1060": "Intel Gaudi3",
    "1da3:1063": "Intel Gaudi3",
    "19e5:d802": "Huawei Ascend 910B",
    "cabc:0270": "Cambricon MLU270",
    "cabc:0370": "Cambricon MLU370",
}
_SERVER_CONSOLES = ("1002:515e", "1002:4752")  # ES1000 and Rage XL
_BRIDGE = re.compile(r"/[^/:]*:[^/:]*:[^/:]*(?=/)")
_WIDTHS = (1, 2, 4, 8, 12, 16, 32)


@dataclass(frozen=True)
class PciDevice:
    pci: str
    path: Path
    vendor: str
    sku: str
    """Its name if known, else its vendor and ids: `AMD 1002:74a1`."""
    resource: str | None
    driver: str | None
    binding: int | None
    """Changes each time that a driver starts the device."""
    for_display: bool
    bridges: tuple[str, ...]
    """From the root port down."""
    answers: bool
    """False if its configuration space reads as all ones, as it does off the bus, and for a moment in a reset."""
    asleep: bool
    """Powered down while idle. It is not read, because that would wake it."""
    width: int | None
    max_width: int | None
    """The most that both the card and its slot can do."""
    speed: str | None

    @property
    def passed_through(self) -> bool:
        """Given to a virtual machine: the host's driver does not see it, and it is neither lost nor ours to watch."""
        return passes_through(self.driver)

    def reading(self) -> GpuReading:
        """What is known from the bus alone."""
        return GpuReading(
            gpu=Gpu(pci=self.pci, vendor=self.vendor, sku=self.sku),
            lost=None if self.answers else "not answering on the PCI bus",
            resource=self.resource,
            pcie_width=self.width,
            pcie_max_width=self.max_width,
            pcie_speed=self.speed,
        )


def scan(host_root: Path) -> list[PciDevice] | None:
    """The accelerators in order of address; None if the bus cannot be listed, which says nothing about them."""
    try:
        addresses = sorted(os.listdir(bus := host_root / "sys/bus/pci/devices"))  # noqa: PTH208
    except OSError:
        return None
    # A server has hundreds of devices, and making a Path costs more than reading a file.
    classes = ((pci, (read_number(f"{bus}/{pci}/class", 16) or 0) >> 8) for pci in addresses)
    return [device for pci, kind in classes if kind in _CLASSES and (device := _accelerator(bus / pci, kind))]


def passes_through(driver: str | None) -> bool:
    return driver is not None and ("vfio" in driver or driver in ("pci-stub", "pciback"))


def link_width(device: Path | str) -> int | None:
    return _width(f"{device}/current_link_width")


def is_other_device(name: str) -> bool:
    """Whether a name that ends in PCI ids, such as `19e5:a250`, is of a device that only has an accelerator's class."""
    if not (ids := re.search(r"\b([0-9a-f]{4}):([0-9a-f]{4})$", name)):
        return False
    vendor = _VENDORS.get(int(ids[1], 16))
    return ids[0] in _SERVER_CONSOLES or (vendor is not None and int(ids[2], 16) not in vendor.devices)


def _accelerator(link: Path, device_class: int) -> PciDevice | None:
    if (vendor_id := read_number(f"{link}/vendor", 16)) is None:
        return None
    # Of a vendor that we do not know, a display chip is most likely the BMC's.
    vendor = _VENDORS.get(vendor_id) or _Vendor(f"{vendor_id:04x}", "Accelerator", None, (_ACCELERATOR,))
    ids = f"{vendor_id:04x}:{read_number(link / 'device', 16) or 0:04x}"
    if device_class not in vendor.classes or is_other_device(ids) or read_link(f"{link}/physfn"):
        return None
    if device_class != _ACCELERATOR and _is_integrated(link, vendor_id):
        return None
    try:
        path = link.resolve(strict=True)
    except OSError:
        # It has left the bus since the listing.
        return None
    bridges = [str(path)[: found.end()] for found in _BRIDGE.finditer(str(path))]
    asleep = read_text(f"{path}/power/runtime_status") == "suspended"
    answers = asleep or _answers(path)
    width, max_width = _link_widths([*bridges, str(path)], vendor_id) if answers and not asleep else (None, None)
    driver, binding = _driver(path)
    return PciDevice(
        pci=link.name,
        path=path,
        vendor=vendor.name,
        sku=_MODELS.get(ids, f"{vendor.title} {ids}"),
        resource="gpu.intel.com/xe" if driver == "xe" else vendor.resource,
        driver=driver,
        binding=binding,
        for_display=device_class == _VGA,
        bridges=tuple(bridge.rpartition("/")[2] for bridge in bridges),
        answers=answers,
        asleep=asleep,
        width=width,
        max_width=max_width,
        speed=read_text(f"{path}/current_link_speed") if width else None,
    )


def _is_integrated(link: Path, vendor_id: int) -> bool:
    """Intel's has a fixed address. AMD's shares its slot with the processor's own functions, such as USB."""
    if vendor_id == _AMD:
        others = (link.with_suffix(f".{function}") for function in range(1, 8))
        return any(read_number(f"{other}/vendor", 16) == _AMD_CHIPSET for other in others)
    return vendor_id == _INTEL and link.name == "0000:00:02.0"


def _answers(path: Path) -> bool:
    """In a virtual machine the host fills in the vendor's id, but the status register is the device's own."""
    config = read_bytes(f"{path}/config", 8) or b""
    return b"\xff\xff" not in (config[:2], config[6:])


def _driver(path: Path) -> tuple[str | None, int | None]:
    """Its name, and the inode of an entry that the kernel makes anew when the driver starts the device."""
    try:
        name = read_link(f"{path}/driver")
        # NVIDIA's driver stays bound through a reset, but gives up the GPU's interrupts (`nv_shutdown_adapter`).
        entry = "msi_irqs" if name == "nvidia" and os.access(f"{path}/msi_irqs", os.F_OK) else "driver"
        return name, os.lstat(f"{path}/{entry}").st_ino if name else None
    except OSError:
        return None, None


def _link_widths(chain: list[str], vendor_id: int) -> tuple[int | None, int | None]:
    # AMD's and Intel's cards carry a switch of their own. The link through the slot is the one above it.
    own_switch = len(chain) > 3 and all(read_number(f"{port}/vendor", 16) == vendor_id for port in chain[-3:-1])
    *above, card = chain[:-2] if own_switch and vendor_id in (_AMD, _INTEL) else chain
    card_most, slot_most = _width(f"{card}/max_link_width"), _width(f"{above[-1]}/max_link_width") if above else None
    return link_width(card), min(card_most, slot_most or card_most) if card_most else None


def _width(path: Path | str) -> int | None:
    width = read_number(path)
    return width if width in _WIDTHS else None
