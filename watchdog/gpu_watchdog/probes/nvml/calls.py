"""Calls into NVML one at a time, since support varies by call, device and driver.

The binding sets up every call anew, in Python, which costs several times the call. So a call with an answer of fixed
size is set up once, from the binding's structure, and goes straight to the library.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from struct import Struct
from typing import Any

import pynvml

UNKNOWN = 999
_TOO_SMALL, _NO_FUNCTION = 7, 13
UNSUPPORTED = (3, _NO_FUNCTION, 25, 26)
LOST = {15: "fell_off_bus", 16: "reset_required"}
# nvmlFieldValue_t: id, scope, two times, the value's type, a status, and the value; then the value by its type.
_ASKED, _ANSWERED = Struct("II32x"), "24xII8s"
_VALUES = dict(enumerate(map(Struct, "dILQqiH")))
_UNREPAIRABLE_V1 = 1 << 24 | 8
_NOT_AVAILABLE = 2**64 - 1
_MOST_BATCHES = 16

FieldId = int | tuple[int, int]


class LostError(Exception):
    """The GPU does not answer. The argument is the reason."""


@cache
def function(name: str) -> Callable[..., int]:
    """The library's own, which returns a status."""
    return getattr(pynvml.nvmlLib, name, lambda *args: _NO_FUNCTION)


@cache
def structure(name: str) -> Any:
    """The binding's layout, without its Python code for each access to a member."""
    return type(name, (ctypes.Structure,), {"_fields_": getattr(pynvml, name)._fields_})


class Calls:
    """The calls on one handle. Whatever cannot be read is None."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.error = 0
        """Of the last call."""
        self._ready: dict[object, tuple[Callable[[], int], Any]] = {}
        self._batch = lru_cache(_MOST_BATCHES)(partial(_Batch, handle))

    def get(self, name: str, *args: object) -> Any:
        """Through the binding, for answers of any shape."""
        self.error = 0
        try:
            return getattr(pynvml, f"nvmlDeviceGet{name}")(self.handle, *args)
        except pynvml.NVMLError as error:
            self.error = error.value
            return self._failed()

    def number(self, name: str, *args: int) -> Any:
        """For calls that answer with one unsigned number. The room suits 32 and 64 bits, on little-endian machines."""
        call, answer = self._ready.get((name, args)) or self._prepare((name, args), name, ctypes.c_uint64(), *args)
        self.error = call()
        return self._failed() if self.error else answer.value

    def first(self, names: Sequence[str]) -> Any:
        """The number from the newest form of a call that works."""
        for name in names:
            if (value := self.number(name)) is not None:
                return value
        return None

    def fill(self, name: str, struct: str, version: str | None = None) -> Any:
        """For calls that fill in a structure. The next such call overwrites it."""
        if not (ready := self._ready.get(struct)):
            empty = structure(struct)(**{"version": getattr(pynvml, version)} if version else {})
            ready = self._prepare(struct, name, empty)
        self.error = ready[0]()
        return self._failed() if self.error else ready[1]

    def uuid(self) -> Any:
        if not (ready := self._ready.get("UUID")):
            text = ctypes.create_string_buffer(pynvml.NVML_DEVICE_UUID_V2_BUFFER_SIZE)
            ready = self._ready["UUID"] = partial(function("nvmlDeviceGetUUID"), self.handle, text, len(text)), text
        self.error = ready[0]()
        return self._failed() if self.error else ready[1].value.decode()

    def processes(self, name: str) -> Any:
        """Each pid with its memory, which not every driver gives."""
        call, count, found = function(f"nvmlDeviceGet{name}"), ctypes.c_uint(), None
        self.error = call(self.handle, ctypes.byref(count), None)
        if self.error == _TOO_SMALL:
            # With room for those that start meanwhile.
            count.value = 2 * count.value + 5
            found = (structure("c_nvmlProcessInfo_v2_t") * count.value)()
            self.error = call(self.handle, ctypes.byref(count), found)
        if self.error:
            return self._failed()
        listed = found[: count.value] if found else ()
        return [(each.pid, None if each.usedGpuMemory == _NOT_AVAILABLE else each.usedGpuMemory) for each in listed]

    def unrepairable_memory(self) -> int | None:
        """NVIDIA's binding puts a version before the flag, and its newer header does not. This suits both layouts."""
        words = (ctypes.c_uint * 2)(_UNREPAIRABLE_V1, 0)
        if function("nvmlDeviceGetUnrepairableMemoryFlag_v1")(self.handle, words):
            return None
        return int(words[1] if words[0] == _UNREPAIRABLE_V1 else words[0])

    def fields(self, ids: tuple[FieldId, ...]) -> dict[Any, int]:
        """Those that can be read. While they stay the same, so does the result: do not edit it."""
        if not ids:
            return {}
        batch = self._batch(ids)
        batch.room.raw = batch.request
        self.error = batch.call()
        return self._failed() or {} if self.error else batch.values()

    def _prepare(self, key: object, name: str, answer: Any, *args: int) -> tuple[Callable[[], int], Any]:
        call = partial(function(f"nvmlDeviceGet{name}"), self.handle, *args, ctypes.byref(answer))
        return self._ready.setdefault(key, (call, answer))

    def _failed(self) -> Any:
        if self.error in LOST:
            raise LostError(LOST[self.error])


class _Batch:
    def __init__(self, handle: Any, ids: Sequence[FieldId]) -> None:
        self.request = b"".join(_ASKED.pack(*(key if isinstance(key, tuple) else (key, 0))) for key in ids)
        self.room = ctypes.create_string_buffer(len(self.request))
        self.call = partial(function("nvmlDeviceGetFieldValues"), handle, len(ids), self.room)
        self._ids, self._unpack = ids, Struct(_ANSWERED * len(ids)).unpack
        self._answer: tuple[Any, ...] = ()
        self._values: dict[Any, int] = {}

    def values(self) -> dict[Any, int]:
        """The batch succeeds even if its fields fail, and a failed field holds a healthy-looking zero."""
        if (answer := self._unpack(self.room)) != self._answer:
            values = {}
            for key, kind, status, value in zip(self._ids, answer[::3], answer[1::3], answer[2::3], strict=True):
                if status == 0 and kind in _VALUES:
                    values[key] = int(_VALUES[kind].unpack_from(value)[0])
                elif status in LOST:
                    raise LostError(LOST[status])
            self._answer, self._values = answer, values
        return self._values
