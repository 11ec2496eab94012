"""What the follower needs from a kind of log, and how one waits for it to grow without polling."""

import asyncio
import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, ConfigDict

_MODIFY, _MOVED_TO, _CREATE = 0x2, 0x80, 0x100


class Cursor(BaseModel):
    """How far a log has been read. Store it in the same write as the events that came before it."""

    model_config = ConfigDict(frozen=True)

    boot_id: str
    position: int = 0
    """The number of the next /dev/kmsg record, or an offset in a text log."""
    inode: int | None = None
    """Of a text log; None for /dev/kmsg."""
    checksum: int = 0
    """Of the text just before `position`, which shows whether it is still the same file."""


class Source(Protocol):
    """Every method but `wait` returns without waiting for the log. Failures are OSError."""

    def read(self) -> list[str] | None:
        """A bounded number of further lines, perhaps none; None at the end of what has been logged."""

    def cursor(self) -> Cursor: ...

    async def wait(self) -> None:
        """Return when there may be more to read."""

    def close(self) -> None: ...


async def readable(descriptor: int, or_else: Callable[[], bool] | None = None) -> None:
    """It also returns once `or_else` is true, which is asked each second.

    The reader is removed again at once: left in place, it would spin while the caller is busy with a batch.
    """
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    timer: asyncio.TimerHandle | None

    def look() -> None:
        nonlocal timer
        timer = loop.call_later(1, look)
        if or_else and or_else():
            ready.set()

    timer = loop.call_later(1, look) if or_else else None
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
        if timer:
            timer.cancel()


class FileWatch:
    """inotify on a file and on its name. A look each second covers what that misses, as on a network file system."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._libc = ctypes.CDLL(None)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: set[int] = set()

    async def wait(self, has_changed: Callable[[], bool]) -> None:
        watches = {self._watch(self._path, _MODIFY), self._watch(self._path.parent, _CREATE | _MOVED_TO)}
        before, self._watches = self._watches, watches
        for stale in before - watches:
            self._libc.inotify_rm_watch(self._descriptor, stale)
        if watches != before:
            return  # What was written before a watch was set raised no event, so the caller must read again.
        if -1 in watches:
            await asyncio.sleep(0.1)  # The file is between rotations, or the system is out of watches.
            return
        await readable(self._descriptor, has_changed)
        with contextlib.suppress(BlockingIOError):
            os.read(self._descriptor, 65_536)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _watch(self, path: Path, changes: int) -> int:
        return int(self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), changes))
