"""`selftest`. As with `check`, its exit status can drain a node, so only a failed GPU may exit with 2."""

import asyncio
import os
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from gpu_watchdog.agent.pause import Pause
from gpu_watchdog.agent.reset_lock import ResetUnderWayError, using_driver
from gpu_watchdog.cli.options import Answer, Config, Form, Verdict, duration
from gpu_watchdog.cli.output import hard_timeout, ignore_broken_pipe, print_json, print_lines, print_table
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import Settings, load_settings
from gpu_watchdog.model.text import format_duration
from gpu_watchdog.probes.host import HostProbe, read_boot_id
from gpu_watchdog.probes.selftest import TIMEOUT, Result, run_selftest
from gpu_watchdog.probes.selftest.slurm_job import job_gpus
from gpu_watchdog.probes.selftest.verdict import Finding, Measured, best_peer_rate, conclude

_EXIT = {"ok": 0, "warning": 1, "critical": 2, "unknown": 3, "skipped": 3}
_HEADS = ("GPU", "PCI", "Tested GiB", "To GPU GB/s", "From GPU GB/s", "Best peer GB/s", "Link")
# Time to end the children, which the hard timeout cannot do.
_TO_CLEAN_UP = 10.0


def selftest(
    gpu: Annotated[
        list[str] | None,
        typer.Option("--gpu", metavar="GPU", help="Only this GPU: an index, UUID or PCI address. May be repeated."),
    ] = None,
    config: Config = None,
    output: Answer = Form.TABLE,
    timeout: Annotated[
        float | None, typer.Option(parser=duration, metavar="DURATION", help="Give up after this; 5m if not given.")
    ] = None,
) -> None:
    """Test this machine's idle GPUs under load through CUDA: their memory, copy rates and PCIe links.

    Exits 0 if they pass, 1 for a slow or narrow link, 2 for a failed GPU, and 3 if it could not run or was skipped.
    """
    names = [name.strip() for given in gpu or () for name in given.split(",")]
    if not all(names):
        raise typer.BadParameter("give an index, a UUID or a PCI address", param_hint="--gpu")
    seconds, node = TIMEOUT if timeout is None else timeout, None
    late = _unknown(f"no result in {format_duration(seconds)}")
    with hard_timeout(seconds + _TO_CLEAN_UP, lambda: _print(late, None, output), _EXIT["unknown"]):
        try:
            settings = load_settings(config)
            node = settings.agent.node
            with using_driver(settings.state_dir):
                result = asyncio.run(_run(settings, names, seconds))
        except ResetUnderWayError as error:
            result = _unknown(str(error))
        except ConfigError as error:
            result = _unknown(*error.problems)
        except Exception as error:  # A traceback would end with 1, which reads as a mere warning.
            result = _unknown(f"the test itself failed: {error!r}")
    _print(result, node, output)
    raise Verdict(_EXIT[result.status])


async def _run(settings: Settings, names: list[str], seconds: float) -> Result:
    agent, deadline = settings.agent, time.monotonic() + seconds
    pause = Pause(settings.state_dir, read_boot_id(agent.host_root))
    lock = pause.lock_path if os.access(pause.lock_path, os.R_OK) else None
    if lock:
        pause.hold()
        if pause.until(time.time()):
            return _unknown("the agent is paused, so a GPU may be being reset; see gpu-watchdog pause --end")
    probe = HostProbe(agent, lock, debounce=False, slow_start=seconds)
    try:
        if not names and "SLURM_JOB_ID" in os.environ:
            found = job_gpus(os.environ, await probe.read(), agent.host_root)
            if isinstance(found, Finding):
                return conclude([found])
            names = found
        left, width = deadline - time.monotonic(), agent.expected.pcie_width
        return await run_selftest(probe.read, agent.host_root, gpus=names, lock=lock, timeout=left, pcie_width=width)
    finally:
        await probe.close()


def _unknown(*problems: str) -> Result:
    return conclude([Finding("unknown", problem) for problem in problems])


def _print(result: Result, node: str | None, output: Form) -> None:
    with ignore_broken_pipe():
        if output is Form.JSON:
            findings = [
                {"status": each.status, "message": each.message, "gpus": [gpu.model_dump() for gpu in each.gpus]}
                for each in result.findings
            ]
            gpus = [_fields(each) for each in result.gpus]
            print_json(
                {"node": node, "status": result.status, "summary": result.output, "findings": findings, "gpus": gpus}
            )
        else:
            _print_text(result)


def _print_text(result: Result) -> None:
    tested = [each for each in result.gpus if each.to_gpu]
    name = "unknown" if result.status == "skipped" else result.status
    # Nagios reads what follows a bar, on any line, as performance data.
    print(f"GPU {name.upper()}: {result.output}".replace("|", "¦") + f" | tested={len(tested)}")
    if tested:
        print()
        print_table(_HEADS, (_cells(each, tested) for each in tested))
    if len(result.findings) > 1:
        print_lines(["", *(f"{each.status.upper()}: {each.message}".replace("|", "¦") for each in result.findings)])


def _cells(gpu: Measured, gpus: Sequence[Measured]) -> list[object]:
    rates = (rate and f"{rate / 1e9:.1f}" for rate in (gpu.to_gpu, gpu.from_gpu, best_peer_rate(gpu, gpus)))
    size = gpu.tested_bytes and f"{gpu.tested_bytes / 2**30:.1f}"
    return [gpu.reading.gpu.index, gpu.reading.gpu.pci, size, *rates, gpu.width and f"x{gpu.width}"]


def _fields(gpu: Measured) -> dict[str, Any]:
    rates = {"to_gpu": gpu.to_gpu, "from_gpu": gpu.from_gpu, "to_peers": gpu.to_peers}
    return {
        "gpu": gpu.reading.gpu.model_dump(),
        "tested_bytes": gpu.tested_bytes,
        "bytes_per_second": rates,
        "pcie_width": gpu.width,
    }
