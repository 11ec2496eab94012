"""What bus/port.py promises, on both backends."""

import asyncio
import random
import time
from contextlib import aclosing

import pytest

from gpu_watchdog.bus import port
from gpu_watchdog.bus.port import BATCH, BusError, ConflictError, Cursor
from support.parts import eventually


async def everything(bus, **options):
    entries = []
    async with aclosing(bus.read(**options)) as batches:
        async for batch in batches:
            entries += batch.entries
            if batch.at_end:
                return entries
    raise AssertionError("reading ended by itself")


@pytest.mark.parametrize("count", [0, 3, BATCH, BATCH * 2 + 1])
async def test_entries_come_back_whole_and_in_order(bus, count):
    for number in range(count):
        await bus.append("events.n1.ecc.errors", b"%d" % number, f"id-{number}")
    entries = await everything(bus)
    assert [(entry.subject, entry.payload) for entry in entries] == [
        ("events.n1.ecc.errors", b"%d" % number) for number in range(count)
    ]
    assert (await bus.info()).last == count


async def test_reading_resumes_after_a_position(bus):
    for name in "abc":
        await bus.append("events.n1.ecc.errors", name.encode(), name)
    first, *_, last = await everything(bus)
    assert [entry.payload for entry in await everything(bus, after=first.position)] == [b"b", b"c"]
    assert await everything(bus, after=last.position) == []
    assert first.time == pytest.approx(time.time(), abs=60)


async def test_one_node_can_be_read_alone_on_every_channel(bus):
    for subject in ("events.a=2Eb.device.lost", "events.a.device.lost", "decisions.a=2Eb.node.cordoned"):
        await bus.append(subject, b"x", subject)
    assert [entry.position for entry in await everything(bus, node="a.b")] == [1, 3]


async def test_a_repeated_id_is_stored_once(bus):
    for _ in range(2):
        await bus.append("events.n1.device.lost", b"x", "same")
    assert len(await everything(bus)) == 1


async def test_a_reader_follows_another_client_and_hears_that_the_log_is_quiet(bus, bus_config, connect):
    async with aclosing(bus.read()) as batches:
        for _ in range(2):
            quiet = await anext(batches)
            assert (quiet.entries, quiet.at_end) == ([], True)
        await connect(bus_config).append("events.n1.device.lost", b"x", "1")
        while not (batch := await anext(batches)).entries:
            pass
    assert batch.entries[0].payload == b"x"


async def test_records_keep_the_latest_value_for_each_key(bus):
    assert (await bus.get("reports", "n1"), await bus.records("reports")) == (None, {})
    await bus.put("reports", "n1", b"old")
    revision = await bus.put("reports", "n1", b"new")
    await bus.put("reports", "n=2E2", b"other")
    await bus.put("engine", "n1", b"elsewhere")
    record = await bus.get("reports", "n1")
    assert (record.value, record.revision) == (b"new", revision)
    assert record.time == pytest.approx(time.time(), abs=60)
    found = await bus.records("reports")
    assert {key: record.value for key, record in found.items()} == {"n1": b"new", "n=2E2": b"other"}
    assert found["n1"].revision == revision


async def changes(bus, cursor):
    return {
        key: record and record.value async for part in bus.changes("reports", cursor) for key, record in part.items()
    }


async def test_a_cursor_gets_each_change_once(bus):
    cursor = Cursor()
    assert await changes(bus, cursor) == {}
    for key in "abc":
        await bus.put("reports", key, b"1")
    assert await changes(bus, cursor) == dict.fromkeys("abc", b"1")
    assert await changes(bus, cursor) == {}
    for key, value in (("a", b"2"), ("a", b"3"), ("b", b""), ("d", b"1")):
        await bus.put("reports", key, value)
    assert await changes(bus, cursor) == {"a": b"3", "b": None, "d": b"1"}
    assert await changes(bus, cursor) == {}


async def test_a_cursor_hears_of_a_record_that_has_expired(bus_config, connect):
    brief, cursor = connect(bus_config | {"bus": bus_config.get("bus", {}) | {"retention": "2s"}}), Cursor()
    await brief.prepare()
    await brief.put("reports", "old", b"1")
    assert await changes(brief, cursor) == {"old": b"1"}

    async def has_expired():
        await brief.put("reports", "new", b"1")
        return await brief.keys("reports") == ["new"]

    await eventually(has_expired)
    assert await changes(brief, cursor) == {"old": None, "new": b"1"}


