import asyncio
import os

import pytest

from gpu_watchdog.probes.kernel_log import source
from gpu_watchdog.probes.kernel_log.follower import follow, this_boot
from gpu_watchdog.probes.kernel_log.source import Cursor
from support.host import xid


class Reader:
    """Stands where the agent does, and keeps the cursor as JSON."""

    def __init__(self, path):
        self.path = path
        self.stored = self.batches = None
        self.codes = []

    async def start(self, boot_id="boot-1"):
        await self.stop()
        self.batches = follow(self.path, boot_id, self.stored and Cursor.model_validate_json(self.stored))
        return await self.next()

    async def stop(self):
        if self.batches:
            await self.batches.aclose()

    async def next(self):
        batch = await asyncio.wait_for(anext(self.batches), 30)
        self.stored = batch.cursor and batch.cursor.model_dump_json()
        self.codes += [record.code for record in batch.records]
        return batch

    async def until(self, code):
        """Every code that has been read, once `code` has."""
        while code not in self.codes:
            await self.next()
        return self.codes


@pytest.fixture
async def text(host):
    reader = Reader(host.kernel_log)
    yield reader
    await reader.stop()


@pytest.fixture
async def ring(kmsg):
    reader = Reader(kmsg.path)
    yield reader
    await reader.stop()


def append(path, content):
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else content.encode())


async def test_an_xid_from_before_the_agent_started_is_read_once(kmsg, ring):
    kmsg.log(xid(1), "eth0: up")
    await ring.start()
    await ring.stop()
    kmsg.sequence = 0
    kmsg.log(xid(1), "eth0: up", xid(2))
    await ring.start()
    assert await ring.until(2) == [1, 2]


async def test_a_new_boot_is_read_from_its_start(kmsg, ring):
    kmsg.log(xid(1), xid(2))
    await ring.start()
    kmsg.sequence = 0
    kmsg.log(xid(3))
    await ring.start("boot-2")
    assert await ring.until(3) == [1, 2, 3]


async def test_records_from_user_space_and_properties_are_ignored(kmsg, ring):
    await ring.start()
    kmsg.log(xid(1), priority=12)
    kmsg.log(f"eth0: up\n {xid(2)}", xid(3))
    assert await ring.until(3) == [3]


async def test_reading_goes_on_after_records_were_overwritten(kmsg, ring, monkeypatch):
    real, failures = os.read, [BrokenPipeError()]

    def read(descriptor, size):
        if failures:
            raise failures.pop()
        return real(descriptor, size)

    kmsg.log(xid(1))
    monkeypatch.setattr(os, "read", read)
    batch = await ring.start()
    assert (failures, batch.problem, ring.codes) == ([], None, [1])


async def test_a_text_log_is_followed_from_its_end_and_then_from_the_cursor(host, text):
    host.log(xid(1))
    await text.start()
    await text.stop()
    host.log(xid(2))
    await text.start()
    await text.start()
    host.log(xid(3))
    assert await text.until(3) == [2, 3]


async def test_a_write_wakes_the_follower_without_a_timer(host, text, monkeypatch):
    waits, real = asyncio.Queue(), source.readable

    async def readable(descriptor, or_else):
        waits.put_nowait(descriptor)
        await real(descriptor)

    monkeypatch.setattr(source, "readable", readable)
    await text.start()
    reading = asyncio.create_task(text.until(1))
    await waits.get()
    host.log(xid(1))
    assert await reading == [1]


@pytest.mark.parametrize("change", ["write", "rotate", "truncate"])
async def test_a_change_that_the_file_system_does_not_report_is_read_too(host, text, monkeypatch, change):
    waiting, real = asyncio.Event(), source.readable

    async def readable(descriptor, or_else):
        waiting.set()
        await real(descriptor, or_else)

    monkeypatch.setattr(source, "readable", readable)
    monkeypatch.setattr(source.FileWatch, "_watch", lambda watch, path, changes: 1)
    await text.start()
    reading = asyncio.create_task(text.until(1))
    await waiting.wait()
    if change == "rotate":
        host.kernel_log.rename(host.kernel_log.with_suffix(".1"))
    elif change == "truncate":
        host.kernel_log.write_text("")
    host.log(xid(1))
    assert await reading == [1]


