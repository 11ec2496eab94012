"""When the embedded bus checks its file and saves it. tests/e2e/test_storage.py has the rest."""

import asyncio
import sqlite3

import pytest

from gpu_watchdog.bus import failsafe
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.store.history import read_events
from support.parts import eventually


@pytest.fixture
async def maintained(tmp_path, monkeypatch):
    """Gives a bus whose checks take these seconds of CPU time and then none, and the list of those so far."""
    spent, tasks = [], []
    monkeypatch.setattr(failsafe, "_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(failsafe.time, "thread_time", lambda: sum(spent))

    async def start(*costs):
        await bus.prepare()
        left.extend(costs)
        spent.clear()
        tasks.append(asyncio.create_task(bus.maintain()))
        return bus, spent

    left = []
    bus = failsafe.FailsafeBus(Settings(state_dir=tmp_path), lambda _: spent.append(left.pop(0) if left else 0))
    yield start
    for task in tasks:
        task.cancel()
    await bus.close()


async def test_one_slow_check_does_not_put_off_the_next(maintained):
    _, checks = await maintained(0, 60)
    await eventually(lambda: len(checks) > 4)


async def test_a_large_file_is_seldom_checked_but_saved_as_soon_as_it_can_be(maintained):
    bus, checks = await maintained(60, 60)
    await eventually(lambda: len(checks) == 2)
    await asyncio.sleep(0.2)
    assert len(checks) == 2
    failures = [sqlite3.OperationalError("disk I/O error")]
    failures[0].sqlite_errorcode = sqlite3.SQLITE_IOERR

    def fail_once(_):
        if failures:
            raise failures.pop()

    async def is_saved():
        return [event.type async for event in read_events(bus)] == ["storage.failed", "storage.recovered"]

    await bus._run(fail_once)
    await eventually(is_saved)


async def test_a_new_file_ends_a_failure_whose_end_may_have_gone_with_the_old_one(maintained, tmp_path):
    bus, _ = await maintained()
    for path in tmp_path.glob("bus.db*"):
        path.unlink()
    assert [event.type async for event in read_events(bus)] == ["storage.damaged", "storage.recovered"]
