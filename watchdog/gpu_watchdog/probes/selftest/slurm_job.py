"""Finds the GPUs of the Slurm job in whose epilog or prolog the self-test runs.

Another job's GPU may have no process for a while, so being idle is not enough there.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.probes.selftest.verdict import Finding
from gpu_watchdog.probes.sysfs import read_text


def job_gpus(env: Mapping[str, str], snapshot: Snapshot, host_root: Path) -> list[str] | Finding:
    """Their UUIDs or indices, or why there is nothing to test."""
    if (visible := env.get("CUDA_VISIBLE_DEVICES", "")).startswith("GPU-"):
        return visible.split(",")
    if not (numbers := re.findall(r"\d+", env.get("SLURM_JOB_GPUS", ""))):
        return Finding("skipped", "SLURM_JOB_GPUS names no GPU of this job; --gpu names others")
    if any(each.sharing == "mig" for each in snapshot.gpus):
        return Finding("skipped", "Slurm numbers MIG instances among the GPUs; name the GPUs with --gpu")
    # Slurm's number is the driver's index with AutoDetect, and usually the N of /dev/nvidiaN without it.
    for each in snapshot.gpus:
        information = read_text(host_root / "proc/driver/nvidia/gpus" / each.slot / "information") or ""
        minor = re.search(r"^Device Minor:\s*(\d+)", information, re.MULTILINE)
        if minor and each.gpu.index is not None and (minor[1] in numbers) != (str(each.gpu.index) in numbers):
            clash = f"GPU {each.gpu.index} is /dev/nvidia{minor[1]}"
            return Finding("unknown", f"Slurm's GPU numbers are ambiguous here ({clash}); name the GPUs with --gpu")
    return numbers
