"""Reads one GPU: a few calls at every poll, and the rest at a slower pace."""

from gpu_watchdog.probes.nvml import topics
from gpu_watchdog.probes.nvml.calls import UNKNOWN, Calls, LostError
from gpu_watchdog.probes.nvml.topics import Fields

SLOW_EVERY, RARE_EVERY = 5, 30
# In points of utilisation.
_MORE_LOAD = 20

_ECC_NAMES = ("corrected", "uncorrected", "lifetime_corrected", "lifetime_uncorrected")
# For each of these counts, its field and the arguments of the call that gives the same.
_ECC = {3: (0, 0), 4: (1, 0), 5: (0, 1), 6: (1, 1)}
_REASONS = ("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
_MEMORY_CELSIUS, _RECOVERY = 82, 230
_EVERY_POLL = (*_ECC, _MEMORY_CELSIUS, _RECOVERY)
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
    def __init__(self, calls: Calls, uuid: str | None, driver_version: str | None) -> None:
        self.calls = calls
        pci = calls.get("PciInfo")
        if not pci and (calls.error == UNKNOWN or not uuid):
            raise LostError("unknown_error")
        address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        self.gpu: Fields = {"uuid": uuid, "pci": address, "vendor": "nvidia"}
        self.stale = True
        """Set this to have everything read at the next poll."""
        self._slow: Fields = {"driver_version": driver_version}
        self._limits: dict[str, int] = {}
        self._offsets = {"maximum": 0}
        self._no_headroom_at: int | None = None
        self._links = 0
        self._link_errors: dict[tuple[int, int], int] = {}
        self._used: int | None = None
        self._load_at_clock = 0
        self._answers: object = None
        self._reading: Fields = {}

    def read(self, index: int, poll: int) -> Fields:
        """GPUs take turns at the slow calls, by `index`, so that no poll is much longer than the others.

        If the driver's answers are the same as the last time, so is the result: do not edit it.
        """
        calls, rare = self.calls, self.stale or (poll + index) % RARE_EVERY == 0
        if rare:
            self._read_constants()
        sensor = calls.fill("TemperatureV", "c_nvmlTemperature_v1_t", "nvmlTemperature_v1")
        core, core_error = sensor.temperature if sensor else calls.number("Temperature", 0), calls.error
        reasons, reasons_error = calls.first(_REASONS), calls.error
        memory = calls.fill("MemoryInfo_v2", "c_nvmlMemory_v2_t", "nvmlMemory_v2")
        memory = memory or calls.fill("MemoryInfo", "c_nvmlMemory_t")
        if core_error == reasons_error == calls.error == UNKNOWN:
            raise LostError("unknown_error")
        total, used = (memory.total, memory.used) if memory else (None, None)
        rates, fields = calls.fill("UtilizationRates", "c_nvmlUtilization_t"), calls.fields(_EVERY_POLL)
        utilization = rates and rates.gpu
        self._read_slow(rare or (poll + index) % SLOW_EVERY == 0, rare, utilization or 0, reasons, used)
        ecc = [
            fields[field] if field in fields else calls.number("TotalEccErrors", *args) for field, args in _ECC.items()
        ]
        if core is not None and core < 200 and "slowdown" not in self._limits:
            self._read_headroom(core, reasons or 0)
        self.stale, self._used = False, used
        answers = index, core, reasons, total, used, utilization, fields, ecc, self._no_headroom_at, self._slow
        if rare or answers != self._answers:
            self._answers = answers
            self._reading = self._slow | {
                "gpu": self.gpu | {"index": index},
                "memory_bytes": total,
                "memory_used_bytes": used,
                "utilization_percent": utilization,
                "temperatures": self._temperatures(core, fields.get(_MEMORY_CELSIUS)),
                "slowdowns": None if reasons is None else _slowdowns(reasons),
                "ecc": dict(zip(_ECC_NAMES, ecc, strict=True)),
                "recovery_action": _RECOVERIES.get(fields[_RECOVERY], "unknown") if _RECOVERY in fields else None,
            }
        return self._reading

    def _read_slow(self, slow: bool, rare: bool, load: int, reasons: int | None, used: int | None) -> None:
        calls, new = self.calls, {}
        if slow:
            new = topics.repairs(calls) | topics.pcie(calls) | topics.fabric(calls) | topics.nvlinks(calls, self._links)
        elif self._slow["pcie_width"] != self._slow["pcie_max_width"]:
            # A width from an idle moment must not be judged against the load of a later one.
            new = topics.pcie(calls)
        if rare:
            new |= topics.nvlink_errors(calls, list(new["nvlinks"]), self._link_errors)
            new |= topics.energy(calls) | topics.switch_links(calls) | topics.power_limit(calls)
        # A clock from a pause between steps must not be judged against the load of the next step.
        if slow or load > self._load_at_clock + _MORE_LOAD:
            new |= topics.clocks(calls, reasons)
            self._load_at_clock = load
        # A process that comes or goes changes the memory in use, and a short job's fault should name it too.
        if slow or used != self._used:
            new |= topics.usage(calls)
        if new:
            self._slow = self._slow | new

    def _read_constants(self) -> None:
        """Read again now and then, so that one failed call does not leave a gap for good."""
        calls = self.calls
        for name, call in (("sku", "Name"), ("serial", "Serial")):
            self.gpu[name] = self.gpu.get(name) or calls.get(call)
        self._slow["vbios_version"] = calls.get("VbiosVersion")
        for name, kind in _THRESHOLDS.items():
            if 40 <= (limit := calls.get("TemperatureThreshold", kind) or 0) <= 150:
                self._limits[name] = limit
        offsets = calls.fields(tuple(_T_LIMITS))
        self._offsets |= {_T_LIMITS[field]: offset for field, offset in offsets.items() if abs(offset) <= 50}
        self._links = max(self._links, topics.link_count(calls))

    def _read_headroom(self, core: int, reasons: int) -> None:
        found = self.calls.fill("MarginTemperature", "c_nvmlMarginTemperature_v1_t", "nvmlMarginTemperature_v1")
        margin = found and found.marginTemperature
        # Some GPUs give no headroom when they are cool, so that counts only while the clocks are cut for heat.
        if margin is not None and (margin > 0 or reasons & _THERMAL) and 40 <= core + margin <= 150:
            self._no_headroom_at = core + margin

    def _temperatures(self, core: int | None, memory: int | None) -> Fields:
        found: Fields = {}
        if core is not None and core < 200:
            limits = {name: limit for name, limit in self._limits.items() if name != "memory"}
            if "slowdown" not in limits and self._no_headroom_at is not None:
                # T.Limit fields are offsets on a scale of headroom, not temperatures.
                limits |= {name: self._no_headroom_at - offset for name, offset in self._offsets.items()}
            found["core"] = {"celsius": core} | limits
        if memory and memory < 200:
            found["memory"] = {"celsius": memory, "maximum": self._limits.get("memory")}
        return found


def _slowdowns(reasons: int) -> list[str]:
    causes = [cause for bit, cause in _SLOWDOWNS.items() if reasons & bit]
    return [*causes, "hardware"] if reasons & _HARDWARE and not reasons & _HARDWARE_WITH_CAUSE else causes