async def test_a_time_leads_to_a_position(bus):
    assert await bus.position_before(time.time()) == 0
    for number in range(3):
        await bus.append("events.n1.ecc.errors", b"x", str(number))
        await asyncio.sleep(0.01)
    times = [0, *(entry.time + 0.001 for entry in await everything(bus)), time.time() + 3600]
    assert [await bus.position_before(moment) for moment in times] == [0, 1, 2, 3, 3]


async def test_compare_and_set_has_one_winner(bus, bus_config, connect):
    expect = 0
    for _ in range(2):
        tries = [connect(bus_config).put("engine", "head", b"x", expect) for _ in range(4)]
        results = await asyncio.gather(*tries, return_exceptions=True)
        [expect] = [result for result in results if not isinstance(result, ConflictError)]
    assert (await bus.get("engine", "head")).revision == expect


async def test_nothing_is_created_before_prepare(bus_config, connect):
    bus = connect(bus_config)
    for call in (bus.append("events.n1.device.lost", b"x", "1"), bus.put("reports", "n1", b"x"), everything(bus)):
        with pytest.raises(BusError, match=r"engine creates it|gpu-watchdog run"):
            await call


async def test_preparing_again_keeps_everything(bus, bus_config, connect):
    await bus.append("events.n1.device.lost", b"x", "1")
    before = await bus.info()
    again = connect(bus_config)
    await again.prepare()
    assert await again.info() == before


async def test_retention_expires_entries_and_reports_but_not_the_engines_state(bus, bus_config, connect):
    await bus.put("engine", "head", b"x")
    await bus.put("reports", "n1", b"x")
    await bus.append("events.n1.device.lost", b"old", "1")
    brief = connect(bus_config | {"bus": bus_config["bus"] | {"retention": "300ms"}})
    await brief.prepare()

    async def expired():
        await brief.append("events.n1.device.lost", b"new", "2")
        return b"old" not in [entry.payload for entry in await everything(brief)] and not await brief.records("reports")

    await eventually(expired)
    assert (await brief.get("engine", "head")).value == b"x"


async def test_entries_that_arrive_as_a_wait_ends_do_not_stall_the_reader(bus, monkeypatch):
    monkeypatch.setattr(port, "IDLE_SECONDS", 0.002)
    pause, read = random.Random(1), 0

    async def write():
        for number in range(1000):
            await asyncio.sleep(pause.random() * 0.002)
            await bus.append("events.n1.ecc.errors", b"x", str(number))

    async with asyncio.TaskGroup() as group, aclosing(bus.read()) as batches:
        group.create_task(write())
        while read < 1000:
            read += len((await anext(batches)).entries)
    assert read == 1000


async def test_a_reader_reaches_the_end_of_a_busy_log_that_lost_unread_entries(bus, monkeypatch):
    """A 2.9 server counts them as pending for good, as it does a record that is rewritten before it is read."""
    monkeypatch.setattr(port, "IDLE_SECONDS", 3)
    for number in range(3 * BATCH):
        await bus.append("events.n1.ecc.errors", b"x", f"old-{number}")

    async def write():
        for number in range(10 * BATCH):
            await bus.append("events.n2.ecc.errors", b"x", f"new-{number}")

    async with asyncio.TaskGroup() as group, aclosing(bus.read()) as batches:
        positions = [entry.position for entry in (await anext(batches)).entries]
        await bus.delete(lost := range(3 * BATCH - 100, 3 * BATCH))
        writer = group.create_task(write())
        async for batch in batches:
            positions += [entry.position for entry in batch.entries]
            if batch.at_end:
                break
        writer.cancel()
    assert 3 * BATCH <= positions[-1] < 13 * BATCH
    assert positions == [each for each in range(1, positions[-1] + 1) if each not in lost]


@pytest.mark.parametrize("node", [None, "n1"])
async def test_a_reader_reaches_the_end_of_a_quiet_log_that_lost_its_last_entries(bus, node):
    for number in range(3 * BATCH):
        await bus.append("events.n1.ecc.errors", b"x", str(number))
    async with aclosing(bus.read(node=node)) as batches:
        batch = await anext(batches)
        read = len(batch.entries)
        await bus.delete(range(2 * BATCH + 1, 3 * BATCH + 1))
        for _ in range(3 * BATCH):
            read += len((batch := await anext(batches)).entries)
            if batch.at_end:
                break
    assert (batch.at_end, read) == (True, 2 * BATCH)
