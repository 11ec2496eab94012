"""Decodes and validates an event from the bus."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from gpu_watchdog.model.events.base import MAX_EVENT_BYTES, Common, Event, Levels
from gpu_watchdog.model.events.catalog import CATALOG
from gpu_watchdog.model.subjects import escape
from gpu_watchdog.model.text import one_line
from gpu_watchdog.model.tolerant import read_tolerantly

# Stored state wraps events in a few more levels, and must stay within what its JSON parser reads back.
MAX_NESTING = 32
MAX_NAMING = 2000
# Without any of these the event would mean something else: one GPU's reset would be the whole node's.
_VITAL = Common.model_fields.keys() - {"owners"}


class BadEventError(Exception):
    pass


def decode(subject: str, payload: bytes) -> Event:
    """The bus's permissions apply to subjects, so a body must not claim more than its subject does."""
    if len(payload) > MAX_EVENT_BYTES:
        raise BadEventError(f"{len(payload):,} bytes is over the limit of {MAX_EVENT_BYTES:,}")
    try:
        event = Event.model_validate_json(payload)
        if payload.count(b"{") + payload.count(b"[") > MAX_NESTING and _too_deep([event.data, event.model_extra]):
            raise BadEventError(f"nested more than {MAX_NESTING} deep")
        event.data = _readable(event.data)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadEventError(one_line(f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}")) from None
    channel = CATALOG[event.type].channel if event.type in CATALOG else subject.partition(".")[0]
    if subject != (expected := f"{channel}.{escape(event.node)}.{event.type}"):
        raise BadEventError(f"its body belongs on the subject {expected}")
    return event


def _readable(given: dict[str, Any]) -> dict[str, Any]:
    """Without the owners and listed conditions that this version cannot read."""
    data = _common(given)
    if data.get("conditions") is not None:
        if not isinstance(data["conditions"], list):
            raise BadEventError("conditions: must be a list")
        try:
            Levels.model_validate(data)
            for listed in (*data["conditions"], *(data.get("recent") or ())):
                listed["data"] = _common(listed.get("data", {}) | {"node": data["node"]})
                del listed["data"]["node"]
        except ValidationError:
            # A partial list would clear the other conditions.
            del data["conditions"]
    return data


def _common(given: dict[str, Any]) -> dict[str, Any]:
    data: dict[str, Any] = read_tolerantly(Common, given, _VITAL)[1]
    if len(to_json((data.get("condition"), data.get("gpu"), data.get("component"))).decode()) > MAX_NAMING:
        raise BadEventError(f"condition, gpu and component are over the limit of {MAX_NAMING:,} characters")
    # A kind of drill that is not known goes no further than the mildest.
    return data if data.get("drill") in (None, "cordon") else data | {"drill": "notify"}


def _too_deep(value: object, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return room == 0 or any(_too_deep(item, room - 1) for item in items)
