"""Finding where to start reading the history for a time."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from gpu_watchdog.bus.port import publish
from gpu_watchdog.store.history import position_since
from support.events import event


@pytest.mark.parametrize(("ahead", "skipped"), [(0, 3), (-3600, 3), (3600, 0)], ids=["agree", "late", "bus behind"])
async def test_what_was_stored_before_the_time_is_skipped_unless_the_clocks_disagree(bus, ahead, skipped):
    for _ in range(3):
        await publish(bus, event("xid.logged", at=time.time() + ahead))
    await asyncio.sleep(0.01)
    moment = datetime.now(UTC)
    await asyncio.sleep(0.01)
    await publish(bus, event("xid.logged", at=time.time() + ahead))
    assert await position_since(bus, moment) == skipped


@pytest.mark.parametrize("year", [1, 1969, 2020])
async def test_a_time_before_the_log_skips_nothing(bus, year):
    await publish(bus, event("xid.logged"))
    assert await position_since(bus, datetime(year, 1, 2, tzinfo=UTC)) == 0
