"""Heartbeats that say that the bus refuses the node's events."""

from gpu_watchdog.bus.port import Record
from gpu_watchdog.engine.workers.liveness import HeartbeatWatch
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import SILENT, NodeState
from support.events import event


def read(watch, second, refused, node):
    """A reading with a new heartbeat."""
    beat = Heartbeat(interval=10, watching=not refused, refused=refused).model_dump_json().encode()
    return watch.changes({"n1": Record(beat, second, second)}, {"n1": node} if node else {}, second)


def test_a_node_that_was_refused_from_its_start_is_enrolled_and_then_silent_until_an_event_is_taken():
    watch, node = HeartbeatWatch(60), NodeState()
    read(watch, 0, "full", None)
    assert list(read(watch, 10, "full", None).heard) == ["n1"]
    assert not any(read(watch, second, "full", node).silent for second in range(20, 70, 10))
    changes = read(watch, 70, "full", node)
    assert (changes.silent, changes.refused) == ({"n1": 70}, {"n1": "full"})
    node.conditions[SILENT] = event("node.silent", seconds=70)
    assert not read(watch, 80, "full", node).heard
    assert list(read(watch, 90, None, node).heard) == ["n1"]


def test_refusals_that_come_and_go_do_not_add_up():
    watch, node = HeartbeatWatch(60), NodeState()
    assert not any(
        read(watch, second, "no answer" if second % 60 else None, node).silent for second in range(0, 300, 10)
    )
