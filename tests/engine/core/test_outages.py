"""A switch takes many nodes' ports down: one fault, which leaves the budget to others."""

import random

import pytest

from gpu_watchdog.engine.core.fault_text import NETWORK, WAIT
from gpu_watchdog.engine.core.inputs import Heartbeats
from gpu_watchdog.engine.core.status_text import OUTAGE, service_word
from gpu_watchdog.fleet.faults import list_faults
from gpu_watchdog.fleet.reliability import records_in
from support.people import CHAT, People

MINUTE = 60
NODES = [f"n{number:02}" for number in range(40)]


def port(rig, kind, node, number=0, **fields):
    part = {"kind": "port", "name": f"mlx5_{number}/1", "pci": f"0000:a{number}:00.0"}
    if kind != "flapped":
        fields["condition"] = f"port {part['pci']}/1/down"
    usual = {"down": {"reason": "no_link"}, "flapped": {"delta": 1, "total": 1}}.get(kind, {})
    rig.send(f"port.{kind}", node, None, component=part, **usual | fields)


@pytest.fixture
def fleet(make_rig):
    def make(nodes=NODES, **settings):
        rig = make_rig(**{"max_cordoned": 4, "receivers": {"ops": CHAT}} | settings)
        for node in nodes:
            rig.send("agent.started", node)
        return rig

    return make


def switch_fails(rig, nodes=NODES[:16], over=5, wait=None):
    for node in nodes:
        port(rig, "down", node)
        (wait or rig.wait)(1 if nodes.index(node) < over else 0)


@pytest.mark.parametrize("count", [1, 4])
def test_a_few_ports_that_stay_down_cordon_their_nodes(fleet, count):
    switch_fails(rig := fleet(), NODES[:count])
    rig.wait(4 * MINUTE)
    assert service_word(rig.state.nodes["n00"]) == "waiting for other nodes"
    rig.wait(20)
    assert rig.cordoned == set(NODES[:count])


def test_a_fleet_too_small_for_an_outage_does_not_wait_for_one(fleet):
    port(rig := fleet(NODES[:4]), "down", "n00")
    rig.wait(4 * MINUTE)
    assert rig.cordoned == {"n00"}


def test_an_outage_cordons_nothing_and_leaves_the_budget_to_a_lost_gpu(fleet):
    switch_fails(rig := fleet())
    rig.wait(24 * 60 * MINUTE)
    assert not rig.decided("node.cordoned") and not rig.decided("budget.exhausted")
    assert {service_word(rig.state.nodes[node]) for node in NODES[:16]} == {OUTAGE}
    for node in ("n00", "n39"):
        rig.send("device.lost", node)
    rig.wait(MINUTE)
    assert rig.cordoned == {"n00", "n39"}


def test_a_node_whose_gpu_is_mended_returns_although_the_outage_lasts(fleet):
    switch_fails(rig := fleet())
    rig.wait(10 * MINUTE)
    rig.send("device.lost", "n00")
    rig.wait(MINUTE)
    rig.send("device.recovered", "n00")
    rig.wait(60 * MINUTE)
    assert [each["node"] for each in rig.decided("node.released")] == ["n00"]


def test_an_outage_is_one_message_and_its_end_another(fleet):
    people = People(rig := fleet())
    switch_fails(rig, wait=people.wait)
    people.wait(10 * MINUTE)
    [text] = people.texts()
    assert "16 of the fleet's 40 nodes" in text and f"Next: {NETWORK}" in text
    assert "NOT cordoned" in text and "(16): n[00-15]" in text
    [outbreak] = list_faults(rig.state, rig.now)[1]
    assert len(outbreak.nodes) == 16
    for node in NODES[:16]:
        port(rig, "restored", node)
        port(rig, "flapped", node)
    people.wait(MINUTE)
    assert {each.next_step for each in list_faults(rig.state, rig.now)[0]} == {WAIT}
    people.wait(15 * MINUTE)
    assert len(people.texts()) == 2
    assert not rig.state.incidents and not rig.decided("node.cordoned")


