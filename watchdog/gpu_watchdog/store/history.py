"""The events on the bus, oldest first."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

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
