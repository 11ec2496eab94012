"""The process that calls CUDA for the self-test. It reads one step from each line, and answers each with one line.

A step is a JSON list of a name and PCI addresses. An answer has `value`, or `failure` (its kind) and `detail`.
"""

import json
import signal
import sys
from ctypes import CDLL, c_ulong
from pathlib import Path
from typing import Any

from gpu_watchdog.probes.cuda_child import Cuda, CudaError, devices
from gpu_watchdog.probes.driver_files import hold_locks
from gpu_watchdog.probes.selftest.workload import FUNCTIONS, Device, WrongDataError

_PR_SET_PDEATHSIG = 1
# Any other error, such as UNKNOWN or LAUNCH_FAILED, may as well come from the driver or the host.
_FAILURES = {
    34: "no_library",  # STUB_LIBRARY
    100: "absent",  # NO_DEVICE
    214: "hardware",  # ECC_UNCORRECTABLE
    220: "hardware",  # NVLINK_UNCORRECTABLE
    226: "hardware",  # CONTAINED
}


class StepError(Exception):
    """The arguments are the kind of failure and its detail."""


class Steps:
    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self._ordinals: dict[str, int] = {}
        self._devices: dict[str, Device] = {}

    def start(self, *addresses: str) -> None:
        """This creates no context."""
        try:
            self._cuda = Cuda(self._host_root)
        except FileNotFoundError:
            raise StepError("no_library", "there is no CUDA library (libcuda.so.1)") from None
        except OSError as error:
            raise StepError("no_library", f"the CUDA library cannot be loaded: {error}") from None
        if lacks := [name for name in FUNCTIONS if not hasattr(self._cuda.library, name)]:
            raise StepError("no_library", f"the CUDA library lacks {lacks[0]}")
        self._ordinals = {each["pci"]: ordinal for ordinal, each in enumerate(devices(self._cuda))}
        if absent := [pci for pci in addresses if pci not in self._ordinals]:
            raise StepError("absent", f"CUDA does not list {absent[0]}")

    def host(self, pci: str) -> tuple[float, float]:
        return self._device(pci).host_rates()

    def memory(self, pci: str) -> int:
        return self._device(pci).test_memory()

    def peer(self, source: str, target: str) -> float | None:
        return self._device(source).copy_to(self._device(target))

    def _device(self, pci: str) -> Device:
        if pci not in self._devices:
            self._devices[pci] = Device(self._cuda, self._ordinals[pci])
        return self._devices[pci]

    def answer(self, name: str, *addresses: str) -> dict[str, Any]:
        try:
            return {"value": getattr(self, name)(*addresses)}
        except StepError as error:
            failure, detail = error.args
        except CudaError as error:
            failure, detail = _FAILURES.get(error.code, "error"), str(error)
        except WrongDataError as error:
            failure, detail = "hardware", f"wrong data: {error}"
        return {"failure": failure, "detail": detail}


def main() -> None:
    # A supervisor that is killed, as by an epilog's timeout, must not leave the GPU's memory taken.
    CDLL(None).prctl(_PR_SET_PDEATHSIG, c_ulong(signal.SIGKILL))
    hold_locks()
    steps = Steps(Path(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(steps.answer(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
