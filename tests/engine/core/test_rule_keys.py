"""What each key of a rule means."""

import pytest

from gpu_watchdog.engine.core.inputs import Heartbeats
from support.core import HOOK
from support.events import pci

HOT = """
- {name: hot, event: temperature.crossed, when: level == "critical", for: 2m, actions: [cordon, notify],
   message: "{{ gpu.sku }} is at {{ celsius }} °C", until: {event: temperature.recovered, for: 10m}}
"""
LOST = "- {name: lost, event: device.lost, severity: critical, actions: [cordon, notify]}\n"
XIDS = """
- {name: xids, event: xid.logged, when: code == 94, count: {at_least: 3, within: 1h}, per: %s,
   actions: [cordon, notify], until: {event: node.rebooted}}
"""


def test_a_fault_opens_cordons_and_notifies_and_its_recovery_undoes_all(make_rig):
    rig = make_rig(LOST)
    lost = rig.send("device.lost")
    assert rig.cordoned == {"n1"}
    assert [(data["rule"], data["cause"]) for data in rig.decided("node.cordoned")] == [("lost", lost.id)]
    [opened] = rig.deliver()
    assert (opened.status, opened.action) == ("opened", "The node is cordoned: it gets no new jobs.")
    rig.send("device.recovered")
    [resolved] = rig.deliver()
    assert (resolved.status, resolved.action) == ("resolved", "The node is back in service.")
    assert rig.cordoned == set()
    kinds = [decision.type for decision in rig.decisions]
    told = "notification.sent"
    assert kinds == ["incident.opened", "node.cordoned", told, "incident.resolved", "node.released", told]


def test_when_chooses_events(make_rig):
    rig = make_rig(HOT)
    rig.send("temperature.crossed", level="warning")
    rig.wait(3600)
    assert rig.decisions == []


def test_for_ignores_a_spike_and_acts_on_what_lasts(make_rig):
    rig = make_rig(HOT)
    rig.send("temperature.crossed")
    rig.wait(119)
    rig.send("temperature.recovered")
    rig.send("temperature.crossed")
    rig.wait(119)
    assert rig.decisions == []
    rig.wait(1)
    assert rig.cordoned == {"n1"}
    assert rig.deliver()[0].message == "H100 is at 91 °C"


def test_another_conditions_recovery_does_not_count(make_rig):
    rig = make_rig(HOT)
    rig.send("temperature.crossed")
    for other in ({"gpu": 1}, {"sensor": "memory"}, {"level": "warning"}, {"node": "n2"}):
        rig.send("temperature.recovered", **other)
    rig.wait(3600)
    assert rig.cordoned == {"n1"}


def test_a_relapse_starts_the_probation_again_in_the_same_incident(make_rig):
    rig = make_rig(HOT)
    rig.send("temperature.crossed")
    rig.wait(120)
    rig.send("temperature.recovered")
    rig.wait(599)
    rig.send("temperature.crossed")
    rig.send("temperature.recovered")
    rig.wait(599)
    assert rig.cordoned == {"n1"}
    rig.wait(1)
    assert (rig.cordoned, len(rig.decided("incident.opened"))) == (set(), 1)


def test_timers_incidents_and_counts_survive_restarts(make_rig):
    rig = make_rig(HOT + XIDS % "gpu")
    rig.send("temperature.crossed")
    for _ in range(3):
        assert rig.cordoned == set()
        rig.restart()
        rig.wait(40)
        rig.send("xid.logged", "n2")
    assert rig.cordoned == {"n1", "n2"}
    rig.send("temperature.recovered")
    rig.wait(300)
    rig.restart()
    rig.wait(300)
    assert rig.cordoned == {"n2"}


def test_a_node_stays_out_while_any_incident_wants_it(make_rig):
    rig = make_rig(LOST)
    rig.send("device.lost", gpu=0)
    rig.send("device.lost", gpu=1)
    rig.deliver()
    rig.send("device.recovered", gpu=0)
    assert (rig.cordoned, rig.deliver()[0].action) == ({"n1"}, "The node stays cordoned for lost.")
    rig.send("device.recovered", gpu=1)
    assert (rig.cordoned, len(rig.decided("node.cordoned"))) == (set(), 1)


