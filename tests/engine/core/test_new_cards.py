"""A fault that shows on a new card while the old card's incident is still open."""

import pytest

from gpu_watchdog.engine.core.inputs import Heartbeats
from gpu_watchdog.model.faults import record_of
from gpu_watchdog.store.card_records import faulty_gpus
from support.events import event, pci
from support.people import People

WORN = """\
- name: worn
  event: repair.pending
  actions: [cordon, notify]
  message: "card {{ gpu.serial }} is worn"
  remedy: reset_gpu
  until: {for: 1m}
"""
XID = "- {name: xid, event: xid.logged, actions: [cordon], remedy: reset_gpu, until: {for: 1h}}"
REMAP = {"kind": "row_remap", "condition": "repair"}


def on_card(rig, card, kind="repair.pending", fields=REMAP):
    """An event about that card, in the first slot of n1."""
    given = event(kind, at=rig.now, **fields)
    given.data["gpu"] |= {"uuid": card and f"GPU-{card}", "serial": card}
    given.agentid, given.bootid, given.agentseq = "agent-n1", f"boot-{rig._boots['n1']}", next(rig._sequences["n1"])
    return given


def start_with_new_card(rig, *faults):
    """As an agent does that has lost its state, and so knows of no old card."""
    listed = [
        {"condition": each.condition, "type": each.type, "since": each.time, "data": each.data} for each in faults
    ]
    cards = {pci(0): "GPU-new", pci(1): "GPU-n1-1"}
    rig.send("agent.started", remedies=["reset_gpu", "reboot"], conditions=listed, cards=cards, answering=list(cards))


@pytest.mark.parametrize("news", ["after a recovery", "raised again", "listed", "during the drain"])
def test_a_new_card_with_the_old_ones_fault_is_the_one_that_is_reset_and_named(mending, news):
    people = People(rig := mending(WORN))
    rig.step(on_card(rig, "old"))
    rig.wait(5 if news == "during the drain" else 0)
    if news == "after a recovery":
        rig.step(on_card(rig, "old", "repair.completed"))
    again = on_card(rig, "new")
    rig.step(again.model_copy(update={"type": "repair.noted"}) if news == "listed" else again)
    start_with_new_card(rig, again)
    rig.restart()
    people.wait(5)
    rig.reach("reset_gpu")
    assert rig.asked()["reset_gpu"][1].gpus == ["GPU-new"]
    (fault,) = rig.state.faults.values()
    assert [(gpu.uuid, gpu.serial) for gpu in faulty_gpus(fault)] == [("GPU-new", "new")]
    assert record_of(fault).cards == ["GPU-old", "GPU-new"]
    assert "card new is worn" in people.texts()[-1]
    assert "card new is worn" in rig.state.nodes["n1"].cordon.reason


def test_a_release_for_the_old_cards_fault_does_not_cover_the_new_cards(mending):
    rig = mending(WORN)
    rig.step(old := on_card(rig, "old"))
    rig.send("release.requested", by="operator")
    rig.step(old.model_copy(update={"id": "again", "agentseq": next(rig._sequences["n1"])}))
    rig.settle()
    assert not rig.cordoned
    rig.step(on_card(rig, "new"))
    rig.settle()
    assert rig.cordoned


def test_a_fault_of_a_card_that_has_left_does_not_rule_out_the_reset_of_the_new_one(mending):
    rig = mending(WORN + XID)
    rig.step(on_card(rig, "old", "xid.logged", {}))
    rig.step(worn := on_card(rig, "new"))
    start_with_new_card(rig, worn)
    rig.reach("reset_gpu")
    assert rig.asked()["reset_gpu"][1].gpus == ["GPU-new"]


def test_a_fault_that_left_with_its_card_needs_no_remedy(mending):
    rig = mending(XID)
    rig.step(on_card(rig, "old", "xid.logged", {}))
    start_with_new_card(rig)
    rig.settle()
    rig.wait(60)
    assert rig.cordoned and not rig.asked() and rig.state.nodes["n1"].ladder is None


def test_a_later_event_with_no_uuid_does_not_rule_out_the_reset(mending):
    rig = mending(XID)
    rig.step(on_card(rig, "old", "xid.logged", {}))
    rig.step(on_card(rig, None, "xid.logged", {}))
    rig.settle()
    rig.reach("reset_gpu")
    assert rig.asked()["reset_gpu"][1].gpus == ["GPU-old"]


def test_an_event_with_no_uuid_after_the_card_has_left_gets_a_remedy(mending):
    rig = mending(XID)
    rig.step(on_card(rig, "old", "xid.logged", {}))
    start_with_new_card(rig)
    rig.wait(60)
    rig.step(on_card(rig, None, "xid.logged", {}))
    rig.settle()
    rig.reach("reboot")
    assert rig.story() == ["started reboot"]


def test_an_event_with_no_uuid_after_a_reboot_is_not_put_down_to_the_card_that_has_left(mending):
    """The log can be read before the first poll has ended."""
    rig = mending("- {name: xid, event: xid.logged, actions: [cordon], until: {event: node.rebooted, for: 5m}}")
    rig.step(on_card(rig, "old", "xid.logged", {}))
    rig.wait(60)
    rig.send("agent.stopped")
    rig._boots["n1"] += 1
    rig.send("node.rebooted")
    rig.step(on_card(rig, None, "xid.logged", {}))
    start_with_new_card(rig)
    rig.wait(600)
    assert (rig.cordoned, rig.decided("incident.resolved")) == ({"n1"}, [])


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_node_stays_out_until_its_new_card_has_been_read(mending, is_sound):
    rig = mending("- {name: spent, event: repair.failed, actions: [cordon]}")
    rig.step(on_card(rig, "old", "repair.failed"))
    rig.settle()
    rig.step(on_card(rig, "new", "device.replaced", {"previous": {"uuid": "GPU-old"}, "condition": "repair"}))
    assert rig.state.nodes["n1"].cordon.phase == "held"
    if not is_sound:
        rig.step(on_card(rig, "new", "repair.failed"))
    rig.step(Heartbeats(watching=["n1"]))
    rig.settle()
    assert bool(rig.cordoned) is not is_sound
    assert len(rig.state.nodes["n1"].cordons) == 1
