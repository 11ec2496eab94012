"""The one reader of the nodes' records.

A record of a newer format is skipped. In any other, only an unknown value or field is left out.
"""

import asyncio
from typing import Generic, NamedTuple, TypeVar

import msgspec
from pydantic import BaseModel

from gpu_watchdog.bus.port import Bucket, Bus, Record
from gpu_watchdog.logs import log
from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.subjects import escape, unescape
from gpu_watchdog.model.tolerant import read_tolerantly

FORMAT = 1
_BETWEEN_YIELDS = 500

T = TypeVar("T", bound=BaseModel | msgspec.Struct)


class Stored(NamedTuple, Generic[T]):
    value: T
    time: float
    """When the bus stored it."""


def decode(record: Record, model: type[T]) -> T | None:
    """None if it is damaged, or from a newer gpu-watchdog."""
    found: T
    try:
        if issubclass(model, BaseModel):
            found = read_tolerantly(model, msgspec.json.decode(record.value), vital=["format"])[0]
        else:
            found = _decode_struct(record.value, model)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return found if getattr(found, "format", FORMAT) <= FORMAT else None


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


async def read_records(bus: Bus, bucket: Bucket, model: type[T], but: str = "") -> dict[str, Stored[T]]:
    """By node. One that has left leaves an empty record."""
    found = {}
    for number, (key, record) in enumerate((await bus.records(bucket)).items(), 1):
        if number % _BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
        if record.value and key != but and (stored := checked(bucket, node := unescape(key), record, model)):
            found[node] = stored
    return found


def checked(bucket: Bucket, node: str, record: Record | None, model: type[T]) -> Stored[T] | None:
    if record is None:
        return None
    if (value := decode(record, model)) is None:
        log.warning("skipped a record that is damaged, or from a newer gpu-watchdog", bucket=bucket, node=node)
        return None
    return Stored(value, record.time)