@pytest.mark.parametrize(
    ("per", "places", "cordoned"),
    [
        ("gpu", ["n1/0", "n1/0", "n1/0"], {"n1"}),
        ("gpu", ["n1/0", "n1/0", "n1/1"], set()),
        ("node", ["n1/0", "n1/0", "n1/1"], {"n1"}),
        ("node", ["n1/0", "n1/0", "n2/0"], set()),
        ("labels.rack", ["n1/0", "n1/0", "n2/0"], {"n1", "n2"}),
        ("labels.rack", ["n1/0", "n2/0", "m1/0"], set()),
        ("labels.row", ["n1/0", "n2/0", "m1/0"], set()),
        ("fleet", ["n1/0", "n2/0", "m1/0"], {"n1", "n2", "m1"}),
    ],
)
def test_per_says_what_is_counted_together(make_rig, per, places, cordoned):
    rig = make_rig(XIDS % per)
    for node, gpu in (place.split("/") for place in places):
        rig.send("xid.logged", node, int(gpu), labels={"rack": node[0]})
    assert (rig.cordoned, len(rig.deliver())) == (cordoned, int(bool(cordoned)))


def test_each_node_of_a_shared_incident_returns_on_its_own_evidence(make_rig):
    rig = make_rig(XIDS % "fleet")
    for node in ("n1", "n2", "n2"):
        rig.send("xid.logged", node)
    rig.send("node.rebooted", "n2")
    assert (rig.cordoned, rig.decided("incident.resolved")) == ({"n1"}, [])
    rig.send("node.rebooted", "n1")
    assert (rig.cordoned, len(rig.decided("incident.resolved"))) == (set(), 1)


def test_count_forgets_what_is_older_than_its_window(make_rig):
    rig = make_rig(XIDS % "gpu")
    for _ in range(5):
        rig.send("xid.logged")
        rig.wait(1801)
    rig.wait(3600)
    assert (rig.decisions, rig.state.nodes["n1"].matches, len(rig.state.tallies)) == ([], [], 0)


def test_events_that_waited_in_an_outbox_are_counted_by_their_own_times(make_rig):
    rig = make_rig(XIDS % "gpu")
    for days in (3, 2, 1):
        rig.send("xid.logged", at=rig.now - days * 86_400)
    rig.wait(60)
    assert rig.decisions == []


def test_a_redelivered_event_has_no_second_effect(make_rig):
    rig = make_rig(XIDS % "gpu")
    first = rig.send("xid.logged")
    for _ in range(3):
        rig.restart()
        rig.step(first)
    assert rig.decisions == []


def test_until_for_alone_ends_after_a_quiet_time(make_rig):
    rig = make_rig("- {name: r, event: ecc.errors, actions: cordon, until: {for: 1h}}")
    for _ in range(2):
        rig.send("ecc.errors")
        rig.wait(3599)
        assert rig.cordoned == {"n1"}
    rig.wait(1)
    assert rig.cordoned == set()


def test_a_reboot_does_not_release_a_gpu_that_is_still_lost(make_rig):
    rig = make_rig("- {name: r, event: device.lost, actions: cordon, until: {event: node.rebooted}}")
    rig.send("device.lost")
    rig.send("node.rebooted")
    assert rig.cordoned == {"n1"}
    rig.send("device.recovered")
    assert rig.cordoned == set()


def test_until_manual_waits_for_a_person(make_rig):
    rig = make_rig("- {name: r, event: device.lost, actions: cordon, until: manual}")
    for kind in ("device.lost", "device.recovered", "node.rebooted", "device.replaced"):
        rig.send(kind)
    assert rig.cordoned == {"n1"}
    rig.send("release.requested", by="operator", reason="repaired")
    assert (rig.cordoned, rig.decided("node.released")[0]["reason"]) == (set(), "released by operator (repaired)")


def test_a_new_card_in_the_slot_clears_the_old_ones_faults(make_rig):
    rig = make_rig(LOST + XIDS % "gpu")
    for kind in ("xid.logged", "xid.logged", "xid.logged", "device.lost"):
        rig.send(kind)
    rig.send("device.replaced", gpu=1)
    assert len(rig.state.incidents) == 2
    rig.send("device.replaced")
    rig.step(Heartbeats(watching=["n1"]))
    rig.send("xid.logged")
    assert (rig.cordoned, len(rig.state.incidents)) == (set(), 0)


