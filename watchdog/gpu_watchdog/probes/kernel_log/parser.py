"""Finds faults in kernel log lines. Each driver's messages are in a module of its own; PCIe errors are here.

Users choose the names of their processes and files, and the kernel prints them. So a message counts only if it starts
right after a known prefix, and whatever decides a verdict is read from the end of the line, behind any name.
"""

from gpu_watchdog.probes.kernel_log import amdgpu, nvidia, rdma
from gpu_watchdog.probes.kernel_log.host_memory import HostMemory
from gpu_watchdog.probes.kernel_log.prefixes import MAX_LINE, message_of
from gpu_watchdog.probes.kernel_log.records import PCI, SLOT, Message, Record, address, first_match, pattern

# The search stops at each letter that begins one of these, so they begin with rare ones where they can.
_OF_INTEREST = pattern(
    "NVRM: |SXid |amdgpu |AER: |PCIe Bus|x5_core |The device did"
    "|Hardware Error|UE |Memory failure|Uncorrected hardware|Kernel accessed"
)

_AER_LINE = rf"[\w-]{{1,32}} {PCI}: (?:AER: )?PCIe Bus Error: severity="
_AER_ECHO = rf"[\w-]{{1,32}} {SLOT}\.[0-7]: AER: (?:Multiple )?"
_SEVERITIES = {
    "corrected": "Correct(?:ed|able)",
    "nonfatal": r"Uncorrect(?:ed|able) \(Non-Fatal\)",
    "fatal": r"Uncorrect(?:ed|able) \(Fatal\)",
}
_AER = [
    message
    for level, words in _SEVERITIES.items()
    for message in (
        Message("pcie_aer", "line", level, pattern(_AER_LINE + words)),
        Message("pcie_aer", "echo", level, pattern(f"{_AER_ECHO}{words} error (?:message )?received(?::| from) {PCI}")),
    )
]


class Parser:
    """Reads a log in order. A text log may split one message over three lines, with the address in the first."""

    def __init__(self) -> None:
        self.in_backlog = False
        """Set while the lines are older than the reader."""
        self._address: str | None = None
        self._memory = HostMemory()

    def feed(self, line: str) -> Record | None:
        """One record of /dev/kmsg, or one line from syslog, journalctl or dmesg."""
        if not _OF_INTEREST.search(line, 0, MAX_LINE):
            return None
        message = message_of(line)
        if message.strip() == nvidia.FALLEN_TAIL:
            pci, self._address = self._address, None
            return Record("fallen_off_bus", pci, text=nvidia.FALLEN_TAIL)
        record = nvidia.record_of(message) or amdgpu.record_of(message) or first_match(_AER, message)
        if not message.lstrip().startswith(nvidia.FALLEN_MIDDLE):
            head = None if record else nvidia.FALLEN_HEAD.match(message)
            self._address = address(head["pci"]) if head else None
        return record or rdma.record_of(message) or self._memory.record_of(message, self._age)

    @property
    def _age(self) -> str:
        return "earlier" if self.in_backlog else "new"
