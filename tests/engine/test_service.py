"""The engine daemon's start, and its pauses between terms."""

import asyncio

import pytest

from gpu_watchdog.bus.port import DeniedError
from gpu_watchdog.bus.sqlite import SqliteBus
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.engine import service
from support.parts import eventually


@pytest.mark.parametrize(("steady_after", "pauses"), [(3600, [0.25, 0.5, 1, 2, 2]), (0, [0.25] * 5)])
async def test_the_pause_between_terms_grows_until_one_lasts(tmp_path, monkeypatch, steady_after, pauses):
    async def refuse_a_worker(bucket):
        if bucket == "heartbeats":
            raise DeniedError("permissions violation")
        return await records(bucket)

    engine, asked = service.Engine(Settings(), bus := SqliteBus(tmp_path, 3600)), []
    delay, records = engine._retry.delay, bus.records
    monkeypatch.setattr(bus, "records", refuse_a_worker)
    monkeypatch.setattr(service, "STEADY_AFTER", steady_after)
    monkeypatch.setattr("random.uniform", max)
    monkeypatch.setattr(engine._retry, "delay", lambda: asked.append(delay()) or 0)
    task = asyncio.create_task(engine.run())
    try:
        await eventually(lambda: len(asked) >= 5)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await bus.close()
    assert asked[:5] == pauses
