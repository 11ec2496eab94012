"""The short-lived process that asks CUDA for its devices, and prints a `CudaView`.

It creates no context, so it takes no GPU memory and cannot keep a job off a card in exclusive mode.
"""

import json
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, create_string_buffer
from pathlib import Path
from typing import Any

from gpu_watchdog.probes import driver_files


class CudaError(Exception):
    def __init__(self, function: str, name: str, code: int) -> None:
        super().__init__(f"{function}: {name} ({code})")
        self.code = code


class Cuda:
    """The driver's library. Loading raises OSError if there is none."""

    def __init__(self, host_root: Path) -> None:
        self.library = driver_files.load(driver_files.CUDA, host_root)

    def __call__(self, function: str, *arguments: object) -> None:
        """A plain integer is passed as a C int, so give sizes, pointers and handles their ctypes type."""
        if code := getattr(self.library, function)(*arguments):
            name = c_char_p()
            self.library.cuGetErrorName(code, byref(name))
            raise CudaError(function, (name.value or b"error").decode(errors="replace"), code)


def devices(call: Cuda) -> list[dict[str, Any]]:
    """Start CUDA, and list its devices by ordinal."""
    count, device, memory, address = c_int(), c_int(), c_size_t(), create_string_buffer(32)
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    found = []
    for ordinal in range(count.value):
        call("cuDeviceGet", byref(device), ordinal)
        call("cuDeviceGetPCIBusId", address, len(address), device)
        call("cuDeviceTotalMem_v2", byref(memory), device)
        domain, _, rest = address.value.decode().lower().partition(":")
        found.append({"pci": f"{int(domain, 16):04x}:{rest}", "memory_bytes": memory.value})
    return found


def main() -> None:
    driver_files.hold_locks()
    # The question is what a job with the whole node would see.
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        os.environ.pop(name, None)
    view: dict[str, Any]
    try:
        view = {"devices": devices(Cuda(Path(sys.argv[1])))}
    except OSError:
        view = {}
    except CudaError as error:
        view = {"error": str(error)}
    print(json.dumps(view))


if __name__ == "__main__":
    main()
