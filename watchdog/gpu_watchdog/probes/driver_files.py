"""Finds NVIDIA's libraries and nvidia-smi below `host_root`, for an agent that no NVIDIA runtime has given them to.

Only the children load a library, and each searches anew. So the agent itself keeps nothing open below the driver's
mount, and the next child uses a driver that has been installed or upgraded meanwhile.
"""

import fcntl
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import CDLL
from pathlib import Path
from typing import NamedTuple

from gpu_watchdog.probes.sysfs import read_text

NVML, CUDA = "libnvidia-ml.so.1", "libcuda.so.1"
_OPERATOR, _GKE = "run/nvidia/driver", "home/kubernetes/bin/nvidia"
# usr/lib comes after usr/lib64, since RHEL keeps the 32-bit library there.
_LIBRARY_FOLDERS = (
    f"{_GKE}/lib64",
    "usr/lib/{machine}-linux-gnu",
    "usr/lib/{machine}-linux-gnu/nvidia/current",
    "usr/lib64",
    "usr/lib",
    "usr/local/lib",
    "usr/local/glibc/usr/lib",
)
_PROGRAM_FOLDERS = ("usr/bin", "usr/sbin", "bin", "sbin", "usr/local/bin", "opt/bin")
_MAX_LINKS = 40
# In a mount namespace that ends with it. A reset writes to the PCI devices, so it gets this process's own /sys.
_IN_ROOT = ("unshare", "--mount", "sh", "-c", 'mount --rbind /sys "$1/sys" && exec chroot "$@"', "nvidia-smi")
_IN_ROOT_NEEDS = ("unshare", "sh", "mount", "chroot")


class Driver(NamedTuple):
    root: Path
    """What its absolute links start from: the host's root, or that of the GPU Operator's driver container."""
    folder: str
    """Of its libraries, below `root`."""
    nvml: Path

    @property
    def version(self) -> str | None:
        found = re.fullmatch(r"libnvidia-ml\.so\.(\d+\.[\d.]+)", self.nvml.name)
        return found[1] if found else None


class Smi(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    needs: list[str]
    """Its own file, and then the programs that start it."""


def installed(host_root: Path) -> Iterator[Driver]:
    machine = os.uname().machine
    for root in (_resolve(host_root, _OPERATOR), host_root):
        for pattern in _LIBRARY_FOLDERS:
            if nvml := _file(root, f"{(folder := pattern.format(machine=machine))}/{NVML}"):
                yield Driver(root, folder, nvml)


def module_version(host_root: Path) -> str | None:
    return read_text(host_root / "sys/module/nvidia/version")


def find(host_root: Path) -> Driver | None:
    """Of several, the one that fits the kernel module: the files of an earlier driver may be left."""
    drivers, module = list(installed(host_root)), module_version(host_root)
    return min(drivers, key=lambda driver: bool(module) and driver.version != module, default=None)


def is_in_place(host_root: Path) -> bool:
    """Whether the kernel module is loaded, and the driver container, if the node has one, has mounted its files."""
    if read_text(host_root / "sys/module/nvidia/initstate") != "live":
        return False
    fitting = (module_version(host_root), None)
    return any(each.version in fitting for each in installed(host_root)) or not os.access(
        host_root / _OPERATOR, os.F_OK
    )


def load(name: str, host_root: Path) -> CDLL:
    """`NVML` or `CUDA`. Raises FileNotFoundError if there is none, and OSError if the host's cannot be loaded.

    The host's library folder never goes on the loader's path, since it has the host's C library too.
    """
    error: OSError = FileNotFoundError(f"{name} is neither on the library path nor below {host_root}")
    if _is_own(host_root):
        with suppress(OSError):
            return CDLL(name)
    if (driver := find(host_root)) and (path := _file(driver.root, f"{driver.folder}/{name}")):
        try:
            return CDLL(str(path))
        except OSError as failure:
            error = failure
    try:
        return CDLL(name)
    except OSError:
        raise error from None


def child_argv(module: str, host_root: Path, lock: Path | None) -> list[str]:
    """The command for a module of `probes` that loads a library, and holds `lock` shared for as long as it lives."""
    return [sys.executable, "-P", "-m", f"gpu_watchdog.probes.{module}", str(host_root), *([str(lock)] if lock else [])]


def hold_locks() -> None:
    """For a child that `child_argv` has started. As the agent does, it goes on if a full disk has no room for one."""
    for lock in sys.argv[2:]:
        with suppress(OSError):
            fcntl.flock(os.open(lock, os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def find_smi(host_root: Path) -> Smi | None:
    """One from below `host_root` runs in its own root, where it reaches nvidia-persistenced and its own libraries."""
    import shutil  # The children stay smaller without it.

    own = Smi(["nvidia-smi"], {}, ["nvidia-smi"]) if shutil.which("nvidia-smi") else None
    if (own and _is_own(host_root)) or not (driver := find(host_root)):
        return own
    for folder in [f"{_GKE}/bin"] if driver.folder.startswith(_GKE) else _PROGRAM_FOLDERS:
        if program := _file(driver.root, f"{folder}/nvidia-smi"):
            inside, env = f"/{folder}/nvidia-smi", {"LD_LIBRARY_PATH": f"/{driver.folder}"}
            if _is_own(driver.root):
                return Smi([inside], env, [inside])
            return Smi([*_IN_ROOT, str(driver.root), inside], env, [str(program), *_IN_ROOT_NEEDS])
    return own


def _is_own(root: Path) -> bool:
    return root == Path("/")


def _file(root: Path, path: str) -> Path | None:
    """NVIDIA's runtime leaves empty files behind where it once mounted the driver's."""
    with suppress(OSError):
        if (found := _resolve(root, path)).is_file() and found.stat().st_size:
            return found
    return None


def _resolve(root: Path, path: str) -> Path:
    """Follow links as a process with this root would. The kernel would lead an absolute one into our own files."""
    done: list[str] = []
    left, links = path.split("/"), 0
    while left:
        if (name := left.pop(0)) == "..":
            del done[-1:]
        elif name not in ("", "."):
            try:
                target = os.readlink("/".join((str(root), *done, name)))  # noqa: PTH115 - a Path costs more than the call
            except OSError:
                done.append(name)
                continue
            if (links := links + 1) > _MAX_LINKS:
                return Path(os.devnull)
            done, left = [] if target.startswith("/") else done, [*target.split("/"), *left]
    return root.joinpath(*done)