def test_the_last_nodes_to_recover_are_not_cordoned_but_one_that_stays_down_is(fleet):
    switch_fails(rig := fleet())
    rig.wait(30 * MINUTE)
    for node in NODES[:15]:
        port(rig, "restored", node)
        rig.wait(10)
    assert not rig.cordoned
    rig.wait(2 * MINUTE)
    assert rig.cordoned == {"n15"}
    rig.wait(20 * MINUTE)
    assert [each["node"] for each in rig.decided("node.cordoned")] == ["n15"]
    assert [each.next_step[:15] for each in list_faults(rig.state, rig.now)[0]] == ["Check the cable"]


def test_an_outage_may_spread_over_minutes(fleet):
    rig = fleet()
    for node in NODES[:16]:
        port(rig, "down", node)
        rig.wait(25)
    rig.wait(10 * MINUTE)
    assert not rig.decided("node.cordoned")


@pytest.mark.parametrize("reason", ["card_lost", "no_answer", "missing"])
def test_no_switch_explains_a_dead_card(fleet, reason):
    rig = fleet(max_cordoned=10)
    for node in NODES[:6]:
        port(rig, "down", node, reason=reason)
    rig.wait(4 * MINUTE)
    assert rig.cordoned == set(NODES[:6])


@pytest.mark.parametrize("kind", ["down", "flapped"])
def test_an_outage_hides_no_later_fault_of_one_of_its_nodes(fleet, kind):
    rig = fleet()
    for _ in range(1 if kind == "down" else 3):
        for node in NODES[:16]:
            port(rig, kind, node)
        rig.wait(10 * MINUTE)
    port(rig, "down", "n00", number=1)
    rig.wait(5 * MINUTE)
    assert rig.cordoned == {"n00"}


def test_nodes_that_flapped_do_not_vouch_for_one_that_stays_down(fleet):
    rig = fleet()
    for node in NODES[:16]:
        port(rig, "down" if node == "n00" else "flapped", node)
    rig.wait(5 * MINUTE)
    assert rig.cordoned == {"n00"}


def test_a_third_flap_that_other_nodes_share_cordons_nothing(fleet):
    port(rig := fleet(), "flapped", "n00")
    for _ in range(2):
        rig.wait(20 * MINUTE)
        for node in NODES[:16]:
            port(rig, "flapped", node)
    rig.wait(3 * 60 * MINUTE)
    assert rig.decided("incident.opened") and not rig.decided("node.cordoned")


def test_a_switchs_flap_frees_no_node_that_is_out_for_its_own(fleet):
    rig = fleet()
    for nodes in (["n00"], ["n00"], ["n00"], NODES[:16]):
        for node in nodes:
            port(rig, "flapped", node)
        rig.wait(20 * MINUTE)
    assert rig.cordoned == {"n00"}


def test_a_second_outage_during_the_probation_of_some_cordons_nothing(fleet):
    switch_fails(rig := fleet())
    rig.wait(10 * MINUTE)
    for node in NODES[:16]:
        port(rig, "restored", node)
        rig.wait(30 if node == "n11" else 0)
    rig.wait(9 * MINUTE + 45)
    switch_fails(rig)
    rig.wait(30 * MINUTE)
    assert not rig.decided("node.cordoned")


def test_people_hear_when_the_last_nodes_are_cordoned(fleet):
    people = People(rig := fleet())
    switch_fails(rig)
    people.wait(10 * MINUTE)
    for node in NODES[4:16]:
        port(rig, "restored", node)
    people.wait(2 * MINUTE + 5)
    assert rig.cordoned == set(NODES[:4])
    people.wait(3 * MINUTE)
    assert "The node is cordoned" in people.texts()[-1]


