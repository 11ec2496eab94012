"""What the parser makes of a line, and the pieces that each source's messages are described with."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gpu_watchdog.model.text import one_line

Kind = Literal[
    "xid",
    "sxid",
    "fallen_off_bus",
    "init_failed",
    "amdgpu_ras",
    "amdgpu_reset",
    "recovery_needed",
    "pcie_aer",
    "xid_header",
    "rdma",
    "host_memory",
]
"""`xid_header` is no fault: the driver prints it before a GPU's first Xid since it was started or reset."""
Form = Literal["line", "echo", "detail", "nvml"]
"""A fault is often logged repeatedly: in its `line`, in one `echo`, in any number of `detail` lines, and by NVML."""

SLOT = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
PCI = rf"(?P<pci>{SLOT}\.[0-7])"


class Record(NamedTuple):
    kind: Kind
    pci: str | None = None
    code: int | None = None
    pid: int | None = None
    process: str | None = None
    level: str = ""  # The severity in the text: one of a few fixed words for each kind.
    form: Form = "line"
    text: str = ""


class Message(NamedTuple):
    """One thing that a driver prints. The pattern may have a group `pci`."""

    kind: Kind
    form: Form
    level: str
    pattern: re.Pattern[str]


def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.ASCII)


def first_match(messages: Iterable[Message], text: str) -> Record | None:
    for message in messages:
        if found := message.pattern.match(text):
            pci = found.groupdict().get("pci")
            return Record(message.kind, pci and address(pci), level=message.level, form=message.form, text=shown(text))
    return None


def address(text: str) -> str:
    """As sysfs spells it."""
    domain, _, rest = text.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def shown(text: str) -> str:
    return one_line(text, 400)
