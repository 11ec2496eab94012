"""A failed fan or power supply is named in what people read of the heat or the brake."""

import pytest

from gpu_watchdog.fleet.faults import list_faults
from gpu_watchdog.receivers.render import word
from support.people import BOT, People, overheat


def sensor(rig, change="failed", node="n1", kind="fan", name="FAN3", reason="failure"):
    fields = {"condition": f"{name}/{reason}"} | ({"reason": reason} if change == "failed" else {})
    rig.send(f"sensor.{change}", node, None, component={"kind": kind, "name": name}, **fields)


def cause_of(rig, kind):
    [fault] = [each for each in list_faults(rig.state, rig.now)[0] if each.kind == kind and each.node == "n1"]
    return fault.cause


@pytest.mark.parametrize("fan_first", [True, False])
def test_a_fan_is_named_whether_it_is_seen_before_the_heat_or_after(make_rig, fan_first):
    people = People(rig := make_rig(receivers={"ops": BOT}))
    for happen in (sensor, lambda rig: overheat(rig, "n1"))[:: 1 if fan_first else -1]:
        happen(rig)
        people.wait(600)
    assert "likely cause: fan FAN3" in cause_of(rig, "heat")
    assert cause_of(rig, "heat").count("likely cause") == 1
    # The first message is edited if the fan is seen later.
    read = people.texts() if fan_first else [word([each]).body for each in people.edits]
    assert any("likely cause: fan FAN3" in text for text in read)


def test_a_power_supply_is_named_for_the_brake_and_a_fan_is_not(make_rig):
    sensor(rig := make_rig(), kind="power supply", name="PS2")
    sensor(rig)
    rig.send("slowdown.started", cause="power_brake")
    rig.wait(600)
    assert "likely cause: power supply PS2" in cause_of(rig, "power")
    assert "FAN3" not in cause_of(rig, "power")


@pytest.mark.parametrize("other", ["node", "mended"])
def test_a_fan_of_another_node_or_one_that_was_mended_is_not_named(make_rig, other):
    sensor(rig := make_rig(), node="n2" if other == "node" else "n1")
    if other == "mended":
        sensor(rig, "recovered")
    overheat(rig, "n1")
    rig.wait(600)
    assert "likely cause" not in cause_of(rig, "heat")


def test_a_fan_explains_no_lost_gpu(make_rig):
    sensor(rig := make_rig())
    rig.send("device.lost")
    rig.wait(600)
    assert "likely cause" not in cause_of(rig, "lost GPU")


def test_the_dead_fan_is_named_and_no_prediction_or_lost_redundancy(make_rig):
    rig = make_rig()
    for name, reason in (("FAN3", "too_slow"), ("Spares", "redundancy_lost"), ("FAN4", "predicted")):
        sensor(rig, name=name, reason=reason)
        rig.wait(1)
    overheat(rig, "n1")
    rig.wait(600)
    assert cause_of(rig, "heat").endswith("likely cause: fan FAN3 has failed: it turns too slowly, or not at all")
    assert cause_of(rig, "fan") == "fan FAN3 has failed: it turns too slowly, or not at all"


def test_people_hear_of_a_prediction_its_failure_and_the_next_part(make_rig):
    people = People(rig := make_rig(receivers={"ops": BOT}))
    for name, reason in (("PS1", "predicted"), ("PS1", "failure"), ("PS2", "input_lost")):
        sensor(rig, kind="power supply", name=name, reason=reason)
        people.wait(600)
    assert people.titles() == [
        "Warning: fan-or-supply-failing on n1 power supply PS1",
        "Warning: power-supply-failed on n1 power supply PS1",
        "Warning: power-supply-failed on n1 power supply PS2",
    ]
