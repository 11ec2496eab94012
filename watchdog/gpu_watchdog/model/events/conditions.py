"""Follows a node's events to the conditions that are open. The agent and the engine share this one definition."""

from gpu_watchdog.model.events.base import Event, Levels
from gpu_watchdog.model.events.catalog import channel_of, cleared_by, typed


def follow(conditions: dict[str, Event], event: Event, shared: bool = False) -> tuple[list[Event], list[Event]]:
    """Apply `event` to `conditions`, which maps each key to the event that raised it.

    Returns the raising events of the conditions that it opened, and of those that it cleared. If the node's name is
    `shared` by several senders, each clears only its own.
    """
    raised, levels = [event] if cleared_by(event.type) else [], levels_in(event)
    if not (conditions or raised or levels):
        return [], []
    own = {key: cause for key, cause in conditions.items() if cause.sender == event.sender} if shared else conditions
    cleared = [key for key, cause in own.items() if _clears(event, cause)]
    if levels:
        raised += [each.as_event(event) for each in levels.conditions or () if is_from_agent(each.type)]
        unlisted = (key for key in omitted(own, levels) if key not in cleared)
        cleared += [key for key in unlisted if _covers(event, levels, own[key])]
    gone = [conditions.pop(key) for key in cleared]
    new = {key_of(cause): cause for cause in raised if key_of(cause) not in conditions}
    conditions.update(new)
    return list(new.values()), gone


def levels_in(event: Event) -> Levels | None:
    return None if event.data.get("conditions") is None else Levels.model_validate(event.data)


def omitted(conditions: dict[str, Event], levels: Levels) -> list[str]:
    """The keys of the conditions that an agent could have listed, and did not."""
    listed = {each.condition for each in levels.conditions or ()}
    return [key for key, cause in conditions.items() if key not in listed and is_from_agent(cause.type)]


def fault_key(event: Event) -> str:
    """Its condition's key. The one-off events of a GPU share one, since each fault shows as several of them."""
    return key_of(event) if cleared_by(event.type) else f"one-off/{event.slot or 'node'}"


def key_of(event: Event) -> str:
    """Events from other publishers may lack a key; then a type has one condition for each GPU."""
    return event.condition or f"{event.type}/{event.slot or 'node'}"


def _clears(event: Event, cause: Event) -> bool:
    if event.type == "device.replaced" and cause.slot and cause.slot == event.slot:
        return True
    if event.type not in cleared_by(cause.type):
        return False
    return event.condition == cause.condition if event.condition and cause.condition else event.slot == cause.slot


def is_from_agent(event_type: str) -> bool:
    """Whether this type raises a condition, and is not one of the engine's decisions."""
    return bool(cleared_by(event_type)) and channel_of(event_type) == "events"


def _covers(listing: Event, levels: Levels, cause: Event) -> bool:
    """An agent that lost its state does not list what it has yet to look at; that is no sign of health."""
    if cause.slot:
        return cause.slot in (*levels.answering, *(levels.components or ()))
    remembers = listing.agentid is not None and listing.agentid == cause.agentid
    return remembers or (data := typed(cause)) is None or data.disproved_by(levels)
