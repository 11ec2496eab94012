"""The engine daemon's start, and its pauses between terms."""

import asyncio

import pytest

from gpu_watchdog.bus.port import DeniedError
from gpu_watchdog.bus.sqlite import SqliteBus
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.engine import service
from gpu_watchdog.model.state import Match
from support.parts import eventually


async def run_until(engine, bus, check):
    task = asyncio.create_task(engine.run())
    try:
        await eventually(check)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await bus.close()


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
    await run_until(engine, bus, lambda: len(asked) >= 5)
    assert asked[:5] == pauses


async def test_models_are_built_before_the_first_event(tmp_path):
    class Unused(Match):
        pass

    assert not Unused.__pydantic_complete__
    engine = service.Engine(Settings(), bus := SqliteBus(tmp_path, 3600))
    await run_until(engine, bus, lambda: engine.has_bus)
    assert Unused.__pydantic_complete__
