"""Turns records from the kernel log, and Xids from NVML, into few events. It does no I/O and reads no clock.

Reports of one kind at one address form an *occurrence* until none has come for a minute. Its first event is sent at
once, and the rest as counts at growing intervals.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from gpu_watchdog.model.events import logged
from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.model.events.devices import DeviceReset
from gpu_watchdog.model.snapshot import Component, Gpu
from gpu_watchdog.probes.kernel_log.host_memory import KNOWN_PAGE, is_other_page, module_in
from gpu_watchdog.probes.kernel_log.records import Form, Kind, Record
from gpu_watchdog.probes.kernel_log.verdicts import table, verdict_on

QUIET = 60.0
NVML_HOLD = 0.2
"""How long an Xid from NVML waits for its line in the log, which has the text and the pid."""
XID_HOLD = 2.0
"""How long a line that names no GPU waits for an Xid that reports the same and does."""
REDUNDANT_FOR = 3600.0
"""How long after such an Xid these lines are suppressed. The driver prints them for every call that fails."""
MAX_OCCURRENCES = 128
"""Beyond this many, occurrences are counted together whatever their address, to bound their number."""
UNREADABLE = "log.unreadable"

_INTERVALS = (10.0, 60.0, 600.0, 3600.0)
EVENT_TYPES: dict[Kind, type[logged.Logged]] = {
    "xid": logged.XidLogged,
    "sxid": logged.SxidLogged,
    "fallen_off_bus": logged.DropoutLogged,
    "init_failed": logged.InitFailed,
    "amdgpu_ras": logged.RasLogged,
    "amdgpu_reset": logged.ResetLogged,
    "recovery_needed": logged.ResetLogged,
    "pcie_aer": logged.AerLogged,
    "rdma": logged.PortLogged,
    "host_memory": logged.MceLogged,
}
_AWAIT_AN_XID = ("recovery_needed", "host_memory")
# Linux manages these GPUs' memory, or gets machine checks for it.
_MEMORY_SEEN_BY_HOST = ("GH200", "GB200", "GB300", "MI250X", "MI300A", "1002:74a0")
_EVENT_LEVELS = {"retired": "uncorrected", "nvlink": "needed"}
_GPU_FAULTS = ("xid", "fallen_off_bus", "amdgpu_ras")
_WHOLE_NODE = "node"
_LOGGED_RESET = "the kernel log says that the reset succeeded"
_CONTAINED = 94
_DETAIL_OF = {171: 48, 172: 48}


@dataclass
class Occurrence:
    record: Record  # The one that the next event will show.
    last_seen: float
    next_event: float
    reports: dict[Form, int] = field(default_factory=dict)
    sent: int = 0
    events: int = 0

    @property
    def total(self) -> int:
        """Each form reports the same faults, and any of them may miss some."""
        return max(1 if form == "detail" else count for form, count in self.reports.items())

    @property
    def due(self) -> float:
        end = self.last_seen + QUIET
        return min(self.next_event, end) if self.total > self.sent else end


class LogState(BaseModel):
    """Store this with the events and the log's cursor, so that a restart neither loses nor repeats a count."""

    occurrences: dict[str, Occurrence] = {}
    resets: dict[str, Literal["failed", "retried", "skipped"]] = {}
    """By address, the AMD GPUs whose last reset did not go the usual way."""
    fatal: dict[str, float] = {}
    """When a fault that cordons was last reported: by address if a reset fixes it, else under `node`."""


