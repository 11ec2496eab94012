"""Reads all the driver's GPUs into the fields of a `Snapshot`. One bad GPU does not keep it from reading the others."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from gpu_watchdog.probes.nvml.calls import LOST, Calls, LostError, function, structure
from gpu_watchdog.probes.nvml.device import RARE_EVERY, SLOW_EVERY, Device
from gpu_watchdog.probes.nvml.library import Library
from gpu_watchdog.probes.nvml.topics import Fields

DRIVER_PROBLEMS = {
    4: "no_permission",
    9: "not_loaded",
    10: "not_ready",
    12: "not_loaded",
    18: "mismatch",
    27: "not_ready",
}
_NO_HANDLE = LOST | {8: "insufficient_power", 11: "interrupts", 14: "corrupted_inforom", 999: "unknown_error"}
_XID = 0x8
# Besides Xids: double-bit errors, MIG changes, retirement and its failure, poison, unavailability and recovery actions.
_EVENTS = _XID | 0x2 | 0x100 | 0x400 | 0x800 | 0x1000 | 0x2000 | 0x4000 | 0x8000
_EVENTS_AT_ONCE = 1000


class Reader:
    def __init__(self, library: Library, progress: Callable[[], None]) -> None:
        """Attaching a GPU can take seconds, so `progress` is called before each, for a deadline of its own."""
        if not hasattr(pynvml, "nvmlDeviceGetRepairStatus"):
            raise ImportError("nvidia-ml-py is older than 13.580, and would hide several readings; upgrade it")
        library.load()
        pynvml.nvmlInit()
        self._library, self._progress = library, progress
        self._devices: dict[int | None, Device] = {}
        """By the address in the handle."""
        self._refusals: dict[int, Any] = {}
        self._count = self._polls = 0
        self._version = self._event_set = None
        self._handle, self._event = ctypes.c_void_p(), structure("c_nvmlEventData_t")()
        with suppress(pynvml.NVMLError):
            self._version = pynvml.nvmlSystemGetDriverVersion()
        with suppress(pynvml.NVMLError):
            self._event_set = pynvml.nvmlEventSetCreate()

    def read(self) -> Fields:
        snapshot: Fields = {"gpus": [], "nameless": [], "xids": self._events()}
        count = pynvml.nvmlDeviceGetCount()
        # Asking again for a GPU that failed to start makes the driver try again, which is slow and fills the log.
        if count != self._count or self._polls % SLOW_EVERY == 0:
            self._refusals.clear()
        for index in range(count):
            if not self._polls:
                self._progress()
            try:
                snapshot["gpus"].append(self._read(self._device(index), index))
            except LostError as error:
                snapshot["nameless"].append(str(error))
            except pynvml.NVMLError as error:
                self._refusals[index] = error.value
                if error.value in _NO_HANDLE:
                    snapshot["nameless"].append(_NO_HANDLE[error.value])
                else:
                    snapshot["driver"] = problem(error, f"GPU {index}: ")
        # The Xid that explains a memory error may have come while the counters were read.
        if any(each.get("ecc", {}).get("uncorrected") for each in snapshot["gpus"]):
            snapshot["xids"] += self._events()
        self._count, self._polls = count, self._polls + 1
        if self._polls % RARE_EVERY == 0 and self._library.is_replaced():
            snapshot["upgraded"] = True
        return snapshot

    def close(self) -> None:
        with suppress(pynvml.NVMLError):
            if self._event_set:
                pynvml.nvmlEventSetFree(self._event_set)
            pynvml.nvmlShutdown()

    def _read(self, device: Device, index: int) -> Fields:
        try:
            return device.read(index, self._polls)
        except LostError as error:
            device.stale = True
            return {"gpu": device.gpu | {"index": index}, "lost": str(error)}

    def _device(self, index: int) -> Device:
        """Indices shift, so the handle and its UUID are asked for at every poll."""
        if index in self._refusals:
            raise pynvml.NVMLError(self._refusals[index])
        if error := function("nvmlDeviceGetHandleByIndex_v2")(index, ctypes.byref(self._handle)):
            raise pynvml.NVMLError(error)
        device = self._devices.get(address := self._handle.value)
        calls = device.calls if device else Calls(ctypes.c_void_p(address))
        uuid = calls.uuid()
        if device is None or uuid not in (None, device.gpu["uuid"]):
            device = self._devices[address] = Device(calls, uuid, self._version)
            # With one unsupported bit, nothing at all would be registered.
            if self._event_set and (wanted := _EVENTS & (calls.get("SupportedEventTypes") or 0)):
                with suppress(pynvml.NVMLError):
                    pynvml.nvmlDeviceRegisterEvents(calls.handle, wanted, self._event_set)
        return device

    def _events(self) -> list[tuple[str, int]]:
        """The Xids since the last poll. Any event has its GPU read in full."""
        xids, event = [], self._event
        for _ in range(_EVENTS_AT_ONCE if self._event_set else 0):
            # An empty set answers with a time-out.
            if function("nvmlEventSetWait_v2")(self._event_set, ctypes.byref(event), 0):
                break
            if device := self._devices.get(ctypes.cast(event.device, ctypes.c_void_p).value):
                device.stale = True
                # 999 stands for an Xid that NVML does not know; the kernel log has its number.
                if event.eventType == _XID and event.eventData != 999:
                    xids.append((device.gpu["pci"] or "", event.eventData))
        return xids


def problem(error: Any, prefix: str = "") -> Fields:
    detail = f"{prefix}{error} (NVML error {error.value})"
    return {"reason": DRIVER_PROBLEMS.get(error.value, "failed"), "detail": detail}