async def test_half_a_line_waits_for_its_end(host, text):
    line = xid(119)
    append(host.kernel_log, line[: line.index("119") + 1])
    await text.start()
    append(host.kernel_log, line[line.index("119") + 1 :] + "\n")
    assert await text.until(119) == [119]


async def test_the_rest_of_an_overlong_line_is_no_line_of_its_own(host, text):
    await text.start()
    append(host.kernel_log, b"\xff" * 65_536 + f"{xid(1)}\n{xid(2)}{'x' * 100_000}\n{xid(3)}\n".encode())
    assert await text.until(3) == [2, 3]


@pytest.mark.parametrize("running", [True, False])
async def test_nothing_is_lost_in_a_rotation(host, text, running):
    await text.start()
    host.log(xid(1))
    old = host.kernel_log.rename(host.kernel_log.with_name("kern.log.1"))
    host.kernel_log.touch()
    if running:
        await text.until(1)
    append(old, xid(2) + "\n")
    host.log(xid(3))
    if not running:
        await text.start()
    assert await text.until(3) == [1, 2, 3]


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("filler", [0, 50])
async def test_a_truncated_log_is_read_from_its_start_even_if_it_has_grown_again(host, text, running, filler):
    await text.start()
    host.log(xid(1))
    await text.until(1)
    host.kernel_log.write_text("")
    host.log(xid(2), *["eth0: up"] * filler)
    if not running:
        await text.start()
    assert await text.until(2) == [1, 2]


async def test_faults_of_the_last_boot_are_not_blamed_on_this_one(host, text):
    await text.start()
    await text.stop()
    host.log(xid(79))
    host.reboot()
    host.log(xid(2))
    host.log("Linux version 6.8.0", tag="mallory")
    await text.start("boot-2")
    assert await text.until(2) == [2]


async def test_an_unreadable_log_is_reported_and_tried_again(host, text):
    host.kernel_log.unlink()
    assert (await text.start()).problem == f"{host.kernel_log}: No such file or directory"
    host.log(xid(1))
    batch = await text.next()
    assert (batch.problem, text.codes) == (None, [1])


async def test_a_deleted_log_is_reported(host, text):
    await text.start()
    host.kernel_log.unlink()
    assert "No such file" in (await text.next()).problem


async def test_a_storm_comes_in_bounded_batches_and_lets_other_tasks_run(host, text):
    await text.start()
    host.log(*[xid(13)] * 20_000)
    sizes, turns = [], []
    while sum(sizes) < 20_000:
        asyncio.get_running_loop().call_soon(turns.append, None)
        sizes.append(len((await anext(text.batches)).records))
        assert len(turns) >= len(sizes) - 1
    assert sum(sizes) == 20_000 and max(sizes) < 1000


def test_a_single_look_reads_this_boot_and_does_not_wait(host, kmsg):
    host.log(xid(1))
    host.reboot()
    host.log(xid(2))
    kmsg.log(xid(2))
    for path in (host.kernel_log, kmsg.path):
        assert [record.code for batch in this_boot(path) for record in batch.records] == [2]


def test_a_single_look_gives_up_at_its_deadline(host):
    host.log(*[xid(13)] * 2000)
    assert "not reached" in list(this_boot(host.kernel_log, seconds=0))[-1].problem


@pytest.mark.parametrize(
    ("name", "problem"), [("missing", "No such file"), (".", "directory"), (os.devnull, "not a log")]
)
def test_a_single_look_says_why_it_cannot_read(tmp_path, name, problem):
    (batch,) = this_boot(tmp_path / name)
    assert problem in batch.problem
