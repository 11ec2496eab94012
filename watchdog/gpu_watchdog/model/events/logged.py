"""Events from the kernel log. Every fault carries a verdict, so that one rule can cover many codes."""

from typing import Literal

from pydantic import Field

from gpu_watchdog.model.events.base import Blame, EventData, Need, Priority, Role, Sign

Category = Literal["hardware", "application", "ambiguous", "informational"]
Recovery = Literal["none", "restart_app", "investigate", "reset_gpu", "reboot_node"]
Cordon = Literal["yes", "no", "on_repeat"]

_NEEDS: dict[Recovery, Need] = {
    "none": "none",
    "restart_app": "restart_job",
    "reset_gpu": "reset_gpu",
    "reboot_node": "reboot",
}
MEMORY_XIDS = (48, 63, 64, 92, 94, 95, 140, 171, 172)
# Any other Xid is a kind of its own. A link has two ends, and the driver logs 154 for each GPU.
# The firmware of a lost GPU's neighbours may time out too.
_XID_SIGNS: dict[int, tuple[str, Role]] = {
    **dict.fromkeys(MEMORY_XIDS, ("memory", "cause")),
    **dict.fromkeys((74, 136, 149, 150, 155), ("NVLink", "effect")),
    54: ("power", "cause"),
    79: ("lost GPU", "cause"),
    119: ("Xid 119", "effect"),
    120: ("Xid 120", "effect"),
    154: ("recovery", "effect"),
}
# No reset mends a power cable, or a memory row that could not be remapped.
_FOR_A_PERSON: dict[int, Need] = {54: "inspect", 64: "replace"}


class Logged(EventData):
    """What every fault from the log has."""

    pci: str = Field("", description="The address in the line, which may be a switch's or a bridge's; empty if none")
    first: bool = Field(True, description="True for a new occurrence, false for a follow-up to one already reported")
    count: int = Field(1, description="How many reports this event stands for")
    total: int = Field(1, description="How many reports this occurrence has had so far")
    text: str = Field("", description="The driver's words; empty if only NVML reported the fault")
    name: str = ""
    category: Category = Field("ambiguous", description="Whose fault it usually is; `hardware` includes firmware")
    recovery: Recovery = "investigate"
    cordon: Cordon = Field("no", description="Whether the catalog recommends taking the node out of service")
    advice: str = ""

    def importance(self) -> Priority:
        return Priority.ROUTINE if self.category in ("application", "informational") else super().importance()

    def summary(self) -> str:
        times = f" {self.count:,} {'' if self.first else 'more '}times" if self.count > 1 else ""
        place = f" at {self.pci}" if self.pci and not (self.gpu and self.gpu.pci == self.pci) else ""
        return f"logged {self._what()}{place}{times or ('' if self.first else ' as a follow-up')}"

    def next_step(self) -> str | None:
        return self.advice or None

    def sign(self) -> Sign:
        return super().sign()._replace(need=_NEEDS.get(self.recovery, "investigate"))

    def blame(self) -> Blame:
        return self.category if self.category == "hardware" or self.category == "application" else "unknown"

    def _what(self) -> str:
        return f'"{self.name or self.type}"'


class _Coded(Logged):
    code: int
    pid: int | None = Field(None, description="The process that the driver names, which is not always the culprit")
    process: str | None = None


class XidLogged(_Coded):
    """NVIDIA's driver reported an Xid, in the kernel log or through NVML."""

    type = "xid.logged"

    def summary(self) -> str:
        return super().summary() + (f" in {self.process or 'a process'} (pid {self.pid})" if self.pid else "")

    def sign(self) -> Sign:
        kind, role = _XID_SIGNS.get(self.code, (f"Xid {self.code}", "cause"))
        sign = super().sign()
        return Sign(kind, role, _FOR_A_PERSON.get(self.code, sign.need))

    def _what(self) -> str:
        return f"Xid {self.code} ({self.name})" if self.name else f"Xid {self.code}"


class SxidLogged(_Coded):
    """An NVSwitch reported an error."""

    type = "sxid.logged"
    shows = Sign("NVSwitch", "cause")

    def _what(self) -> str:
        return f"SXid {self.code} ({self.name})" if self.name else f"SXid {self.code}"


class DropoutLogged(Logged):
    """The driver said that a GPU has fallen off the bus, without an Xid."""

    type = "dropout.logged"
    shows = Sign("lost GPU", "cause")


class InitFailed(Logged):
    """The driver could not start a GPU."""

    type = "init.failed"
    shows = Sign("GPU start", "symptom")


class RasLogged(Logged):
    """AMD's driver reported hardware errors."""

    type = "ras.logged"
    shows = Sign("memory", "cause")
    level: Literal["corrected", "deferred", "uncorrected"]


class ResetLogged(Logged):
    """AMD's driver began to reset a GPU or failed to, or a driver said without an Xid that a reset or reboot is due."""

    type = "reset.logged"
    shows = Sign("recovery", "effect")
    level: Literal["begun", "failed", "needed", "reboot_needed"]


class AerLogged(Logged):
    """The kernel reported a PCIe error on a GPU or on a bridge above one."""

    type = "aer.logged"
    level: Literal["corrected", "nonfatal", "fatal"]

    def sign(self) -> Sign:
        """A bridge above several GPUs may log it for any of them."""
        return super().sign()._replace(kind="PCIe", role="cause" if self.gpu else "effect")


class PortLogged(Logged):
    """The driver of a watched RDMA port said that its card, or its cable or transceiver, has failed."""

    type = "port.logged"
    shows = Sign("port", "cause")
    level: Literal["card", "cable"]


class MceLogged(Logged):
    """The kernel reported an uncorrected error in the host's memory."""

    type = "mce.logged"
    shows = Sign("host memory", "cause")
    level: Literal["new", "earlier"] = Field("new", description="`earlier` if it was logged before the agent started")
    module: str | None = Field(None, description="The memory module, as EDAC names it")

    def summary(self) -> str:
        return super().summary() + (" before the agent started" if self.level == "earlier" else "")

    def _what(self) -> str:
        return "an uncorrected error in the host's memory" + (f" ({self.module})" if self.module else "")


class LogUnreadable(EventData):
    """The kernel log cannot be read. This says nothing about the GPUs' health."""

    type = "log.unreadable"
    cleared_by = ("log.readable",)
    says = "kernel log cannot be read ({reason})"
    advises = "Check agent.kernel_log; /dev/kmsg needs CAP_SYSLOG. Some faults show nowhere else."
    reason: str


class LogReadable(EventData):
    """The kernel log can be read again."""

    type = "log.readable"
    says = "kernel log can be read again"
    ends_when = "the kernel log can be read again"