@pytest.mark.parametrize("wait", [0, 30 * MINUTE])
def test_ending_a_hold_does_not_overrule_a_port_that_is_still_down(fleet, wait):
    switch_fails(rig := fleet())
    rig.wait(10 * MINUTE)
    rig.send("hold.requested", "n00", by="operator")
    for node in NODES[1:16]:
        port(rig, "restored", node)
    rig.wait(wait)
    rig.send("release.requested", "n00", by="operator")
    rig.wait(5 * MINUTE)
    assert rig.cordoned == {"n00"}


@pytest.mark.parametrize("again", [False, True])
def test_nodes_that_are_held_for_work_on_a_switch_return_when_released(fleet, again):
    rig = fleet()
    for node in NODES[:16]:
        rig.send("hold.requested", node, by="operator")
    switch_fails(rig)
    rig.wait(30 * MINUTE)
    for node in NODES[:16]:
        port(rig, "restored", node)
    rig.wait(MINUTE)
    switch_fails(rig, NODES[: 16 * again])
    for node in NODES[:16]:
        rig.send("release.requested", node, by="operator")
    rig.wait(MINUTE)
    assert not rig.cordoned
    rig.wait(30 * MINUTE)
    assert not rig.cordoned and not rig.decided("budget.exhausted")


def test_bad_cables_that_go_on_flapping_make_no_outage_of_the_next(fleet):
    rig = fleet(max_cordoned=10)
    for count in range(1, 8):
        for _ in range(10):
            for node in NODES[:count]:
                port(rig, "flapped", node)
            rig.wait(MINUTE)
    assert rig.cordoned == set(NODES[:7])


def test_silent_nodes_keep_no_outage_going(fleet):
    switch_fails(rig := fleet(max_cordoned=10))
    rig.wait(10 * MINUTE)
    rig.step(Heartbeats(silent=dict.fromkeys(NODES[1:5], 300)))
    for node in NODES[5:16]:
        port(rig, "restored", node)
    rig.wait(20 * MINUTE, watching=False)
    assert "n00" in rig.cordoned
    rig.send("agent.stopped", "n00")
    rig.wait(20 * MINUTE, watching=False)
    assert not rig.decided("node.released")


def restart_agent(rig, node):
    down = {key: each for key, each in rig.state.nodes[node].conditions.items() if each.type == "port.down"}
    still = [{"type": each.type, "since": each.time, "data": each.data, "condition": key} for key, each in down.items()]
    rig.send("agent.started", node, conditions=still)


def reboot(rig, nodes, minutes, apart=0):
    for node in nodes:
        rig.send("agent.stopped", node)
    rig.wait(minutes * MINUTE)
    for node in nodes:
        restart_agent(rig, node)
        rig.wait(apart)


@pytest.mark.parametrize(("size", "away", "apart"), [(16, 12, 0), (16, 16, 30), (5, 1, 0)])
def test_rebooting_the_nodes_of_an_outage_cordons_none(fleet, size, away, apart):
    switch_fails(rig := fleet(), NODES[:size])
    rig.wait(10 * MINUTE)
    reboot(rig, NODES[:away], 10, apart)
    rig.wait(30 * MINUTE)
    assert not rig.decided("node.cordoned")


def test_a_lost_gpu_does_not_wait_for_absent_nodes(fleet):
    people = People(rig := fleet())
    switch_fails(rig, NODES[:5])
    people.wait(10 * MINUTE)
    rig.send("agent.stopped", "n04")
    people.wait(2 * MINUTE)
    rig.send("device.lost", "n00")
    people.wait(MINUTE)
    assert rig.cordoned == {"n00"} and "The node is cordoned" in people.texts()[-1]


