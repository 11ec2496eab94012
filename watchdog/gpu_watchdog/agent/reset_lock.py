"""Keeps this node's other commands off the driver while the agent resets a GPU, through `reset.lock` in `state_dir`.

A command holds it shared, and the reset exclusively. Any user may read the file, so this is a record lock: unlike with
`flock`, only a writer can take it exclusively. Children do not inherit it, so one that is stuck in the driver cannot
put off for good the step that would free it.
"""

import asyncio
import fcntl
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

FILE = "reset.lock"


class ResetUnderWayError(Exception):
    def __init__(self) -> None:
        super().__init__("a GPU is being reset, so the driver was left alone; try again in a few minutes")


def create(state_dir: Path) -> None:
    # A full disk must not stop monitoring.
    with suppress(OSError):
        (state_dir / FILE).touch(0o644)
        (state_dir / FILE).chmod(0o644)


@contextmanager
def using_driver(state_dir: Path) -> Iterator[None]:
    """For a command. It never waits: it raises `ResetUnderWayError`, or goes on if it cannot open the file."""
    with _opened(state_dir, os.O_RDONLY) as lock:
        if not _take(lock, fcntl.LOCK_SH):
            raise ResetUnderWayError
        yield


def is_resetting(state_dir: Path) -> bool:
    """Not for use inside `using_driver` or `resetting`: closing the file ends all of a process's locks on it."""
    with _opened(state_dir, os.O_RDONLY) as lock:
        return not _take(lock, fcntl.LOCK_SH)


@asynccontextmanager
async def resetting(state_dir: Path, wait: float) -> AsyncIterator[bool]:
    """For the agent. Gives False if a command still uses the driver after `wait` seconds."""
    create(state_dir)
    deadline = time.monotonic() + wait
    with _opened(state_dir, os.O_WRONLY) as lock:
        while not (is_ours := _take(lock, fcntl.LOCK_EX)) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        yield is_ours


@contextmanager
def _opened(state_dir: Path, mode: int) -> Iterator[int | None]:
    with ExitStack() as stack:
        lock = None
        with suppress(OSError):
            stack.callback(os.close, lock := os.open(state_dir / FILE, mode | os.O_NONBLOCK))
        yield lock


def _take(lock: int | None, kind: int) -> bool:
    """False only if another process is in the way."""
    try:
        if lock is not None:
            fcntl.lockf(lock, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True
