"""Heartbeats that say that the bus refuses the node's events."""

from gpu_watchdog.bus.port import Record
from gpu_watchdog.engine.workers.liveness import HeartbeatWatch
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import SILENT, NodeState
from support.events import event


def read(watch, second, refused, node, sent=None, agentseq=None):
    """A reading with a new heartbeat, or with the one that was `sent` earlier."""
    beat = Heartbeat(interval=10, watching=not refused, refused=refused, agentseq=agentseq)
    record = Record(beat.model_dump_json().encode(), sent or second, sent or second)
    return watch.changes({"n1": record}, {"n1": node} if node else {}, second)


def test_a_node_that_was_refused_from_its_start_is_enrolled_and_then_silent_until_an_event_is_taken():
    watch, node = HeartbeatWatch(60), NodeState()
    read(watch, 0, "full", None)
    assert list(read(watch, 10, "full", None).heard) == ["n1"]
    assert not any(read(watch, second, "full", node).silent for second in range(20, 70, 10))
    changes = read(watch, 70, "full", node)
    assert (changes.silent, changes.refused) == ({"n1": 70}, {"n1": "full"})
    node.conditions[SILENT] = event("node.silent", seconds=70, refused="full")
    assert not read(watch, 80, "full", node).heard
    # The agent has restarted, and its events still wait.
    assert not read(watch, 90, None, node).heard
    assert list(read(watch, 100, None, node, agentseq=7).heard) == ["n1"]


def test_a_silence_is_reported_again_when_its_cause_changes():
    watch, node, reported = HeartbeatWatch(60), NodeState(), []
    for second in range(10, 500, 10):
        # The agent is away from 10 to 200, refused from then on, and away again after 300.
        sent = 10 if second < 200 else min(second, 300)
        changes = read(watch, second, "full" if sent > 10 else None, node, sent)
        assert not changes.heard
        if changes.silent:
            reported.append((second, changes.silent["n1"], refused := changes.refused.get("n1")))
            node.conditions[SILENT] = event("node.silent", seconds=70, refused=refused)
    assert reported == [(80, 70, None), (200, 190, "full"), (370, 70, None)]


def test_a_node_whose_events_get_through_again_is_not_reported_for_its_last_refused_heartbeat():
    watch, node = HeartbeatWatch(60), NodeState()
    node.conditions[SILENT] = event("node.silent", seconds=70, refused="full")
    assert not any(read(watch, second, "full", node).silent for second in range(10, 200, 10))
    del node.conditions[SILENT]
    assert not read(watch, 200, "full", node).silent


def test_refusals_that_come_and_go_do_not_add_up():
    watch, node = HeartbeatWatch(60), NodeState()
    assert not any(
        read(watch, second, "no answer" if second % 60 else None, node).silent for second in range(0, 300, 10)
    )
