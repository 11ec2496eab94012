"""Tests idle NVIDIA GPUs under load through libcuda: their memory, their copy rates and the width of their links.

`supervisor` runs the test, `child` and `workload` call CUDA, and `verdict` judges what they measured.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from gpu_watchdog.model.snapshot import Snapshot
    from gpu_watchdog.probes.selftest.verdict import Finding, Measured

Status = Literal["ok", "skipped", "warning", "critical", "unknown"]

TIMEOUT = 300.0


class Result(NamedTuple):
    status: Status
    output: str
    """One line of at most 500 characters, with the worst news first."""
    findings: tuple["Finding", ...] = ()
    gpus: tuple["Measured", ...] = ()


async def run_selftest(
    read: Callable[[], Awaitable["Snapshot"]],
    host_root: Path,
    *,
    gpus: Collection[str] = (),
    lock: Path | None = None,
    timeout: float = TIMEOUT,
    pcie_width: int | None = None,
    widest: Mapping[str, int] | None = None,
) -> Result:
    """Test `gpus` (UUIDs, PCI addresses or indices), or with none every idle GPU. Cancelling it kills the children.

    `read` gives a fresh snapshot, and is called several times. Each child holds `lock` shared for as long as it lives.
    `pcie_width` is the width that the operator expects, and `widest` what each slot has had. It returns
    at most a few seconds after `timeout`.
    """
    # The children import this package too, and stay small without asyncio and pydantic.
    from gpu_watchdog.probes.selftest.supervisor import Supervisor

    return await Supervisor(read, host_root, gpus, lock, timeout).run(pcie_width, widest or {})
