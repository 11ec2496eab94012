"""Waits for free GPUs, and announces them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.fleet.health import ON_ITS_NODE
from gpu_watchdog.fleet.inventory import Inventory, InventoryReader
from gpu_watchdog.fleet.rows import Row
from gpu_watchdog.fleet.selection import Wanted
from gpu_watchdog.model.actions import ActionError, Notification, Receiver
from gpu_watchdog.model.text import fold, listing, plural
from gpu_watchdog.retry import Retry

PAUSE = 1.0
"""Between looks, in a fleet of any size. A longer one would save nothing: it leaves more changes to fetch."""
_ATTEMPTS = 4


class Lookout:
    """Looks for the wanted GPUs. While it finds none, it judges only the nodes that have changed."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted, self._reader = wanted, InventoryReader()
        self._earlier: Inventory | None = None

    async def look(self, bus: Bus) -> tuple[list[Row], str]:
        """The rows that were found, or else why there are none."""
        inventory, earlier, wanted = await self._reader.read(bus), self._earlier, self._wanted
        changed = (name for name in inventory.names() if not (earlier and inventory.is_same(name, earlier)))
        if found := list(inventory.select(wanted, names=changed)):
            return found, ""
        self._earlier = inventory
        exists = any(inventory.select(replace(wanted, free=False)))
        hindrance = inventory.misspelt(wanted.nodes) or (None if exists else "no node has such GPUs at all.")
        return [], inventory.caveat() or (f"Waiting, but {hindrance}" if hindrance else "Waiting.")


async def wait_for(bus: Bus, wanted: Wanted, timeout: float | None, remark: Callable[[str], None]) -> list[Row]:
    """Empty if the time ran out. It polls at least once, and once it has reached the bus it survives outages."""
    deadline, said = time.monotonic() + (float("inf") if timeout is None else timeout), None
    lookout = Lookout(wanted)
    while True:
        try:
            found, status = await lookout.look(bus)
        except BusError as error:
            if said is None:
                raise
            found, status = [], f"Still waiting, but: {error}"
        if found:
            return found
        if (now := time.monotonic()) >= deadline:
            return []
        if status != said:
            remark(said := status)
        await asyncio.sleep(min(PAUSE, deadline - now))


def remarks(rows: list[Row]) -> list[str]:
    """What is wrong with the nodes of these free GPUs."""
    reasons = {row["node"]: row["reason"].removeprefix(ON_ITS_NODE) for row in rows if row["reason"]}
    return [f"Note, on {node}: {reason}." for node, reason in reasons.items()]


async def announce(receiver: Receiver, rows: list[Row]) -> None:
    """Raises ActionError when a few attempts have failed."""
    skus = listing(((sku, 1) for sku in dict.fromkeys(row["sku"] or "GPU" for row in rows)), 200)
    message = f"{plural(len(rows), 'GPU')} ({skus}) free on {listing(fold(row['node'] for row in rows), 300)}"
    next_step = listing(((each, 1) for each in ("Submit the job now: nothing is reserved.", *remarks(rows))), 500, " ")
    notification = Notification.unprompted(rows[0]["node"], "gpus-free", "gpus.free", message, next_step)
    retry = Retry(first=1.0)
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            await receiver.send([notification], to=None, thread=None)
            return
        except ActionError as error:
            if error.permanent or attempt == _ATTEMPTS:
                raise
            await retry.failed(pause=min(error.retry_after, 60) if error.retry_after else None)
