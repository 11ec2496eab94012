"""The record of ended faults, in the bucket `faults`. It outlives the events, and `report` reads it.

A *page* has the key `DAY.N`, after the UTC day on which its faults ended. It is gzipped lines of JSON: the format, and
then one fault a line. Pages only grow, by compare-and-set. The key `since` says when recording began.
"""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from pydantic import BaseModel, Field

from gpu_watchdog.bus.port import Bus, Record
from gpu_watchdog.concurrent_calls import call_for_each
from gpu_watchdog.model.faults import FaultRecord
from gpu_watchdog.store.records import Stored, decode

FORMAT = 1
SINCE = "since"
PAGE_BYTES = 256 * 1024
"""Before compression: some 600 faults."""

_PAGE_KEY = re.compile(r"(\d{4}-\d\d-\d\d)\.(0|[1-9]\d{0,8})")
_PAGES_AT_ONCE = 20


class _Header(BaseModel):
    format: int


class Since(BaseModel):
    format: int = FORMAT
    time: float = Field(ge=0, allow_inf_nan=False)


class _Page(NamedTuple):
    text: bytes
    records: list[FaultRecord]


_NEW_PAGE = _Header(format=FORMAT).model_dump_json().encode() + b"\n"


async def read_since(bus: Bus) -> Stored[Since] | None:
    """None if no engine has written the bucket, which may not even exist."""
    record = await bus.get("faults", SINCE) if SINCE in await bus.keys("faults") else None
    since = decode(record, Since) if record else None
    return Stored(since, record.time) if since and record else None


async def keep_since(bus: Bus, time: float) -> None:
    """Notes that recording began at `time`, unless it had begun. An old note is renewed, so as not to expire."""
    if record := await bus.get("faults", SINCE):
        await bus.put("faults", SINCE, record.value, record.revision)
    else:
        # A key that was deleted by hand has a revision that cannot be read.
        expect = None if SINCE in await bus.keys("faults") and not await bus.get("faults", SINCE) else 0
        await bus.put("faults", SINCE, Since(time=time).model_dump_json().encode(), expect)


async def append(bus: Bus, records: Iterable[FaultRecord]) -> None:
    """Safe to repeat after any failure. At worst a fault is then on two pages, and readers count it once."""
    by_day = defaultdict(list)
    for record in records:
        by_day[_day(record.end or record.start)].append(record)
    last = dict(_pages_among(await bus.keys("faults")))
    for day, ended in by_day.items():
        await _append_to_day(bus, day, last.get(day, -1), ended)


async def _append_to_day(bus: Bus, day: str, number: int, records: Sequence[FaultRecord]) -> None:
    """`number` is that of the day's last page. If that cannot be read, it is left as it is."""
    stored = await bus.get("faults", f"{day}.{number}") if number >= 0 else None
    page = _open(stored)
    known = {record.id for record in page.records} if page else set()
    lines = [each.model_dump_json(exclude_defaults=True).encode() + b"\n" for each in records if each.id not in known]
    if stored and page and lines and len(page.text) + sum(map(len, lines)) <= PAGE_BYTES:
        await bus.put("faults", f"{day}.{number}", _pack(page.text, lines), stored.revision)
        return
    for offset, some in enumerate(_in_pages(lines), 1):
        await bus.put("faults", f"{day}.{number + offset}", _pack(_NEW_PAGE, some), 0)


async def read_ended(
    bus: Bus, after: float, naming: Sequence[str] = (), progress: Callable[[int, int], None] = lambda done, total: None
) -> tuple[list[FaultRecord], list[str]]:
    """The faults that ended on the day of `after` or later, oldest page first; and the keys of the pages skipped.

    With `naming`, only those whose line has one of these texts, which spares the parsing of the others.
    `progress` is told how many pages have been read, and of how many.
    """
    first = _day(max(after, 0))
    keys = [f"{day}.{number}" for day, number in _pages_among(await bus.keys("faults")) if day >= first]
    records, skipped, done = [], [], count(1)

    async def read(key: str) -> _Page | None:
        stored = await bus.get("faults", key)
        page = _open(stored, [text.encode() for text in naming]) if stored else _Page(b"", [])
        progress(next(done), len(keys))
        return page

    for key, page in zip(keys, await call_for_each(keys, read, _PAGES_AT_ONCE), strict=True):
        if page:
            records += page.records
        else:
            skipped.append(key)
    return records, skipped


def _day(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).date().isoformat()


def _pages_among(keys: Iterable[str]) -> list[tuple[str, int]]:
    return sorted((found[1], int(found[2])) for key in keys if (found := _PAGE_KEY.fullmatch(key)))


def _open(stored: Record | None, naming: Sequence[bytes] = ()) -> _Page | None:
    """None if it is absent, damaged or from a newer gpu-watchdog."""
    try:
        text = gzip.decompress(stored.value) if stored else b""
        header, *lines = text.splitlines()
        if _Header.model_validate_json(header).format > FORMAT:
            return None
        if naming:
            lines = [line for line in lines if any(name in line for name in naming)]
        return _Page(text, [FaultRecord.model_validate_json(line) for line in lines])
    except (ValueError, OSError, EOFError, zlib.error):
        return None


def _pack(text: bytes, lines: Iterable[bytes]) -> bytes:
    return gzip.compress(text + b"".join(lines), compresslevel=6, mtime=0)


def _in_pages(lines: Iterable[bytes]) -> list[list[bytes]]:
    pages: list[list[bytes]] = []
    room = 0
    for line in lines:
        if len(line) > room:
            pages.append([])
            room = PAGE_BYTES - len(_NEW_PAGE)
        pages[-1].append(line)
        room -= len(line)
    return pages
