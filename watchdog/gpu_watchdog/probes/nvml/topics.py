"""The readings that change slowly, one function for each topic. Each returns fields of a `GpuReading`."""

from itertools import product
from typing import Any

from gpu_watchdog.probes.nvml.calls import UNSUPPORTED, Calls

Fields = dict[str, Any]

_PAGES_PENDING, _LINK_COUNT, _PCIE_REPLAYS, _ROWS_PENDING, _ROWS_FAILED, _LINK_STATE = 31, 91, 94, 144, 145, 165
_ENERGY, _SWITCH_LINKS = 83, 147
# The first three are up to Hopper, the rest from Blackwell.
_LINK_ERRORS = {
    161: "replay",
    162: "recovery",
    163: "crc",
    211: "integrity",
    213: "recovery",
    214: "failed_recovery",
    219: "effective",
    221: "symbol",
}
_MOST_LINKS = 36
_LINK_STATES = tuple((_LINK_STATE, link) for link in range(_MOST_LINKS))
_FABRIC_FLAGS = {4: "route_unhealthy", 0: "degraded", 2: "recovering", 6: "recovering"}
_NOT_SUPPORTED, _NOT_FOUND, _WRONG_VERSION = 3, 6, 25
_UNKNOWN_STATE = 32
_MOST_PROCESSES = 256
_SM_CLOCK = 1
# The gravest first.
_CLOCK_REASONS = {
    0x80: "power_brake",
    0x40: "hardware_thermal",
    0x20: "software_thermal",
    0x8: "hardware",
    0x4: "power_cap",
    0x2 | 0x100: "clock_setting",
    0x10: "sync_boost",
    0x200: "board_limit",
    0x400: "reliability",
    0x1: "idle",
}


def repairs(calls: Calls) -> Fields:
    fields = calls.fields((_PAGES_PENDING, _ROWS_PENDING, _ROWS_FAILED))
    rows = calls.get("RemappedRows") if _ROWS_PENDING not in fields else None
    pages = fields[_PAGES_PENDING] if _PAGES_PENDING in fields else calls.number("RetiredPagesPendingStatus")
    status = calls.fill("RepairStatus", "c_nvmlRepairStatus_t", "nvmlRepairStatus_v1")
    channel, tpc = (status.bChannelRepairPending, status.bTpcRepairPending) if status else (None, None)
    sram = calls.fill("SramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t", "nvmlEccSramErrorStatus_v1")
    pending = {"row_remap": fields.get(_ROWS_PENDING, rows and rows[2]), "page_retirement": pages}
    failed = {"row_remap": fields.get(_ROWS_FAILED, rows and rows[3]), "sram": sram and sram.bThresholdExceeded}
    failed["memory"] = calls.unrepairable_memory()
    return {"repairs_pending": _flags(pending | {"channel": channel, "tpc": tpc}), "repairs_failed": _flags(failed)}


def _flags(values: dict[str, Any]) -> dict[str, bool]:
    return {kind: bool(value) for kind, value in values.items() if value is not None}


def pcie(calls: Calls) -> Fields:
    replays = calls.fields((_PCIE_REPLAYS,)).get(_PCIE_REPLAYS)
    state = calls.number("PerformanceState")
    return {
        "performance_state": None if state == _UNKNOWN_STATE else state,
        "pcie_width": calls.number("CurrPcieLinkWidth"),
        "pcie_max_width": calls.number("MaxPcieLinkWidth"),
        "pcie_replays": calls.number("PcieReplayCounter") if replays is None else replays,
    }


def clocks(calls: Calls, reasons: int | None) -> Fields:
    named = (name for bits, name in _CLOCK_REASONS.items() if bits & (reasons or 0))
    return {
        "clock_mhz": calls.number("ClockInfo", _SM_CLOCK) or None,
        "clock_reason": None if reasons is None else next(named, "none"),
        "power_watts": _watts(calls.number("PowerUsage")),
    }


def power_limit(calls: Calls) -> Fields:
    """The enforced limit includes one that the BMC has set."""
    return {"power_limit_watts": _watts(calls.first(("EnforcedPowerLimit", "PowerManagementLimit")))}


def _watts(milliwatts: int | None) -> int | None:
    return round(milliwatts / 1000) if milliwatts else None