def test_cooldown_holds_back_repeats_but_not_news_that_lasts(make_rig):
    rig = make_rig("- {name: warm, event: temperature.crossed, actions: notify, cooldown: 1h}")
    for _ in range(5):
        rig.send("temperature.crossed")
        rig.send("temperature.recovered")
    rig.send("temperature.crossed")
    assert [news.status for news in rig.deliver()] == ["opened", "resolved"]
    rig.restart()
    rig.wait(3600)
    assert [news.status for news in rig.deliver()] == ["opened"]


def test_a_shared_cooldown_starts_with_a_message_and_not_with_a_node_that_no_receiver_wants(make_rig):
    rules = "- {name: lost, event: device.lost, per: fleet, actions: notify, cooldown: 1h}"
    rig = make_rig(rules, receivers={"ops": HOOK | {"labels": {"pool": "prod"}}})
    test, prod = {"labels": {"pool": "test"}}, {"labels": {"pool": "prod"}}
    rig.send("device.lost", "n1", **test)
    rig.send("device.recovered", "n1", **test)
    rig.send("device.lost", "n1", **test)
    rig.wait(1800)
    rig.send("device.lost", "n2", **prod)
    assert [news.status for news in rig.deliver()] == ["opened"]
    rig.send("device.recovered", "n1", **test)
    rig.send("device.recovered", "n2", **prod)
    rig.send("device.lost", "n2", **prod)
    rig.wait(3599)
    assert [news.status for news in rig.deliver()] == ["resolved"]
    rig.wait(1)
    assert [news.status for news in rig.deliver()] == ["opened"]


def test_an_event_that_nothing_clears_gives_one_message_and_no_open_incident(make_rig):
    rig = make_rig("- {name: r, event: ecc.errors, actions: notify}")
    rig.send("ecc.errors")
    assert [(news.status, news.one_off) for news in rig.deliver()] == [("opened", True)]
    assert (len(rig.state.incidents), rig.state.nodes["n1"].matches) == (0, [])


def test_receivers_get_what_names_them_and_passes_their_filters(make_rig):
    receivers = {"all": HOOK, "pager": HOOK | {"min_severity": "critical"}, "r1": HOOK | {"labels": {"rack": "r1"}}}
    rules = "- {name: warm, event: temperature.crossed, actions: notify}\n"
    rules += "- {name: ecc, event: ecc.errors, severity: critical, actions: [{notify: pager}]}\n"
    rig = make_rig(LOST + rules, receivers=receivers)
    rig.send("device.lost", labels={"rack": "r2"})
    rig.send("temperature.crossed", "n2", labels={"rack": "r1"})
    rig.send("ecc.errors", "n2", labels={"rack": "r1"})
    told = {name: [news.rule for news in rig.deliver(name)] for name in receivers}
    assert told == {"all": ["lost", "warm"], "pager": ["lost", "ecc"], "r1": ["warm"]}


def test_rules_match_decisions_without_feeding_each_other_for_ever(make_rig):
    echo = "- {name: %s, event: incident.opened, actions: notify}\n"
    rig = make_rig(LOST + echo % "a" + echo % "b")
    rig.send("device.lost")
    assert sorted(data["rule"] for data in rig.decided("incident.opened")) == ["a", "a", "b", "b", "lost"]


def test_an_expression_that_fails_is_reported_once_and_spoils_nothing_else(make_rig):
    rig = make_rig('- {name: racked, event: device.lost, when: labels.rack == "r1", actions: notify}\n' + LOST)
    for node in ("n1", "n2"):
        rig.send("device.lost", node)
    [failure] = rig.decided("rule.failed")
    assert (failure["rule"], "rack" in failure["error"], rig.cordoned) == ("racked", True, {"n1", "n2"})


def test_a_message_that_fails_does_not_cost_the_cordon(make_rig):
    rig = make_rig('- {name: r, event: device.lost, message: "{{ 1 / gpu.index }}", actions: [cordon, notify]}')
    rig.send("device.lost")
    assert (rig.cordoned, len(rig.decided("rule.failed"))) == ({"n1"}, 1)
    assert "is lost" in rig.deliver()[0].message


