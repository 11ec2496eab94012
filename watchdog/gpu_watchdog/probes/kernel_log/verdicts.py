"""What a logged fault means and what to do about it. Xids and SXids are rated in the two tables beside this file."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

from gpu_watchdog.model.events.logged import Category, Cordon, Recovery
from gpu_watchdog.probes.kernel_log.records import Kind, Record

_PAUSE = "(run `gpu-watchdog pause` first)"
_ADVICE: dict[Recovery, str] = {
    "none": "The GPU needs no action.",
    "restart_app": "Restart the job.",
    "investigate": "Read the node's kernel log around this time, and run the vendor's diagnostics.",
    "reset_gpu": f"Reset the GPU once its jobs are gone {_PAUSE}, or reboot the node.",
    "reboot_node": "Reboot the node.",
}


class Verdict(NamedTuple):
    name: str
    category: Category
    recovery: Recovery
    cordon: Cordon
    hint: str = ""
    until_reboot: bool = False  # Its cordon outlasts a reset of one GPU, whatever `recovery` says.

    @property
    def advice(self) -> str:
        """If the fault can cordon, this names a fix that ends the cordon."""
        own_fault = "This is usually a bug in the job." if self.category == "application" else ""
        step = _ADVICE["reboot_node" if self.until_reboot and self.recovery == "reset_gpu" else self.recovery]
        cure = ""
        if self.cordon != "no" and self.recovery not in ("reset_gpu", "reboot_node"):
            when = "If it keeps happening," if self.cordon == "on_repeat" else "Then"
            cure = f"{when} {'' if self.until_reboot else f'reset the GPU {_PAUSE} or '}reboot the node."
            step = "" if self.recovery == "none" else step
        return " ".join(filter(None, (own_fault, step, self.hint, cure)))


_RESEAT = "If it happens again, reseat the GPU and check its riser and cables."
_RETIRED = "If the driver then refuses the GPU, replace it."
_MAY_HANG = "Until then, jobs and nvidia-smi may hang."
_IF_DOWN = "If the port stays down, reboot the node."
_MODULE = "Check the cable, and the cooling of its transceivers."
_HOST_MEMORY = Verdict(
    "Uncorrected error in the host's memory",
    "hardware",
    "investigate",
    "on_repeat",
    "Plan to replace the memory module, which the BMC's event log should name.",
    until_reboot=True,
)
_BY_LEVEL: dict[tuple[Kind, str], Verdict] = {
    ("fallen_off_bus", ""): Verdict("GPU fell off the bus", "hardware", "reboot_node", "yes", _RESEAT),
    # A bad driver update fails in the same words on every node, and a healthy GPU sometimes fails once.
    ("init_failed", ""): Verdict("GPU failed to initialise", "ambiguous", "reboot_node", "on_repeat"),
    ("amdgpu_ras", "corrected"): Verdict("Corrected hardware error", "informational", "none", "no"),
    # The driver resets the GPU by itself when a job meets such an error, so a reset must not restart their count.
    ("amdgpu_ras", "deferred"): Verdict(
        "Deferred hardware error", "hardware", "investigate", "on_repeat", until_reboot=True
    ),
    ("amdgpu_ras", "uncorrected"): Verdict("Uncorrectable hardware error", "hardware", "reset_gpu", "yes"),
    ("amdgpu_ras", "retired"): Verdict("Too many bad memory pages", "hardware", "reboot_node", "yes", _RETIRED),
    # A job that hangs a queue causes a reset too.
    **{
        ("amdgpu_reset", step): Verdict("GPU reset by its driver", "ambiguous", "restart_app", "no")
        for step in ("begun", "skipped", "succeeded")
    },
    ("amdgpu_reset", "failed"): Verdict("GPU reset failed", "hardware", "reboot_node", "yes"),
    # NVIDIA's line names no GPU, and its driver uses the same status for errors that leave the GPU in use.
    ("recovery_needed", "needed"): Verdict("GPU needs a reset", "ambiguous", "reset_gpu", "no"),
    ("recovery_needed", "nvlink"): Verdict("NVLink discovery failed", "ambiguous", "reboot_node", "no", _MAY_HANG),
    ("recovery_needed", "reboot_needed"): Verdict("Fatal error in the GPU driver", "ambiguous", "reboot_node", "yes"),
    ("pcie_aer", "corrected"): Verdict("Corrected PCIe error", "informational", "none", "no"),
    ("pcie_aer", "nonfatal"): Verdict("Uncorrected PCIe error", "ambiguous", "investigate", "no"),
    ("pcie_aer", "fatal"): Verdict("Fatal PCIe error", "hardware", "reboot_node", "yes", _RESEAT),
    # The driver often revives the card. If it does not, the port is down, and that cordons.
    ("rdma", "card"): Verdict("Network card stopped working", "hardware", "investigate", "no", _IF_DOWN),
    ("rdma", "cable"): Verdict("Cable or transceiver error", "hardware", "investigate", "no", _MODULE),
    ("host_memory", "new"): _HOST_MEMORY,
    # It may be months old, left from the previous boot, or counted before.
    ("host_memory", "earlier"): _HOST_MEMORY._replace(cordon="no"),
}
_UNLISTED = Verdict("Unlisted code", "ambiguous", "investigate", "no")
_SWITCHES_TOO = "That resets its GPUs and switches together."


def verdict_on(record: Record) -> Verdict:
    if record.code is None:
        verdict = _BY_LEVEL[record.kind, record.level]
        # A line without an address is the end of a message whose start was not seen, which is too little to act on.
        return verdict._replace(cordon="no") if record.kind == "fallen_off_bus" and not record.pci else verdict
    row = table(record.kind).get(record.code)
    if record.kind == "sxid":
        return _on_sxid(row, record.level)
    row = row or _UNLISTED
    match record.level:
        case "fatal" | "reset":
            return Verdict(row.name, "hardware", "reset_gpu", "yes")
        case "reboot":
            return Verdict(row.name, "hardware", "reboot_node", "yes")
        case "nonfatal" | "other":
            return Verdict(row.name, "ambiguous", "investigate", "no")
        case "cleared":
            return Verdict("Recovery action cleared", "informational", "none", "no")
    return row


def _on_sxid(row: Verdict | None, level: str) -> Verdict:
    if row is None and level != "fatal":
        return _UNLISTED._replace(name="Non-fatal switch error") if level else _UNLISTED
    row = row or Verdict("Fatal switch error", "hardware", "reset_gpu", "yes")
    hint = f"{_SWITCHES_TOO} {row.hint}".rstrip() if row.recovery == "reset_gpu" else row.hint
    return row._replace(hint=hint, until_reboot=True)


@cache
def table(kind: Kind) -> dict[int, Verdict]:
    """The rows for `xid` or `sxid`, read when first needed: a healthy node never does."""
    with Path(__file__).with_name(f"{kind}.csv").open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    return {
        int(code): Verdict(name, cast(Category, category), cast(Recovery, recovery), cast(Cordon, cordon), hint)
        for code, name, category, recovery, cordon, hint in rows
    }
