"""Follows the kernel log for the agent, or reads it once for a single poll."""

import asyncio
import contextlib
import errno
import stat
import time
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import NamedTuple

from gpu_watchdog.probes.kernel_log.kmsg import Kmsg
from gpu_watchdog.probes.kernel_log.parser import Parser
from gpu_watchdog.probes.kernel_log.records import Record
from gpu_watchdog.probes.kernel_log.source import Cursor, Source
from gpu_watchdog.probes.kernel_log.textlog import TextLog
from gpu_watchdog.retry import Retry

_LINES_BETWEEN_CURSORS = 10_000


class Batch(NamedTuple):
    records: list[Record]
    cursor: Cursor | None
    """Where to resume after these records."""
    problem: str | None = None
    """Why the log cannot be read; None if it can."""


async def follow(path: Path, boot_id: str, cursor: Cursor | None = None) -> AsyncGenerator[Batch, None]:
    """Yield what is logged after `cursor`, for ever. It never raises; close it with `contextlib.aclosing`.

    A batch also comes, perhaps with no records, each time the log has been opened or has failed.
    """
    retry = Retry(longest=10)
    while True:
        try:
            # In a thread, since finding the start of this boot can mean reading much of a text log.
            with contextlib.closing(await asyncio.to_thread(_open, path, boot_id, cursor)) as source:
                parser, sent, unsent_lines = Parser(), None, 0
                parser.in_backlog = True
                while True:
                    if (lines := source.read()) is None:
                        parser.in_backlog = False
                    records = [record for line in lines or () if (record := parser.feed(line))]
                    cursor = source.cursor()
                    unsent_lines += len(lines or ())
                    # Other lines do no harm when read twice, so they are not each worth a write to the agent's disk.
                    if records or not sent or sent.inode != cursor.inode or unsent_lines >= _LINES_BETWEEN_CURSORS:
                        sent, unsent_lines = cursor, 0
                        retry.succeeded()
                        yield Batch(records, cursor)
                    await (source.wait() if lines is None else asyncio.sleep(0))
        except OSError as error:
            if cursor is None and isinstance(error, FileNotFoundError):
                cursor = Cursor(boot_id=boot_id, inode=0)  # A file that appears later is read from its start.
            problem = f"{path}: {error.strerror}"
        yield Batch([], cursor, problem)
        await retry.failed()


def this_boot(path: Path, seconds: float = 5.0) -> Iterator[Batch]:
    """What this boot has logged so far. It never waits for more, and gives up with a problem after `seconds`."""
    deadline = time.monotonic() + seconds
    try:
        with contextlib.closing(_open(path, "", None)) as source:
            if isinstance(source, TextLog):
                source.rewind_to_boot()
            parser = Parser()
            while (lines := source.read()) is not None:
                yield Batch([record for line in lines if (record := parser.feed(line))], None)
                if time.monotonic() > deadline:
                    raise OSError(errno.ETIMEDOUT, f"its end was not reached in {seconds:g} s")
    except OSError as error:
        yield Batch([], None, f"{path}: {error.strerror}")


def _open(path: Path, boot_id: str, cursor: Cursor | None) -> Source:
    return (TextLog if stat.S_ISREG(path.stat().st_mode) else Kmsg)(path, boot_id, cursor)
