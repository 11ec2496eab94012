"""The events on the bus, oldest first."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime

from gpu_watchdog.bus.port import Bus, BusError, Entry
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.wire import BadEventError, decode
from gpu_watchdog.retry import Retry


def event_in(entry: Entry) -> Event | None:
    try:
        return decode(entry.subject, entry.payload)
    except BadEventError as error:
        log.warning("skipped a bad message", subject=entry.subject[:300], position=entry.position, problem=str(error))
        return None


async def position_since(bus: Bus, moment: datetime) -> int:
    """Where to start reading for the events from `moment` on. An event is stored after its time, and never before.

    If the entry before that place says otherwise, the bus's clock is behind, and all must be read.
    """
    if not (position := await bus.position_before(max(moment.timestamp(), 0))):
        return 0
    async with aclosing(bus.read(position - 1)) as batches:
        async for batch in batches:
            for entry in batch.entries[:1]:
                event = event_in(entry) if entry.position == position else None
                return 0 if event and event.time >= moment else position
            if batch.at_end:
                break
    return position


async def read_events(
    bus: Bus, *, node: str | None = None, follow: bool = False, after: int = 0
) -> AsyncGenerator[Event]:
    """With `follow` it never ends, and once it has reached the bus it survives outages."""
    identity, retry = (await bus.info()).identity, Retry("cannot use the bus; trying again", longest=5)
    while True:
        try:
            if (current := (await bus.info()).identity) != identity:
                identity, after = current, 0
            async with aclosing(bus.read(after, node)) as batches:
                async for batch in batches:
                    retry.succeeded()
                    for entry in batch.entries:
                        after = entry.position
                        if event := event_in(entry):
                            yield event
                    if batch.at_end and not follow:
                        return
        except BusError as error:
            if not follow:
                raise
            await retry.failed(error)
