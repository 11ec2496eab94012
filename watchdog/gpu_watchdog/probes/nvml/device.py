"""Reads one GPU: a few calls at every poll, and the rest at a slower pace."""

from typing import Any

import pynvml

from gpu_watchdog.probes.nvml import topics
from gpu_watchdog.probes.nvml.calls import UNKNOWN, Calls, LostError
from gpu_watchdog.probes.nvml.topics import Fields

SLOW_EVERY, RARE_EVERY = 5, 30
# In points of utilisation.
_MORE_LOAD = 20

# For each count, its field and the arguments of the call that gives the same.
_ECC = {
    "corrected": (3, 0, 0),
    "uncorrected": (4, 1, 0),
    "lifetime_corrected": (5, 0, 1),
    "lifetime_uncorrected": (6, 1, 1),
}
_MEMORY_CELSIUS, _RECOVERY = 82, 230
_EVERY_POLL = [3, 4, 5, 6, _MEMORY_CELSIUS, _RECOVERY]
_THRESHOLDS = {"shutdown": 0, "slowdown": 1, "memory": 2, "maximum": 3}
_T_LIMITS = {193: "shutdown", 194: "slowdown", 196: "maximum"}
_SLOWDOWNS = {0x20: "software_thermal", 0x40: "hardware_thermal", 0x80: "power_brake"}
_THERMAL, _HARDWARE, _HARDWARE_WITH_CAUSE = 0x60, 0x8, 0xC0
_RECOVERIES = {
    0: "none",
    1: "reset_gpu",
    2: "reboot_node",
    3: "drain_p2p",
    4: "drain_and_reset",
    5: "recover_imex",
    6: "reset_bus",
    7: "reboot_system",
}


class Device:
    def __init__(self, handle: Any, uuid: str | None) -> None:
        self.calls = calls = Calls(handle)
        pci = calls.get("PciInfo")
        if not pci and (calls.error == UNKNOWN or not uuid):
            raise LostError("unknown_error")
        address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        self.gpu: Fields = {"uuid": uuid, "pci": address, "vendor": "nvidia"}
        self.stale = True
        """Set this to have everything read at the next poll."""
        self._slow: Fields = {}
        self._limits: dict[str, int] = {}
        self._offsets: dict[str, int] = {}
        self._no_headroom_at: int | None = None
        self._links = 0
        self._link_errors: dict[tuple[int, int], int] = {}
        self._used: int | None = None
        self._load_at_clock = 0

    def read(self, index: int, poll: int) -> Fields:
        """GPUs take turns at the slow calls, by `index`, so that no poll is much longer than the others."""
        calls, rare = self.calls, self.stale or (poll + index) % RARE_EVERY == 0
        if rare:
            self._read_constants()
        core, errors = calls.first(("TemperatureV", "Temperature"), 0), [calls.error]
        reasons = calls.first(("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"))
        errors.append(calls.error)
        memory = calls.get("MemoryInfo", pynvml.nvmlMemory_v2) or calls.get("MemoryInfo")
        if {*errors, calls.error} == {UNKNOWN}:
            raise LostError("unknown_error")
        utilization, fields, used = calls.get("UtilizationRates"), calls.fields(_EVERY_POLL), memory and memory.used
        slow = rare or (poll + index) % SLOW_EVERY == 0
        if slow:
            self._slow |= topics.repairs(calls) | topics.pcie(calls) | topics.fabric(calls)
            self._slow |= topics.nvlinks(calls, self._links)
        elif self._slow["pcie_width"] != self._slow["pcie_max_width"]:
            # A width from an idle moment must not be judged against the load of a later one.
            self._slow |= topics.pcie(calls)
        if rare:
            self._slow |= topics.nvlink_errors(calls, list(self._slow["nvlinks"]), self._link_errors)
            self._slow |= topics.energy(calls) | topics.switch_links(calls) | topics.power_limit(calls)
        # A clock from a pause between steps must not be judged against the load of the next step.
        load = utilization.gpu if utilization else 0
        if slow or load > self._load_at_clock + _MORE_LOAD:
            self._slow |= topics.clocks(calls, reasons)
            self._load_at_clock = load
        # A process that comes or goes changes the memory in use, and a short job's fault should name it too.
        if slow or used != self._used:
            self._slow |= topics.usage(calls)
        self.stale, self._used = False, used
        return self._slow | {
            "gpu": self.gpu | {"index": index},
            "memory_bytes": memory and memory.total,
            "memory_used_bytes": used,
            "utilization_percent": utilization and utilization.gpu,
            "temperatures": self._temperatures(core, fields.get(_MEMORY_CELSIUS), reasons or 0),
            "slowdowns": None if reasons is None else _slowdowns(reasons),
            "ecc": {
                name: fields[field] if field in fields else calls.get("TotalEccErrors", *args)
                for name, (field, *args) in _ECC.items()
            },
            "recovery_action": _RECOVERIES.get(fields[_RECOVERY], "unknown") if _RECOVERY in fields else None,
        }

    def _read_constants(self) -> None:
        """Read again now and then, so that one failed call does not leave a gap for good."""
        calls = self.calls
        for name, call in (("sku", "Name"), ("serial", "Serial")):
            self.gpu[name] = self.gpu.get(name) or calls.get(call)
        self._slow["vbios_version"] = calls.get("VbiosVersion")
        for name, kind in _THRESHOLDS.items():
            if 40 <= (limit := calls.get("TemperatureThreshold", kind) or 0) <= 150:
                self._limits[name] = limit
        offsets = calls.fields(list(_T_LIMITS))
        self._offsets |= {_T_LIMITS[field]: offset for field, offset in offsets.items() if abs(offset) <= 50}
        self._links = max(self._links, topics.link_count(calls))

    def _temperatures(self, core: int | None, memory: int | None, reasons: int) -> Fields:
        found: Fields = {}
        if core is not None and core < 200:
            limits = {name: limit for name, limit in self._limits.items() if name != "memory"}
            if "slowdown" not in limits:
                limits |= self._t_limits(core, reasons)
            found["core"] = {"celsius": core} | limits
        if memory and memory < 200:
            found["memory"] = {"celsius": memory, "maximum": self._limits.get("memory")}
        return found

    def _t_limits(self, core: int, reasons: int) -> dict[str, int]:
        """T.Limit fields are offsets on a scale of headroom, not temperatures. This turns them into degrees."""
        margin = self.calls.get("MarginTemperature")
        # Some GPUs give no headroom when they are cool, so that counts only while the clocks are cut for heat.
        if margin is not None and (margin > 0 or reasons & _THERMAL) and 40 <= core + margin <= 150:
            self._no_headroom_at = core + margin
        if self._no_headroom_at is None:
            return {}
        return {name: self._no_headroom_at - offset for name, offset in ({"maximum": 0} | self._offsets).items()}


def _slowdowns(reasons: int) -> list[str]:
    causes = [cause for bit, cause in _SLOWDOWNS.items() if reasons & bit]
    return [*causes, "hardware"] if reasons & _HARDWARE and not reasons & _HARDWARE_WITH_CAUSE else causes