@pytest.mark.parametrize("restart", [False, True])
def test_an_outage_that_shows_again_gives_the_budget_back(fleet, restart):
    people = People(rig := fleet())
    switch_fails(rig)
    people.wait(10 * MINUTE)
    for node in NODES[4:16]:
        rig.send("agent.stopped", node)
    people.wait(60 * MINUTE)
    assert rig.cordoned == set(NODES[:4])
    if restart:
        rig.restart()
    for node in NODES[4:16]:
        restart_agent(rig, node)
    rig.send("device.lost", "n39")
    people.wait(10 * MINUTE)
    assert rig.cordoned == {"n39"}
    assert {service_word(rig.state.nodes[node]) for node in NODES[:16]} == {OUTAGE}
    assert {each["reason"] for each in rig.decided("node.released")} == {"its fault is part of a network outage"}
    assert "(16): n[00-15]" in people.texts()[-1]


def test_nor_do_ports_that_are_back_and_wait_for_a_person(fleet):
    switch_fails(rig := fleet(rules="- {name: r, event: port.down, actions: [cordon], until: manual}"))
    rig.wait(10 * MINUTE)
    for node in NODES[1:16]:
        port(rig, "restored", node)
    rig.wait(5 * MINUTE)
    assert rig.cordoned == {"n00"}


def test_a_link_may_train_again_after_an_outage(fleet):
    switch_fails(rig := fleet())
    rig.wait(10 * MINUTE)
    for node in NODES[:16]:
        port(rig, "restored", node)
    for _ in range(2):
        rig.wait(MINUTE)
        port(rig, "down", "n00")
        restart_agent(rig, "n00")
        rig.wait(30)
        port(rig, "restored", "n00")
    assert not rig.decided("node.cordoned")
    port(rig, "down", "n00")
    rig.wait(4 * MINUTE)
    assert rig.cordoned == {"n00"}


@pytest.mark.parametrize(("nodes", "cordoned"), [(16, set()), (1, {"n00"})])
def test_only_a_fault_of_its_own_ends_a_nodes_override(fleet, nodes, cordoned):
    (rig := fleet()).send("device.lost", "n00")
    rig.wait(MINUTE)
    del rig.cluster["n00"]
    rig.settle(inspect=True)
    rig.wait(MINUTE)
    switch_fails(rig, NODES[:nodes])
    rig.wait(10 * MINUTE)
    assert rig.cordoned == cordoned


def test_flaps_that_are_over_are_forgotten(fleet):
    rig = fleet()
    for node in NODES:
        port(rig, "flapped", node)
        rig.wait(2 * 60 * MINUTE)
    assert len(rig.core.world.sharing) <= 4


def test_a_fault_names_a_port_that_is_still_down(fleet):
    port(rig := fleet(), "down", "n00")
    port(rig, "down", "n00", number=1)
    rig.wait(10 * MINUTE)
    port(rig, "restored", "n00")
    rig.wait(15 * MINUTE)
    assert [each.cause for each in list_faults(rig.state, rig.now)[0]] == ["port mlx5_1/1 is down: it has no link"]


def test_ports_that_fail_one_by_one_are_no_outage(fleet):
    rig = fleet(max_cordoned=10)
    for node in NODES[:6]:
        port(rig, "down", node)
        rig.wait(10 * MINUTE)
    assert rig.cordoned == set(NODES[:6])


def test_nor_are_they_to_an_engine_that_reads_of_them_late(fleet):
    rig = fleet(max_cordoned=10)
    rig.wait(24 * 60 * MINUTE)
    for hours, node in zip(range(6, 0, -1), NODES, strict=False):
        port(rig, "down", node, at=rig.now - hours * 60 * MINUTE)
    rig.wait(10 * MINUTE)
    assert rig.cordoned == set(NODES[:6])
    assert [record.outage for record in records_in(rig.state)] == [None] * 6


def test_a_port_that_was_down_before_stays_cordoned_and_a_later_one_is_cordoned(fleet):
    port(rig := fleet(), "down", "n38")
    rig.wait(60 * MINUTE)
    switch_fails(rig)
    rig.wait(60 * MINUTE)
    port(rig, "down", "n39")
    rig.wait(10 * MINUTE)
    assert rig.cordoned == {"n38", "n39"}


