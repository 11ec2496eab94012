"""Adds the record of each faulty GPU to a notification that calls for a person."""

import asyncio
from contextlib import suppress

from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.actions import Notification
from gpu_watchdog.model.snapshot import Gpu, GpuReading
from gpu_watchdog.store.card_records import card_line, faulty_gpus, read_failures, read_readings

_SECONDS = 2.0


async def with_cards(bus: Bus, world: World, batch: list[Notification]) -> list[Notification]:
    """If the bus is slow, a line has what was read by then, and at least the card's identity."""
    gpus = {place: found for place, each in enumerate(batch) if each.needs_person and (found := _gpus(world, each))}
    if not gpus:
        return batch
    readings: dict[str, list[GpuReading]] = {}
    failures = None
    with suppress(BusError, TimeoutError):
        async with asyncio.timeout(_SECONDS):
            for node in {batch[place].node for place in gpus}:
                readings[node] = await read_readings(bus, node)
            failures = await read_failures(bus, [gpu for some in gpus.values() for gpu in some], world.now)

    def filled(place: int, one: Notification) -> Notification:
        cards = [card_line(gpu, readings.get(one.node, []), failures) for gpu in gpus.get(place, ())]
        return one.model_copy(update={"cards": cards})

    return [filled(*each) for each in enumerate(batch)]


def _gpus(world: World, notification: Notification) -> list[Gpu]:
    fault = world.state.faults.get(notification.fault or "")
    return (faulty_gpus(fault) if fault else []) or ([notification.gpu] if notification.gpu else [])
