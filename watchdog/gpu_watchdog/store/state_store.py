"""Stores the engine's state on the bus, with each commit all or nothing.

The bus can compare-and-set only one record at a time. So changes are written as numbered parts that nothing refers to
yet, and count once the `head` record, which also holds the read position and the lease, is swapped to include them.
When the parts grow many, the whole state is written to the other of two areas and the head moves there.
"""

import gzip
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from gpu_watchdog.bus.port import AFRESH, Bus, DamagedError, Record
from gpu_watchdog.concurrent_calls import call_for_each
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.model.state import State
from gpu_watchdog.store.migrations import FORMAT, from_format_1

HEAD = "head"
_PART_BYTES = 256 * 1024
_MAX_COMMITS = 500
_MIN_GROWTH_BYTES = 4 * 1024 * 1024
# Past this many, fetching the whole bucket is quicker.
_MOST_PARTS = 50
_READS_AT_ONCE = 10
_DAMAGED = f"the engine's stored state is damaged; if this persists, {AFRESH}"

T = TypeVar("T", bound=BaseModel)
Lines = dict[tuple[bytes, bytes], bytes]
"""The latest value, in JSON, for each table and key. It is empty if the key is gone."""


class _Versioned(BaseModel, frozen=True):
    format: int = FORMAT


class Head(_Versioned, frozen=True):
    holder: str | None = None
    lease: float = 0
    log: str = ""
    types: int = 0
    """A checksum of the event types that the last leader knew."""
    position: int = 0
    area: Literal["a", "b"] = "a"
    parts: int = 0
    checksum: int = 0
    commits: int = 0
    size: int = 0
    compact_size: int = 0


class TornStateError(DamagedError):
    """The parts do not add up to what the head says. A reader may just have met a compaction."""


def parse_head(record: Record | None) -> Head:
    if record is None:
        return Head()
    try:
        # First, since the rest of a newer head may look like damage.
        if (found := _Versioned.model_validate_json(record.value).format) > FORMAT:
            raise ConfigError(f"the engine's stored state has format {found}, from a newer gpu-watchdog")
        return Head.model_validate_json(record.value)
    except ValidationError:
        raise TornStateError(_DAMAGED) from None


def restore(head: Head, records: Mapping[str, Record]) -> State:
    return state_from(lines_after(Head(), head, records), head.format)


def check_state(records: Mapping[str, Record]) -> None:
    """Raises what an engine would on loading these."""
    restore(parse_head(records.get(HEAD)), records)


def lines_after(earlier: Head, head: Head, records: Mapping[str, Record]) -> Lines:
    """What was written between two heads. The checksum proves that the one follows from the other."""
    packed = b"".join(records[key].value for key in _parts(earlier, head) if key in records)
    if zlib.crc32(packed, earlier.checksum) != head.checksum:
        raise TornStateError(_DAMAGED)
    try:
        split = (line.split(b"\t", 2) for line in gzip.decompress(packed).splitlines())
        return {(name, key): value for name, key, value in split}
    except (ValueError, OSError, EOFError, zlib.error):
        raise TornStateError(_DAMAGED) from None


def state_from(lines: Lines, stored_format: int) -> State:
    state = State()
    for (name, key), value in lines.items():
        if value and (table := state.tables.get(table_name := name.decode(errors="replace"))) is not None:
            table.put(*decode_line(table_name, table.model, key, value, stored_format))
    state.mark_stored()
    return state


def decode_line(table: str, model: type[T], key: bytes, value: bytes, stored_format: int) -> tuple[str, T]:
    try:
        if stored_format == 1:
            value = json.dumps(from_format_1(table, json.loads(value))).encode()
        return json.loads(key.decode()), model.model_validate_json(value)
    except (ValueError, LookupError, TypeError):
        raise TornStateError(_DAMAGED) from None


async def read_lines(bus: Bus, known: Head, lines: Lines) -> tuple[Head, Record | None]:
    """Brings `lines`, which are as of `known`, up to date. For readers, beside a running engine.

    Another attempt starts from nothing: the state may have been compacted, or the bus created anew.
    """
    for _ in range(3):
        try:
            head = parse_head(record := await bus.get("engine", HEAD))
            known = known if head.area == known.area and head.parts >= known.parts else Head()
            later = lines_after(known, head, await _read_parts(bus, _parts(known, head)))
        except TornStateError:
            known = Head()
            continue
        if not known.parts:
            lines.clear()
        lines |= later
        return head, record
    raise TornStateError(_DAMAGED)


async def read_state(bus: Bus) -> tuple[State, Head, Record | None]:
    lines: Lines = {}
    head, record = await read_lines(bus, Head(), lines)
    return state_from(lines, head.format), head, record


def _parts(earlier: Head, head: Head) -> list[str]:
    return [f"{head.area}.{index}" for index in range(earlier.parts, head.parts)]


async def _read_parts(bus: Bus, keys: list[str]) -> dict[str, Record]:
    if len(keys) > _MOST_PARTS:
        return await bus.records("engine")
    found = await call_for_each(keys, lambda key: bus.get("engine", key), _READS_AT_ONCE)
    return {key: part for key, part in zip(keys, found, strict=True) if part}


class StateStore:
    """Every write names the revision that it replaces, so a former leader can change nothing."""

    def __init__(self, bus: Bus, head: Head, revision: int) -> None:
        self.head = head
        self._bus = bus
        self._revisions = {HEAD: revision}

    async def load(self) -> State:
        records = await self._bus.records("engine")
        self._revisions = {key: record.revision for key, record in records.items()} | self._revisions
        return restore(self.head, records)

    async def commit(self, state: State | None = None, **fields: object) -> None:
        """Store the changes to `state`, together with `fields` of the head."""
        head = self.head
        outdated = head.format < FORMAT
        if state and (state.changed or outdated):
            grown = head.commits >= _MAX_COMMITS or head.size > max(2 * head.compact_size, _MIN_GROWTH_BYTES)
            if compact := grown or outdated:
                fresh = {"area": "b" if head.area == "a" else "a", "parts": 0, "checksum": 0, "commits": 0, "size": 0}
                head = head.model_copy(update=fresh)
            packed = gzip.compress(b"".join(_lines(state, everything=compact)), compresslevel=1, mtime=0)
            state.mark_stored()
            starts = range(0, len(packed), _PART_BYTES)
            for index, start in enumerate(starts, head.parts):
                await self._put(f"{head.area}.{index}", packed[start : start + _PART_BYTES])
            fields |= {
                "format": FORMAT,
                "parts": head.parts + len(starts),
                "checksum": zlib.crc32(packed, head.checksum),
                "commits": head.commits + 1,
                "size": head.size + len(packed),
                "compact_size": len(packed) if compact else head.compact_size,
            }
        head = head.model_copy(update=fields)
        await self._put(HEAD, head.model_dump_json().encode())
        self.head = head

    async def _put(self, key: str, value: bytes) -> None:
        self._revisions[key] = await self._bus.put("engine", key, value, self._revisions.get(key, 0))


def _lines(state: State, everything: bool) -> Iterable[bytes]:
    """Table, key and value, separated by tabs. No value means that the key is gone."""
    for name, table in state.tables.items():
        for key in table if everything else table.changed:
            value = table[key].model_dump_json(exclude_none=True) if key in table else ""
            yield f"{name}\t{json.dumps(key)}\t{value}\n".encode()