class LogMerger:
    """Call `add` or `add_xid` as reports come, then `flush` for the events; and `flush` again at `due`."""

    def __init__(
        self,
        node: str,
        labels: dict[str, str],
        state: LogState | None = None,
        ports: Callable[[], Iterable[Component]] = tuple,
    ) -> None:
        """`ports` gives the RDMA ports that are watched. Lines about any other card raise nothing."""
        self.state, self._ports = state or LogState(), ports
        self._common: dict[str, Any] = {"node": node, "labels": labels}
        self._gpus: dict[str, Gpu] = {}
        self._below: dict[str, list[Gpu]] = {}
        self._ready: list[EventData] = []
        self._since_header: dict[str, dict[str, logged.Logged]] = {}
        """For each GPU whose Xid header has come since the last poll, the fatal faults after that header."""

    def know(self, gpus: Iterable[Gpu], bridges: Mapping[str, Iterable[str]] | None = None) -> None:
        """Set the node's GPUs, lost ones included, and for each GPU's address the bridges on its path."""
        self._gpus = {_slot(gpu.pci): gpu for gpu in gpus if gpu.pci}
        self._below = {}
        for pci, path in (bridges or {}).items():
            for bridge in path:
                self._below.setdefault(bridge, []).append(self._gpus.get(_slot(pci)) or Gpu(pci=pci))

    def add(self, records: Iterable[Record], now: float) -> None:
        self._end_quiet(now)
        for record in records:
            if record.kind == "xid_header":
                # The GPU may have been reset, so what follows is no repeat of what came before.
                self._end_at(record.pci)
                if _has_room(self._since_header, record.pci or ""):
                    self._since_header[record.pci or ""] = {}
            elif record.kind == "amdgpu_reset":
                self._follow_reset(record, now)
            elif record.level == KNOWN_PAGE:
                self._withdraw_memory_error(record)
            elif self._matters(record):
                self._count(record, now)

    def add_xid(self, pci: str | None, code: int, now: float) -> None:
        """An Xid from NVML's event set."""
        self.add([Record("xid", pci and f"{_slot(pci)}.0", code, form="nvml")], now)

    @property
    def due(self) -> float | None:
        """When `flush` next has something to do."""
        return min((each.due for each in self.state.occurrences.values()), default=None)

    def flush(self, now: float) -> list[EventData]:
        self._end_quiet(now)
        for occurrence in self.state.occurrences.values():
            if occurrence.due <= now:
                self._send(occurrence, now)
        return self._take()

    def drain(self) -> list[EventData]:
        """End every occurrence, with what it has not sent: after a reboot (before `node.rebooted`) or a single poll."""
        for key in self._in_order_of_ending():
            self._end(key)
        self.state.resets.clear()
        self.state.fatal.clear()
        return self._take()

    def contained(self) -> list[str]:
        """The GPUs on which the driver has just confined a memory error to one job, and logged nothing worse."""
        xids = [each.record for each in self.state.occurrences.values() if each.record.kind == "xid"]
        worse = {each.pci for each in xids if verdict_on(each).cordon == "yes"}
        return [each.pci for each in xids if each.code == _CONTAINED and each.pci and each.pci not in worse]

    def before_reset(self, addresses: Iterable[str]) -> list[EventData]:
        """The unsent counts of these GPUs. Sent after `device.reset`, they would look like new faults."""
        for pci in addresses:
            self._end_at(pci)
        return self._take()

    def after_poll(self, reset: Iterable[str]) -> list[logged.Logged]:
        """Follow-ups for faults that were sent before their GPU's reset was noticed, but may have come after it."""
        recent, self._since_header = self._since_header, {}
        faults = (fault for pci in reset for fault in recent.get(pci, {}).values())
        return [fault.model_copy(update={"first": False, "count": 0}) for fault in faults]

    def readability(self, problem: str | None, open_conditions: Collection[str]) -> list[EventData]:
        """The event, if any, for a batch's `problem`, given the keys of the node's open conditions."""
        if problem and UNREADABLE not in open_conditions:
            return [logged.LogUnreadable(**self._common, condition=UNREADABLE, reason=problem)]
        if not problem and UNREADABLE in open_conditions:
            return [logged.LogReadable(**self._common, condition=UNREADABLE)]
        return []

    def _take(self) -> list[EventData]:
        events, self._ready = self._ready, []
        return events

    def _follow_reset(self, record: Record, now: float) -> None:
        """amdgpu logs "succeeded" even if it left the hardware alone, and in some kernels after a step has failed."""
        pci, resets = record.pci or "", self.state.resets
        before = resets.get(pci)
        broken = before in ("failed", "retried")
        if record.level == "succeeded":
            if not broken:
                # Of linked GPUs that are reset together, only one has logged a beginning.
                self._count(record._replace(level="begun"), now)
            if before != "failed":
                resets.pop(pci, None)
            if before in (None, "retried"):
                self._end_at(pci)
                self._ready.append(DeviceReset(**self._common, gpu=self._gpu_of(record), evidence=_LOGGED_RESET))
        elif record.level == "failed":
            self._note_reset(pci, "failed")
            if _key(Record("fallen_off_bus", pci)) not in self.state.occurrences:
                self._count(record, now)
        elif record.level == "skipped":
            self._note_reset(pci, "failed" if broken else "skipped")
            # The GPUs that are linked to it will log "succeeded" too. Any other logs a beginning of its own first.
            for gpu in self._gpus.values():
                if gpu.vendor == "amd" and gpu.pci and gpu.pci not in resets:
                    self._note_reset(gpu.pci, "skipped")
        elif broken:
            resets[pci] = "retried"  # No event: "restart the job" must not follow "reboot the node".
        else:
            resets.pop(pci, None)
            self._count(record, now)

    def _withdraw_memory_error(self, known: Record) -> None:
        """Each access to a bad page is logged again. That is no new error, unless another page failed with it."""
        for key, each in list(self.state.occurrences.items()):
            is_new = "echo" in each.reports or is_other_page(each.record.text, known.text)
            if each.record.kind == "host_memory" and not each.events and not is_new:
                del self.state.occurrences[key]

    def _note_reset(self, pci: str, state: Literal["failed", "skipped"]) -> None:
        if _has_room(self.state.resets, pci):
            self.state.resets[pci] = state

    def _note_if_fatal(self, record: Record, now: float) -> None:
        if record.kind in _GPU_FAULTS and record.pci and (verdict := verdict_on(record)).cordon == "yes":
            key = _WHOLE_NODE if verdict.recovery == "reboot_node" else record.pci
            if _has_room(self.state.fatal, key):
                self.state.fatal[key] = now

    def _is_redundant(self, record: Record, now: float) -> bool:
        """Whether a fault with its own event has just explained this line, or asked for at least the same recovery."""
        if record.kind == "host_memory":
            return any(self._shows_in_host_memory(each.record) for each in self.state.occurrences.values())
        if record.kind != "recovery_needed":
            return False
        recent = {key for key, time in self.state.fatal.items() if abs(now - time) < REDUNDANT_FOR}
        if _WHOLE_NODE in recent:
            return True
        return record.level != "reboot_needed" and (record.pci in recent if record.pci else bool(recent))

    def _shows_in_host_memory(self, record: Record) -> bool:
        in_memory = record.code in logged.MEMORY_XIDS if record.kind == "xid" else record.kind == "amdgpu_ras"
        if not in_memory or verdict_on(record).cordon == "no" or not (gpu := self._gpu_of(record)):
            return False
        return any(name in (gpu.sku or "") for name in _MEMORY_SEEN_BY_HOST)

    def _matters(self, record: Record) -> bool:
        if record.kind == "rdma":
            return self._port_of(record) is not None
        if record.kind == "pcie_aer" and record.pci:
            return _slot(record.pci) in self._gpus or record.pci in self._below
        return not (record.kind == "fallen_off_bus" and self._has_xid(record.pci, 79))

    def _has_xid(self, pci: str | None, code: int) -> bool:
        return _key(Record("xid", pci, code)) in self.state.occurrences

    def _count(self, record: Record, now: float) -> None:
        occurrence = self._occurrence_of(record, now)
        if occurrence.reports and _has_more_detail(record, occurrence):
            occurrence.record = record
        if occurrence.record is record:
            self._note_if_fatal(record, now)
        occurrence.reports[record.form] = occurrence.reports.get(record.form, 0) + 1
        # Memory errors that never pause must count as repeated, so each minute of them is an occurrence.
        if record.kind != "host_memory":
            occurrence.last_seen = now
        if occurrence.events == 0 and record.form != "nvml" and record.kind not in _AWAIT_AN_XID:
            occurrence.next_event = now

    def _occurrence_of(self, record: Record, now: float) -> Occurrence:
        occurrences, key = self.state.occurrences, _key(record)
        if key in occurrences:
            return occurrences[key]
        if record.code is not None:
            bare = _key(record._replace(level=""))
            if record.form != "line":
                # NVML and detail lines have no severity, so they join the latest line that had one.
                if alike := [each for other, each in occurrences.items() if other.startswith(bare)]:
                    return max(alike, key=lambda each: each.last_seen)
            elif bare in occurrences and "line" not in occurrences[bare].reports:
                early = occurrences[key] = occurrences.pop(bare)
                before, after = verdict_on(early.record), verdict_on(record)
                if after.cordon == "yes" and before.cordon != "yes":
                    early.sent = early.events = 0  # The text makes it worse than it was reported to be.
                return early
        if len(occurrences) >= MAX_OCCURRENCES:
            listed = record.code is not None and record.code in table(record.kind)
            key = _key(record._replace(pci="any" if record.pci else None, code=record.code if listed else None))
        hold = XID_HOLD if record.kind in _AWAIT_AN_XID else NVML_HOLD
        return occurrences.setdefault(key, Occurrence(record, now, now + hold))

    def _in_order_of_ending(self) -> list[str]:
        """An error in the host's memory is judged while that of a GPU, which may explain it, is still known."""
        return sorted(self.state.occurrences, key=lambda key: not key.startswith("host_memory"))

    def _end_quiet(self, now: float) -> None:
        for key in self._in_order_of_ending():
            last_seen = self.state.occurrences[key].last_seen
            # In either direction, so that a clock that was set back delays nothing.
            if not last_seen - 1 < now < last_seen + QUIET:
                self._end(key)

    def _end_at(self, pci: str | None) -> None:
        """End the occurrences of a GPU that was reset, or may have been."""
        for key, occurrence in list(self.state.occurrences.items()):
            record = occurrence.record
            # An Xid that NVML has only just reported is still waiting for its line.
            if record.pci == pci and (occurrence.events or record.form != "nvml"):
                self._end(key)
        self.state.fatal.pop(pci or "", None)

    def _end(self, key: str) -> None:
        occurrence = self.state.occurrences.pop(key)
        if occurrence.total > occurrence.sent:
            self._send(occurrence, occurrence.last_seen)

    def _send(self, occurrence: Occurrence, now: float) -> None:
        event = self._event(occurrence, now)
        is_unwatched = occurrence.record.kind == "rdma" and not event.component
        if not is_unwatched and not self._is_redundant(occurrence.record, now):
            self._ready.append(event)

    def _event(self, occurrence: Occurrence, now: float) -> logged.Logged:
        record, verdict = occurrence.record, verdict_on(occurrence.record)
        cause = _DETAIL_OF.get(record.code or 0) if record.kind == "xid" else None
        fields = {
            **record._asdict(),
            **verdict._asdict(),
            **self._common,
            "gpu": self._gpu_of(record),
            "component": self._port_of(record),
            "module": module_in(record.text),
            "pci": record.pci or "",
            "level": _EVENT_LEVELS.get(record.level, record.level),
            "advice": verdict.advice,
            "first": occurrence.events == 0 and not (cause and self._has_xid(record.pci, cause)),
            "count": occurrence.total - occurrence.sent,
            "total": occurrence.total,
        }
        occurrence.sent = occurrence.total
        occurrence.next_event = now + _INTERVALS[min(occurrence.events, len(_INTERVALS) - 1)]
        occurrence.events += 1
        event = EVENT_TYPES[record.kind].model_validate(fields)
        if event.cordon == "yes" and event.pci in self._since_header:
            self._since_header[event.pci][_key(record)] = event
        return event

    def _port_of(self, record: Record) -> Component | None:
        return next((port for port in self._ports() if port.pci == record.pci), None) if record.kind == "rdma" else None

    def _gpu_of(self, record: Record) -> Gpu | None:
        if record.pci is None or record.kind in ("sxid", "rdma"):
            return None
        if record.kind == "pcie_aer" and (below := self._below.get(record.pci)):
            return below[0] if len(below) == 1 else None
        return self._gpus.get(_slot(record.pci)) or Gpu(pci=record.pci)


def _has_more_detail(record: Record, occurrence: Occurrence) -> bool:
    """An event shows its first report, unless a later one has better text or names a process."""
    shown = occurrence.record
    if record.form != "line":
        return shown.form == "nvml"
    first_unsent = occurrence.reports.get("line", 0) <= occurrence.sent
    return shown.form != "line" or first_unsent or bool(record.pid and not shown.pid)


def _has_room(table: Mapping[str, object], key: str) -> bool:
    return key in table or len(table) < MAX_OCCURRENCES


def _key(record: Record) -> str:
    return f"{record.kind}/{record.pci}/{record.code}/{record.level}"


def _slot(pci: str) -> str:
    """Without the function: an Xid line has none, and a GPU's audio function shares its link."""
    return pci.partition(".")[0]
