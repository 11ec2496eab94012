"""Decides which GPUs the self-test may touch, and judges what it measured. It does no I/O."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from gpu_watchdog.model.snapshot import Gpu, GpuReading, Snapshot
from gpu_watchdog.model.text import one_line, plural
from gpu_watchdog.probes.selftest import Result, Status

# A healthy card in a PCIe 3 slot has just under a quarter of the rate of its sibling in a PCIe 5 slot.
SLOW_HOST = 1 / 5
SLOW_PEER = 1 / 3
# An idle GPU shows less than this in use. More is a job, even if it is hidden from us in another container.
_IDLE_BYTES = 2 * 2**30
_WORST_FIRST: tuple[Status, ...] = ("critical", "unknown", "warning", "skipped")
_UNTESTABLE = {"mig": "it is in MIG mode", "prohibited": "its compute mode is prohibited"}


class Finding(NamedTuple):
    status: Status
    """`skipped` is only a note, unless nothing was tested."""
    detail: str
    gpus: tuple[Gpu, ...] = ()

    @property
    def message(self) -> str:
        return _message(" to ".join(map(short_name, self.gpus)), self.detail)


@dataclass
class Measured:
    """Rates are in bytes a second."""

    reading: GpuReading
    tested_bytes: int | None = None
    to_gpu: float | None = None
    from_gpu: float | None = None
    to_peers: dict[str, float] = field(default_factory=dict)
    """By PCI address."""
    width: int | None = None
    """The widest that the link was while the copies ran."""
    max_width: int | None = None
    widest: int = 0
    """The widest that its slot is known to have been, which is a better measure than any sibling."""


def short_name(gpu: Gpu) -> str:
    return gpu.model_copy(update={"sku": None}).label()


def choose(snapshot: Snapshot, names: Collection[str], need_all: bool) -> tuple[list[GpuReading], list[Finding]]:
    """The GPUs to test, and why each other that was wanted is left out. No `names` means all."""
    wanted = [each for each in snapshot.gpus if not names or any(_is_named(each.gpu, name) for name in names)]
    findings = [Finding("critical", f"lost: {each.lost}", (each.gpu,)) for each in wanted if each.lost]
    if snapshot.nameless and not names and not findings:
        findings.append(Finding("critical", f"a GPU that the driver counts is lost: {snapshot.nameless[0]}"))
    if problem := snapshot.driver:
        findings.append(Finding("unknown", f"the GPU driver cannot be read: {problem.detail or problem.reason}"))
    # The result is already known, and starting CUDA beside a lost GPU is likely to hang.
    if findings:
        return [], findings
    absent = (name for name in names if not any(_is_named(each.gpu, name) for each in wanted))
    findings = [Finding("unknown", f"this machine has no GPU {name}") for name in absent]
    if not wanted:
        return [], findings or [Finding("unknown", "no GPU was found")]
    findings += [Finding("skipped", f"not tested: {why}", (each.gpu,)) for each in wanted if (why := _untestable(each))]
    testable = [each for each in wanted if not _untestable(each)]
    idle = [each for each in testable if not _busy(each)]
    status: Status = "skipped" if idle and not need_all else "unknown"
    findings += [Finding(status, f"not tested: {why}", (each.gpu,)) for each in testable if (why := _busy(each))]
    return idle, findings


def _is_named(gpu: Gpu, name: str) -> bool:
    name = name.lower()
    if name.count(":") == 2:
        # nvidia-smi writes the domain with eight digits.
        return name.lstrip("0") == (gpu.pci or "").lstrip("0")
    return f"0000:{name}" == gpu.pci or name in [
        str(each).lower() for each in (gpu.uuid, gpu.index) if each is not None
    ]


def _untestable(reading: GpuReading) -> str | None:
    if reading.gpu.vendor != "nvidia":
        return "it is not NVIDIA's"
    if not (reading.gpu.uuid and reading.gpu.pci):
        return "the driver does not give its UUID and address"
    return _UNTESTABLE.get(reading.sharing or "")


def _busy(reading: GpuReading) -> str | None:
    if reading.owners is None:
        return "its processes cannot be listed"
    if job := next((owner for owner in reading.owners if not owner.graphics), None):
        return f"in use by process {job.pid}" + (f" ({job.process})" if job.process else "")
    if (used := reading.memory_used_bytes or 0) > _IDLE_BYTES:
        return f"{used / 2**30:.0f} GiB of its memory is in use"
    return None


def compare(gpus: Sequence[Measured], machine: Sequence[GpuReading], expected_width: int | None) -> Iterator[Finding]:
    """A warning for each GPU that is far worse than its siblings. `machine` has the untested GPUs too."""
    tested = {each.reading.slot for each in gpus if each.to_peers}
    for gpu in gpus:
        model, about = gpu.reading.gpu.sku, (gpu.reading.gpu,)
        siblings = [each for each in gpus if each is not gpu and each.reading.gpu.sku == model]
        if narrow := _narrow(gpu, siblings, expected_width):
            yield Finding("warning", narrow, about)
        alike = [each for each in siblings if each.width == gpu.width]
        slow = [
            _slow("copies from the host", gpu, alike, SLOW_HOST, lambda each: each.to_gpu),
            _slow("copies to the host", gpu, alike, SLOW_HOST, lambda each: each.from_gpu),
        ]
        # Over PCIe, a peer rate shows the topology more than the GPU. With bridges, the one fast peer may be untested.
        wiring, whole = _nvlinks(gpu.reading), all(each.slot in tested for each in machine if each.gpu.sku == model)
        if wiring == "switch" or (wiring and whole):
            alike = [each for each in siblings if _nvlinks(each.reading) == wiring]
            slow.append(_slow("peer copies", gpu, alike, SLOW_PEER, lambda each: best_peer_rate(each, gpus)))
        yield from (Finding("warning", detail, about) for detail in slow if detail)


def _narrow(gpu: Measured, siblings: Sequence[Measured], expected: int | None) -> str | None:
    if not gpu.width:
        return None
    text = f"its PCIe link is x{gpu.width} under load"
    if expected:
        return f"{text}, and x{expected} is expected" if gpu.width < expected else None
    if gpu.widest:
        return f"{text}, and has been x{gpu.widest}" if gpu.width < gpu.widest else None
    usual = median_low([each.width for each in siblings if each.width] or [0])
    if gpu.width < min(usual, gpu.max_width or 0):
        return f"{text}, against its siblings' x{usual} (if the slot is built that way, set agent.expected.pcie_width)"
    return None


def _slow(
    what: str, gpu: Measured, siblings: Sequence[Measured], share: float, rate_of: Callable[[Measured], float | None]
) -> str | None:
    rate, usual = rate_of(gpu), median_low([rate for each in siblings if (rate := rate_of(each))] or [0])
    if rate and rate < usual * share:
        return f"{what} are slow: {rate / 1e9:.1f} GB/s against its siblings' {usual / 1e9:.1f}"
    return None


def _nvlinks(reading: GpuReading) -> int | str:
    return "switch" if reading.nvswitch_links else sum(reading.nvlinks.values())


def best_peer_rate(gpu: Measured, gpus: Sequence[Measured]) -> float | None:
    """With its fastest peer, in the slower direction. A slow GPU then does not make its peers look slow."""
    inbound = [rate for each in gpus if (rate := each.to_peers.get(gpu.reading.slot))]
    return min(max(gpu.to_peers.values()), max(inbound)) if gpu.to_peers and inbound else None


def conclude(findings: Sequence[Finding], gpus: Sequence[Measured] = ()) -> Result:
    distinct = {each.message: each for each in findings}.values()
    findings = sorted(distinct, key=lambda each: (_WORST_FIRST.index(each.status), bool(each.gpus)))
    status = findings[0].status if findings else "ok"
    blamed = {gpu.pci for each in findings for gpu in each.gpus}
    passed = [each for each in gpus if each.tested_bytes and each.reading.gpu.pci not in blamed]
    # The same news of several GPUs is said once.
    subjects: dict[str, list[str]] = {}
    for each in findings:
        subjects.setdefault(each.detail, []).append(" to ".join(map(short_name, each.gpus)))
    parts = [_message(", ".join(names), detail) for detail, names in subjects.items()]
    if passed:
        total = sum(each.tested_bytes or 0 for each in passed)
        good = f"{plural(len(passed), 'GPU')} passed ({total / 2**30:,.1f} GiB of memory tested)"
        status = "ok" if status == "skipped" else status
        parts.insert(0 if status == "ok" else len(parts), good)
    elif status == "skipped":
        parts[0] = f"skipped: {parts[0]}"
    return Result(status, one_line("; ".join(parts), 500), tuple(findings), tuple(gpus))


def _message(subject: str, detail: str) -> str:
    return f"{subject}: {detail}" if subject else detail
