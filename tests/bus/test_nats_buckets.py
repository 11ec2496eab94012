"""Reading a whole bucket from NATS while it is written, and from a server that miscounts, skips or pauses."""

import asyncio
import json
import random
import shutil
from contextlib import aclosing
from itertools import count

import nats
import pytest

from gpu_watchdog.bus import consumer
from gpu_watchdog.bus.port import BATCH, IDLE_SECONDS, Cursor
from gpu_watchdog.bus.pulls import Pulls

KEYS = [f"n{number}" for number in range(3 * BATCH)]


@pytest.fixture
async def filled(nats_server, connect):
    bus = connect({"bus": {"url": nats_server.url}})
    await bus.prepare()
    await write(bus, KEYS)
    return bus


async def write(bus, keys):
    await asyncio.gather(*(bus.put("heartbeats", key, b"x") for key in keys))


async def purge(server, key):
    async with await nats.connect(server.url) as client:
        await client.jetstream().purge_stream("KV_gpuwatchdog_heartbeats", subject=f"$KV.gpuwatchdog_heartbeats.{key}")


def before_each_pull(monkeypatch, act):
    pulls, ask = iter(range(1, 40)), Pulls._ask

    async def act_and_ask(*args):
        number = next(pulls, None)
        assert number, "the read does not end"
        await act(number)
        await ask(*args)

    monkeypatch.setattr(Pulls, "_ask", act_and_ask)


async def test_a_reader_that_is_slower_than_the_writers_gets_every_key_and_ends(filled, monkeypatch):
    order = random.Random(1)
    before_each_pull(monkeypatch, lambda _: write(filled, order.sample(KEYS, len(KEYS))))
    assert set(await filled.records("heartbeats")) == set(KEYS)


@pytest.mark.parametrize("purged", [False, True])
async def test_a_key_that_always_stays_ahead_of_the_reader_is_read(filled, nats_server, monkeypatch, purged):
    async def rewrite(number):
        if purged and number == 2:
            await purge(nats_server, KEYS[0])
        shift = number * BATCH % len(KEYS)
        await write(filled, [key for key in KEYS[shift:] + KEYS[:shift] if number == 1 or key != KEYS[0]])
        await write(filled, ["hot"])

    await write(filled, ["hot"])
    before_each_pull(monkeypatch, rewrite)
    assert set(await filled.records("heartbeats")) >= {*KEYS[1:], "hot"}


async def test_a_pending_count_that_is_too_low_does_not_cut_a_bucket_short(filled, monkeypatch):
    """During a burst of rewrites, 2.9 and 2.10 at times say that nothing is pending while keys are still to come."""
    receipt = consumer._receipt
    monkeypatch.setattr(consumer, "_receipt", lambda message: [*receipt(message)[:3], 0])
    assert set(await filled.records("heartbeats")) == set(KEYS)


async def test_a_key_that_is_purged_during_a_read_costs_no_other(filled, nats_server, monkeypatch):
    """2.9 moves the reader to the end of the stream."""

    async def purge_one(number):
        if number == 2:
            await purge(nats_server, KEYS[BATCH + 1])

    before_each_pull(monkeypatch, purge_one)
    assert set(await filled.records("heartbeats")) == set(KEYS) - {KEYS[BATCH + 1]}


@pytest.mark.parametrize("late", [1, 2])
async def test_a_request_that_expires_unserved_does_not_cut_a_bucket_short(filled, monkeypatch, late):
    """As on a server that pauses. From 2.10 on, the answer is the same as at the end of the stream."""
    publish, pulls = nats.NATS.publish, count(1)

    async def expire(client, subject, payload=b"", reply="", **options):
        if ".MSG.NEXT." in subject and next(pulls) == late:
            payload = json.dumps(json.loads(payload) | {"expires": 1}).encode()
            # No answer can come before a real request has expired.
            await asyncio.sleep(IDLE_SECONDS)
        await publish(client, subject, payload, reply, **options)

    monkeypatch.setattr(nats.NATS, "publish", expire)
    # Key by key, the rest of a large fleet's bucket would take a quarter of an hour.
    monkeypatch.setattr(filled, "get", None)
    assert set(await filled.records("heartbeats")) == set(KEYS)


async def test_a_first_read_does_not_chase_the_writers_once_it_has_every_key(filled, monkeypatch):
    before_each_pull(monkeypatch, lambda number: write(filled, KEYS[: (number - 1) * BATCH]))
    assert sum([len(part) async for part in filled.changes("heartbeats", Cursor())]) == len(KEYS)


async def test_a_reader_that_has_fallen_behind_the_writers_keeps_no_old_record(filled, monkeypatch):
    cursor, order = Cursor(), random.Random(1)
    found = {key: record async for part in filled.changes("heartbeats", cursor) for key, record in part.items()}
    await write(filled, KEYS)
    before_each_pull(monkeypatch, lambda _: write(filled, order.sample(KEYS, len(KEYS))))
    found |= {key: record async for part in filled.changes("heartbeats", cursor) for key, record in part.items()}
    assert min(record.revision for record in found.values()) > len(KEYS)


async def test_a_cursor_starts_again_in_a_bucket_that_was_created_anew(filled):
    cursor = Cursor()
    found = {key: record async for part in filled.changes("heartbeats", cursor) for key, record in part.items()}
    await filled.destroy()
    await filled.prepare()
    await write(filled, others := [f"other-{key}" for key in (*KEYS, "more")])
    found |= {key: record async for part in filled.changes("heartbeats", cursor) for key, record in part.items()}
    assert {key for key, record in found.items() if record} == set(others)


async def test_a_purge_during_a_read_of_the_log_does_not_keep_it_from_the_end(filled, nats_server, monkeypatch):
    await asyncio.gather(*(filled.append(f"events.{key}.ecc.errors", b"x", key) for key in KEYS))

    async def purge_one(number):
        if number == 2:
            async with await nats.connect(nats_server.url) as client:
                await client.jetstream().purge_stream("gpuwatchdog", subject=f"gpuwatchdog.events.{KEYS[BATCH + 1]}.>")

    before_each_pull(monkeypatch, purge_one)
    read = 0
    async with aclosing(filled.read()) as batches:
        async for batch in batches:
            read += len(batch.entries)
            if batch.at_end:
                break
    assert read == len(KEYS) - 1


async def test_a_cursor_misses_nothing_on_a_server_that_has_lost_its_last_writes(filled, nats_server, tmp_path):
    """As after a power cut, or a restore from a backup. The positions that were lost are given out again."""

    async def restart(source, target):
        await filled.close()
        nats_server.stop()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        nats_server.start()

    await restart(nats_server.folder, backup := tmp_path / "backup")
    await write(filled, KEYS[:2])
    cursor = Cursor()
    found = {key: record async for part in filled.changes("heartbeats", cursor) for key, record in part.items()}
    await restart(backup, nats_server.folder)
    await write(filled, KEYS[2:5])
    found |= {key: record async for part in filled.changes("heartbeats", cursor) for key, record in part.items()}
    assert found == await filled.records("heartbeats")