def test_a_switch_that_keeps_restarting_cordons_nothing(fleet):
    rig = fleet()
    for _ in range(5):
        for node in NODES[:16]:
            port(rig, "flapped", node)
        rig.wait(20 * MINUTE)
    rig.wait(3 * 60 * MINUTE)
    assert rig.decided("incident.opened") and not rig.decided("node.cordoned")
    assert not rig.state.incidents


@pytest.mark.parametrize(("times", "pause"), [(3, 20 * MINUTE), (6, 10)])
def test_one_port_that_keeps_flapping_cordons(fleet, times, pause):
    rig = fleet()
    for _ in range(times):
        port(rig, "flapped", "n00")
        rig.wait(pause)
    assert rig.cordoned == {"n00"}


@pytest.mark.parametrize("after", [4 * MINUTE + 5, 10 * MINUTE])
def test_an_outage_outlasts_a_restart_of_the_engine(fleet, after):
    switch_fails(rig := fleet())
    rig.wait(after)
    rig.now += 30 * MINUTE
    rig.restart()
    rig.wait(30 * MINUTE)
    assert not rig.decided("node.cordoned")
    for node in NODES[1:16]:
        port(rig, "restored", node)
    rig.wait(30 * MINUTE)
    assert rig.cordoned == {"n00"}


def test_an_operator_can_still_hold_a_node(fleet):
    switch_fails(rig := fleet())
    rig.wait(10 * MINUTE)
    rig.send("hold.requested", "n00", by="operator", reason="no fabric")
    rig.wait(MINUTE)
    assert rig.cordoned == {"n00"}


def test_a_dead_port_starts_no_remedy(fleet):
    port(rig := fleet(remediation={"steps": ["reset_gpu", "reboot"]}), "down", "n00")
    rig.wait(120 * MINUTE)
    assert rig.cordoned == {"n00"} and not rig.decided("remediation.started")


def mishap(rig, chance, down, lost):
    nodes, kind = NODES[:12], chance.choice(["down", "up", "switch", "switch back", "flap", "gpu", "restart", "away"])
    chosen = chance.sample(nodes, chance.randrange(3, 13) if "switch" in kind or kind == "flap" else 1)
    number = chance.randrange(2)
    for node in chosen:
        if kind in ("down", "switch") and (node, number) not in down:
            down.add((node, number))
            port(rig, "down", node, number)
        elif kind in ("up", "switch back") and (node, number) in down:
            down.remove((node, number))
            port(rig, "restored", node, number)
        elif kind == "flap":
            port(rig, "flapped", node, number)
        elif kind == "gpu":
            lost ^= {node}
            rig.send("device.lost" if node in lost else "device.recovered", node)
        elif kind in ("restart", "away"):
            rig.now += 20 * MINUTE * (kind == "away")
            rig.restart()
        rig.wait(chance.choice((0, 0, 1, 20)))


@pytest.mark.parametrize("seed", range(20))
def test_a_dead_port_ends_up_cordoned_unless_five_are_dead_and_everything_ends(fleet, seed):
    rig, chance, down, lost = fleet(NODES[:12], max_cordoned=12), random.Random(seed), set(), set()
    for _ in range(15):
        mishap(rig, chance, down, lost)
        rig.wait(chance.choice((5, MINUTE, 5 * MINUTE, 30 * MINUTE)))
    rig.wait(3 * 60 * MINUTE)
    faulty = {node for node, _ in down}
    assert lost <= rig.cordoned
    for node in faulty - rig.cordoned:
        assert service_word(rig.state.nodes[node]) == OUTAGE and len(faulty) >= 5
    for node, number in down:
        port(rig, "restored", node, number)
    for node in lost:
        rig.send("device.recovered", node)
    rig.wait(60 * MINUTE)
    # A node that was cordoned three times waits for a person.
    assert all(each.first.policy.manual for each in rig.state.incidents.values())
    assert rig.cordoned == {each.first.event.node for each in rig.state.incidents.values()}
