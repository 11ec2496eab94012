"""The one reader of the nodes' records.

A record of a newer format is skipped. In any other, only an unknown value or field is left out.
"""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Generic, NamedTuple, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from gpu_watchdog.bus.port import Bucket, Bus, Cursor, Record
from gpu_watchdog.concurrent_calls import call_for_each
from gpu_watchdog.logs import log
from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.subjects import escape, unescape
from gpu_watchdog.model.tolerant import read_tolerantly

FORMAT = 1
_READS_AT_ONCE = 32

T = TypeVar("T", bound=BaseModel | msgspec.Struct)
M = TypeVar("M", bound=BaseModel)


class Stored(NamedTuple, Generic[T]):
    value: T
    time: float
    """When the bus stored it."""


def decode(record: Record, model: type[T]) -> T | None:
    """None if it is damaged, or from a newer gpu-watchdog."""
    found: T
    try:
        if issubclass(model, BaseModel):
            found = _decode_model(record.value, model)
        else:
            found = _decode_struct(record.value, model)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return found if getattr(found, "format", FORMAT) <= FORMAT else None


def _decode_model(value: bytes, model: type[M]) -> M:
    try:
        return model.model_validate_json(value)
    except ValidationError:
        return read_tolerantly(model, msgspec.json.decode(value), vital=["format"])[0]


def _decode_struct(value: bytes, model: type[T]) -> T:
    """`NodeCards` is a quick view of a `Report`, which decides what can be read."""
    try:
        return msgspec.json.decode(value, type=model)
    except msgspec.ValidationError:
        if model is not NodeCards:
            raise
    report, _ = read_tolerantly(Report, msgspec.json.decode(value), vital=["format"])
    return msgspec.json.decode(report.model_dump_json(exclude_none=True, warnings=False), type=model)


async def read_record(bus: Bus, bucket: Bucket, node: str, model: type[T]) -> Stored[T] | None:
    return checked(bucket, node, await bus.get(bucket, escape(node)), model)


class Mirror(Generic[T]):
    """A copy of a bucket, by node. Catching up fetches only the records that have changed, and replaces only those."""

    def __init__(self, bucket: Bucket, model: type[T], but: str = "") -> None:
        self._bucket, self._model, self._but = bucket, model, but
        self._cursor = Cursor()
        self._nodes: dict[str, Stored[T]] = {}

    async def catch_up(self, bus: Bus) -> dict[str, Stored[T]]:
        async with aclosing(bus.changes(self._bucket, self._cursor)) as parts:
            async for part in parts:
                for key, record in part.items():
                    node = unescape(key)
                    if key != self._but and (stored := checked(self._bucket, node, record, self._model)):
                        self._nodes[node] = stored
                    else:
                        self._nodes.pop(node, None)
        return self._nodes.copy()


async def read_records(bus: Bus, bucket: Bucket, model: type[T], but: str = "") -> dict[str, Stored[T]]:
    """By node."""
    return await Mirror(bucket, model, but).catch_up(bus)


async def read_some(bus: Bus, bucket: Bucket, nodes: Sequence[str], model: type[T]) -> dict[str, Stored[T]]:
    found = await call_for_each(nodes, lambda node: read_record(bus, bucket, node, model), _READS_AT_ONCE)
    return {node: stored for node, stored in zip(nodes, found, strict=True) if stored}


def checked(bucket: Bucket, node: str, record: Record | None, model: type[T]) -> Stored[T] | None:
    if record is None:
        return None
    if (value := decode(record, model)) is None:
        log.warning("skipped a record that is damaged, or from a newer gpu-watchdog", bucket=bucket, node=node)
        return None
    return Stored(value, record.time)
