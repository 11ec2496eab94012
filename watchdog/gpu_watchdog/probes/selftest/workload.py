"""The self-test's work on one GPU, made of copies alone: a kernel would need NVIDIA's compiler library as well.

Data moves in blocks through pinned host memory, and the C library compares it, so Python only counts the blocks.
"""

import random
from collections.abc import Callable, Iterator
from ctypes import CDLL, byref, c_float, c_int, c_size_t, c_uint64, c_void_p, memmove, string_at

from gpu_watchdog.probes.cuda_child import Cuda

FUNCTIONS = (
    "cuInit",
    "cuGetErrorName",
    "cuDeviceGetCount",
    "cuDeviceGet",
    "cuDeviceGetPCIBusId",
    "cuDeviceTotalMem_v2",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuMemGetInfo_v2",
    "cuMemAlloc_v2",
    "cuMemAllocHost_v2",
    "cuMemcpyHtoD_v2",
    "cuMemcpyDtoH_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyPeerAsync",
    "cuDeviceCanAccessPeer",
    "cuCtxEnablePeerAccess",
    "cuCtxDisablePeerAccess",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventSynchronize",
    # Its _v2 is only in drivers for CUDA 12.8 and later, which still have this one.
    "cuEventElapsedTime",
)
_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED
_SHARE = 0.9
_MOST_OF_HOST = 2**30
_BLOCK = 16 * 2**20
# Block N holds the pattern from N times this offset on, so that no two blocks are alike.
_SHIFT = 256
_ROUNDS, _COPIES = 5, 8
_INVERT = bytes(range(255, -1, -1))
_PAGE = 4096
_memcmp = CDLL(None).memcmp


class WrongDataError(Exception):
    pass


class Device:
    def __init__(self, call: Cuda, ordinal: int) -> None:
        """Creates the GPU's context. Nothing is freed: the end of the process does that."""
        self._call, self._handle, self._context = call, c_int(), c_void_p()
        call("cuDeviceGet", byref(self._handle), ordinal)
        call("cuDevicePrimaryCtxRetain", byref(self._context), self._handle)
        self._enter()
        free, total, integrated = c_size_t(), c_size_t(), c_int()
        call("cuMemGetInfo_v2", byref(free), byref(total))
        call("cuDeviceGetAttribute", byref(integrated), _INTEGRATED, self._handle)
        # An integrated GPU's memory is the host's, which must not run out.
        room = min(free.value // 4, _MOST_OF_HOST) if integrated else int(free.value * _SHARE)
        self._size = max(min(_BLOCK, room // 16 // _PAGE * _PAGE), _PAGE)
        self._count = room // self._size
        self._pattern_size = self._size + self._count * _SHIFT
        self._pattern, self._readback = self._pinned(self._pattern_size), self._pinned(self._size)
        self._first = self._allocate()
        self._start, self._end = c_void_p(), c_void_p()
        for event in (self._start, self._end):
            call("cuEventCreate", byref(event), 0)

    def host_rates(self) -> tuple[float, float]:
        """Bytes a second to the GPU, and from it."""
        self._enter()
        call, host, size = self._call, c_void_p(self._readback), c_size_t(self._size)
        return (
            self._rate(self._size, lambda: call("cuMemcpyHtoDAsync_v2", self._first, host, size, None)),
            self._rate(self._size, lambda: call("cuMemcpyDtoHAsync_v2", host, self._first, size, None)),
        )

    def test_memory(self) -> int:
        """Returns the number of bytes tested."""
        self._enter()
        blocks = [self._first, *(self._allocate() for _ in range(self._count - 1))]
        for name, pattern in _patterns(self._pattern_size):
            memmove(self._pattern, pattern, len(pattern))
            # All is written before any is read, so that the cache cannot answer, and two addresses of one cell show.
            for number, block in enumerate(blocks):
                self._write(block, self._pattern + number * _SHIFT, self._size)
            for number, block in enumerate(blocks):
                if wrong := self._compare(block, self._pattern + number * _SHIFT, self._size, number * self._size):
                    raise WrongDataError(f"{wrong}, in the {name} pattern")
        return len(blocks) * self._size

    def copy_to(self, peer: "Device") -> float | None:
        """Bytes a second, or None if the two GPUs have no direct path."""
        call, direct, size = self._call, c_int(), min(self._size, peer._size)
        call("cuDeviceCanAccessPeer", byref(direct), self._handle, peer._handle)
        if not direct:
            return None
        # Fresh data, so that what an earlier copy left on the peer cannot pass.
        memmove(self._pattern, random.randbytes(size), size)
        self._enter()
        self._write(self._first, self._pattern, size)
        call("cuCtxEnablePeerAccess", peer._context, 0)
        route = peer._first, peer._context, self._first, self._context
        rate = self._rate(size, lambda: call("cuMemcpyPeerAsync", *route, c_size_t(size), None))
        # Without an NVSwitch, a GPU may have only eight peers at a time.
        call("cuCtxDisablePeerAccess", peer._context)
        peer._enter()
        if wrong := peer._compare(peer._first, self._pattern, size, 0):
            raise WrongDataError(wrong)
        return rate

    def _enter(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def _allocate(self) -> c_uint64:
        block = c_uint64()
        self._call("cuMemAlloc_v2", byref(block), c_size_t(self._size))
        return block

    def _pinned(self, size: int) -> int:
        buffer = c_void_p()
        self._call("cuMemAllocHost_v2", byref(buffer), c_size_t(size))
        return buffer.value or 0

    def _write(self, block: c_uint64, source: int, size: int) -> None:
        self._call("cuMemcpyHtoD_v2", block, c_void_p(source), c_size_t(size))

    def _compare(self, block: c_uint64, expected: int, size: int, base: int) -> str | None:
        """The first byte of the block that is wrong, if there is one."""
        self._call("cuMemcpyDtoH_v2", c_void_p(self._readback), block, c_size_t(size))
        if not _memcmp(c_void_p(self._readback), c_void_p(expected), c_size_t(size)):
            return None
        pairs = enumerate(zip(string_at(expected, size), string_at(self._readback, size), strict=True), base)
        return next(
            f"wrote {wrote:#04x}, read {read:#04x} at byte {at:,}" for at, (wrote, read) in pairs if wrote != read
        )

    def _rate(self, size: int, copy: Callable[[], None]) -> float:
        """The best of several rounds by the GPU's own clock, since a busy host only ever slows one down."""
        times, milliseconds = [], c_float()
        for _ in range(_ROUNDS):
            self._call("cuEventRecord", self._start, None)
            for _ in range(_COPIES):
                copy()
            self._call("cuEventRecord", self._end, None)
            self._call("cuEventSynchronize", self._end)
            self._call("cuEventElapsedTime", byref(milliseconds), self._start, self._end)
            times.append(milliseconds.value)
        self._call("cuCtxSynchronize")
        return size * _COPIES * 1000 / max(min(times), 1e-6)


def _patterns(size: int) -> Iterator[tuple[str, bytes]]:
    """The last two depend on the address, and between them set every bit to both 0 and 1."""
    yield "checkerboard", (b"\x55" * 8 + b"\xaa" * 8) * (size // 16)
    noise = random.Random(0).randbytes(size)
    yield "address", noise
    yield "inverted address", noise.translate(_INVERT)