def energy(calls: Calls) -> Fields:
    """Only a fall matters, which shows a reset. Three significant bits keep the stored state steady."""
    if (millijoules := calls.fields((_ENERGY,)).get(_ENERGY)) is None:
        return {"energy_joules": None}
    dropped = max((joules := millijoules // 1000).bit_length() - 3, 0)
    return {"energy_joules": joules >> dropped << dropped}


def switch_links(calls: Calls) -> Fields:
    return {"nvswitch_links": calls.fields((_SWITCH_LINKS,)).get(_SWITCH_LINKS)}


def link_count(calls: Calls) -> int:
    return min(calls.fields((_LINK_COUNT,)).get(_LINK_COUNT, 18), _MOST_LINKS)


def nvlinks(calls: Calls, count: int) -> Fields:
    """Only 0 is down: a link may also be asleep, or up with its traffic disabled."""
    if states := calls.fields(_LINK_STATES[:count]):
        return {"nvlinks": {link: state != 0 for (_, link), state in states.items()}}
    known = ((link, calls.number("NvLinkState", link)) for link in range(count))
    return {"nvlinks": {link: state != 0 for link, state in known if state is not None}}


def nvlink_errors(calls: Calls, links: list[int], counts: dict[tuple[int, int], int]) -> Fields:
    """`counts` keeps each link's last value, so that one failed read does not look like a fall and then a rise."""
    counts |= calls.fields(tuple(product(_LINK_ERRORS, links)))
    sums: dict[str, int] = {}
    for (field, _), count in counts.items():
        sums[_LINK_ERRORS[field]] = sums.get(_LINK_ERRORS[field], 0) + count
    return {"nvlink_errors": sums}


def fabric(calls: Calls) -> Fields:
    info = calls.fill("GpuFabricInfoV", "c_nvmlGpuFabricInfo_v3_t", "nvmlGpuFabricInfo_v3")
    if calls.error == _WRONG_VERSION:
        info = calls.fill("GpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t", "nvmlGpuFabricInfo_v2")
    in_none = info.state == 0 if info else calls.error == _NOT_SUPPORTED
    return {"fabric": info and _fabric_state(info), "has_fabric": False if in_none else None}


def _fabric_state(info: Any) -> str | None:
    if info.state != 3:
        return {1: "not_started", 2: "in_progress"}.get(info.state)
    # Bits 8 to 11 are 0 for unsupported and 1 for correct; any more names a mistake.
    if not info.status and info.healthMask >> 8 & 0xF > 1:
        return "misconfigured"
    # Each pair of bits is 1 for true and 2 for false, so a healthy mask is not zero.
    flagged = (problem for shift, problem in _FABRIC_FLAGS.items() if info.healthMask >> shift & 3 == 1)
    return "failed" if info.status else next(flagged, "healthy")


def usage(calls: Calls) -> Fields:
    mig, mig_error = calls.get("MigMode"), calls.error
    instances = _instances(calls) if mig and mig[0] else None
    compute = _processes(calls, "Compute")
    if compute is None and instances is not None:
        # Listing them on the whole GPU needs privileges.
        compute = [process for instance in instances for process in _processes(instance, "Compute") or ()]
    mps = _processes(calls, "MPSCompute") or []
    owners = memory = None
    if compute is not None:
        graphics = _processes(calls, "Graphics") or []
        found: dict[int, Fields] = {pid: {"pid": pid, "graphics": True} for pid, _ in graphics}
        found |= {pid: {"pid": pid} for pid, _ in (*compute, *mps)}
        pids = sorted(found)[:_MOST_PROCESSES]
        owners = [found[pid] for pid in pids]
        # A process that both draws and computes is in two lists, with all its memory in each.
        sizes = _memory_by_pid(graphics) | _memory_by_pid(compute) | _memory_by_pid(mps)
        memory = {pid: sizes[pid] for pid in pids if pid in sizes} or None
    sharing = {0: "whole", 2: "prohibited", 3: "exclusive"}.get(calls.number("ComputeMode"))
    if mig and mig[0]:
        sharing = "mig"
    elif mig_error not in (0, *UNSUPPORTED):
        sharing = None
    elif mps:
        sharing = "mps"
    return {
        "sharing": sharing,
        "mig_instances": None if instances is None else [_describe(instance) for instance in instances],
        "owners": owners,
        "process_memory": memory,
    }


def _processes(calls: Calls, kind: str) -> list[tuple[int, int | None]] | None:
    found: list[tuple[int, int | None]] | None = calls.processes(f"{kind}RunningProcesses_v3")
    return calls.processes(f"{kind}RunningProcesses_v2") if found is None else found


def _memory_by_pid(processes: list[tuple[int, int | None]]) -> dict[int, int]:
    """A process is listed once for each MIG instance that it uses."""
    sizes: dict[int, int] = {}
    for pid, size in processes:
        if size is not None:
            sizes[pid] = sizes.get(pid, 0) + size
    return sizes


def _instances(calls: Calls) -> list[Calls] | None:
    """Their handles go stale and are reused, so none is kept."""
    if (places := calls.get("MaxMigDeviceCount")) is None:
        return None
    found = []
    for index in range(places):
        if handle := calls.get("MigDeviceHandleByIndex", index):
            found.append(Calls(handle))
        elif calls.error != _NOT_FOUND:
            return None
    return found


def _describe(instance: Calls) -> Fields:
    memory = instance.get("MemoryInfo")
    profile = (instance.get("Name") or "").partition("MIG ")[2]
    return {"profile": profile or None, "uuid": instance.get("UUID"), "memory_bytes": memory and memory.total}
