import resource
import signal
import sqlite3
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from gpu_watchdog.agent import outbox
from gpu_watchdog.agent.store import Store
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.model.events.base import MAX_EVENT_BYTES, Event
from gpu_watchdog.model.events.devices import DeviceLost
from gpu_watchdog.signals.memory import EccErrors


def errors(kind, total):
    return Event.of(EccErrors(node="n", kind=kind, delta=1, total=total), 0)


def drain(store):
    events = []
    while head := store.outbox.first():
        store.outbox.remove(head[0])
        events.append(head[1])
    return events


def reopened(store, folder):
    store.save()
    store.close()
    return Store(folder)


def test_a_full_outbox_sheds_the_least_important_and_keeps_the_order_of_the_rest(tmp_path):
    store, lost = Store(tmp_path), Event.of(DeviceLost(node="n", reason="missing", condition="lost/a"), 0)
    first, noise = errors("uncorrected", 1), [errors("corrected", n) for n in range(outbox.MAX_EVENTS + 3)]
    with capture_logs() as logs:
        for event in (first, *noise, lost):
            store.outbox.add(event)
    store = reopened(store, tmp_path)
    assert (store.outbox.dropped, len(logs)) == (5, 5)
    assert drain(store) == [first, *noise[5:], lost]
    assert len(reopened(store, tmp_path).outbox) == 0


def test_the_outbox_is_bounded_in_bytes_too_and_takes_no_event_that_readers_would_refuse():
    waiting = outbox.Outbox({})
    with capture_logs():
        waiting.add(Event.of(DeviceLost(node="n", reason="x" * MAX_EVENT_BYTES), 0))
        assert (len(waiting), waiting.dropped) == (0, 1)
        for _ in range(100):
            waiting.add(Event.of(DeviceLost(node="n", reason="x" * 200_000), 0))
    assert len(waiting) == outbox.MAX_BYTES // 200_200


@pytest.mark.parametrize("fresh", [True, False])
def test_a_full_disk_loses_nothing_and_the_copy_catches_up(tmp_path, fresh):
    store = Store(tmp_path) if fresh else reopened(Store(tmp_path), tmp_path)
    events = [errors("uncorrected", n) for n in range(3)]
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with capture_logs() as logs:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            for event in events:
                store.state.node.skus.append(event.id)
                store.outbox.add(event)
                store.save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert ([entry["log_level"] for entry in logs], store.is_due) == (["error"], True)
    store = reopened(store, tmp_path)
    assert (drain(store), len(store.state.node.skus)) == (events, 3)


@pytest.mark.parametrize("damage", [None, "UPDATE state SET value = '{'", "DROP TABLE outbox"])
def test_a_damaged_file_is_set_aside_with_a_warning(tmp_path, damage):
    reopened(Store(tmp_path), tmp_path).close()
    if damage:
        with closing(sqlite3.connect(tmp_path / "agent.db")) as db:
            db.executescript(damage)
    else:
        (tmp_path / "agent.db").write_text("not a database" * 100)
    with capture_logs() as logs:
        store = Store(tmp_path)
    assert logs[0]["kept_as"] == str(tmp_path / "agent.db.damaged")
    store.outbox.add(event := errors("corrected", 1))
    assert drain(reopened(store, tmp_path)) == [event]


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "agent.db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / "agent.db").read_bytes()
    with pytest.raises(ConfigError, match="format 2, from a newer"):
        Store(tmp_path)
    assert (tmp_path / "agent.db").read_bytes() == before


def test_a_state_dir_that_is_taken_or_unwritable_is_refused(tmp_path):
    with closing(Store(tmp_path)), pytest.raises(ConfigError, match="another agent"):
        Store(tmp_path)
    with pytest.raises(ConfigError, match="cannot be written"):
        Store(tmp_path / "agent.db" / "below")


def test_the_time_of_the_last_poll_is_stored_only_now_and_then(tmp_path):
    store, stored = Store(tmp_path), []
    for times in ((6000, 6001), (6000, 6600)):
        for store.state.node.looked_at in times:
            due = store.is_due
            store.save()
        store.close()
        store = Store(tmp_path)
        stored.append((due, store.state.node.looked_at))
    assert stored == [(False, 6000), (True, 6600)]