def test_a_new_rule_applies_to_open_conditions_and_a_removed_one_releases_nothing(make_rig):
    rig = make_rig(HOT)
    rig.send("temperature.crossed", "n1")
    rig.wait(120)
    rig.send("temperature.crossed", "n2")
    rig.send("device.lost", "n3")
    rig.reload(LOST)
    rig.wait(3600)
    assert rig.cordoned == {"n1", "n3"}
    rig.send("temperature.recovered", "n1")
    rig.wait(600)
    assert rig.cordoned == {"n3"}


def test_agent_started_heals_missed_edges_both_ways(make_rig):
    rig = make_rig(LOST)
    lost = rig.send("device.lost", "n1")
    listed = {"condition": lost.condition, "type": lost.type, "since": lost.time, "data": lost.data}
    rig.send("agent.started", "n2", conditions=[listed])
    rig.send("agent.started", "n1", conditions=[listed], answering=[pci(1)])
    assert (rig.cordoned, len(rig.decided("incident.opened"))) == ({"n1", "n2"}, 2)
    rig.send("agent.started", "n1", answering=[pci(0)])
    assert rig.cordoned == {"n2"}


def test_an_agent_that_forgot_a_gpu_does_not_vouch_for_it(make_rig):
    rig = make_rig(LOST)
    rig.send("device.lost")
    rig.send("agent.started", answering=[pci(1)])
    assert rig.cordoned == {"n1"}


def test_among_many_rules_each_match_and_each_failure_is_found(make_rig):
    rules = [f"- {{name: r{n}, event: xid.logged, when: 'code == {n} // why', actions: []}}\n" for n in range(60)]
    rig = make_rig("".join(rules) + "- {name: racked, event: xid.logged, when: labels.rack == 'a', actions: []}")
    for code in (0, 30, 999, 59):
        rig.send("xid.logged", code=code)
    assert [data["rule"] for data in rig.decided("incident.opened")] == ["r0", "r30", "r59"]
    assert [data["cause"] for data in rig.decided("rule.failed")] == [rig.decided("incident.opened")[0]["cause"]]


def test_until_a_replacement_is_not_met_by_the_same_card_coming_back(make_rig):
    rig = make_rig("- {name: r, event: device.lost, actions: cordon, until: {event: device.replaced}}")
    rig.send("device.lost")
    rig.send("device.recovered")
    assert rig.cordoned == {"n1"}
    rig.send("device.replaced")
    rig.step(Heartbeats(watching=["n1"]))
    rig.settle()
    assert rig.cordoned == set()


@pytest.mark.parametrize("rules", [None, "- {name: r, event: device.lost, actions: cordon}"])
def test_a_gpu_that_flaps_each_second_is_cordoned_although_its_agents_clock_is_slow(make_rig, rules):
    rig = make_rig(rules)
    for kind in ("device.lost", "device.recovered") * 3 + ("device.lost",):
        rig.wait(1)
        rig.send(kind, at=rig.now - 30)
    assert rig.cordoned == {"n1"}


def test_a_reload_that_removes_count_acts_on_what_was_counted(make_rig):
    rule = "- {name: r, event: xid.logged, actions: cordon, until: manual%s}"
    rig = make_rig(rule % ", count: {at_least: 3, within: 1h}")
    for node in ("n1", "n2", "n2"):
        rig.send("xid.logged", node)
    rig.reload(rule % ", count: {at_least: 2, within: 1h}")
    assert rig.cordoned == {"n2"}
    rig.reload(rule % "")
    assert rig.cordoned == {"n1", "n2"}


@pytest.mark.parametrize(("new", "left"), [("3m", 60), ("20m", 1080)])
def test_a_reload_that_changes_for_applies_to_what_is_waiting(make_rig, new, left):
    rule = "- {name: r, event: device.lost, actions: cordon, for: %s}"
    rig = make_rig(rule % "10m")
    rig.send("device.lost")
    rig.wait(120)
    rig.reload(rule % new)
    rig.wait(left - 1)
    assert rig.cordoned == set()
    rig.wait(1)
    assert rig.cordoned == {"n1"}
