"""A GPU against its equally busy siblings. The healthy figures are those of a real H100 under load."""

import random

import pytest

from gpu_watchdog.agent.report import Reporter
from gpu_watchdog.fleet.faults import list_faults
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.receivers.render import word
from support.core import HOOK
from support.diffs import Watch, gpu

BUSY = {"utilization_percent": 100, "clock_mhz": 1980, "clock_reason": "none", "celsius": 59}
BUSY |= {"power_watts": 630, "power_limit_watts": 700}
IDLE = {"utilization_percent": 0, "clock_mhz": 345, "clock_reason": "idle", "power_watts": 70, "celsius": 41}
SLOW = {"clock_mhz": 396, "power_watts": 200}
CAPPED = {"clock_reason": "power_cap", "power_watts": 695}
HOT = {"celsius": 80}
DAY = 24 * 3600


def node(*first, count=8, **rest):
    """Busy cards. The first ones differ each in its own way, and the others by `rest`."""
    return [gpu(n, **BUSY | (first[n] if n < len(first) else rest)) for n in range(count)]


def raised(cards, polls=200):
    events = Watch(*cards).see(*cards, looks=polls)
    return [(int(event.slot[5:7]), event.type) for event in events]


def suffering(fault):
    watch = Watch(*node())
    assert len(watch.see(*node(fault), looks=60)) == 1
    return watch


def test_a_slow_gpu_is_raised_at_the_sixtieth_poll_and_cleared_at_the_thirtieth():
    watch, slow = Watch(*node()), node(SLOW | {"clock_reason": "power_brake", "owners": [{"pid": 7}]})
    assert watch.types(*slow, looks=59) == []
    [event] = watch.see(*slow)
    assert describe(event).endswith("runs at 396 MHz, and its siblings at 1,980: the power brake is on")
    assert (event.type, event.data["owners"]) == ("clock.lagging", [{"pid": 7}])
    assert watch.types(*slow, looks=100) + watch.types(*node(), looks=29) == []
    [event] = watch.see(*node())
    assert (event.type, event.data["ending"], watch.diff.state.conditions) == ("clock.recovered", "measured", {})


HEALTHY = {
    "an idle card": node(IDLE),
    "idle cards at any clock": node(IDLE | {"clock_mhz": 120}, **IDLE | {"clock_mhz": 1980}),
    "the only busy card": node(SLOW, **IDLE | {"clock_mhz": 1980}),
    "a light load": node(SLOW | {"utilization_percent": 60}),
    "a heavier job": node(CAPPED | {"clock_mhz": 1200}, power_watts=300),
    "a heavier job among jobs at the cap": node(CAPPED | {"clock_mhz": 1200}, **CAPPED),
    "a T4 at its base clock": node(CAPPED | {"clock_mhz": 585}, clock_mhz=1590),
    "a heavier job where the driver gives no reasons": node({"clock_mhz": 1200, "clock_reason": None}),
    "a little slower": node({"clock_mhz": 1600}),
    "all set slow": node(**SLOW, clock_reason="clock_setting"),
    "MIG": node(SLOW | HOT | {"sharing": "mig", "utilization_percent": None}),
    "MIG with a load": node(SLOW | {"sharing": "mig"}),
    "another model": node(SLOW | HOT | {"gpu": {"pci": "0000:00:00.0", "sku": "NVIDIA A100"}}),
    "another's lighter job, and no reasons": node(
        {"clock_mhz": 1400, "power_watts": 250, "clock_reason": None, "owners": [{"pid": 1, "slurm_job": "1"}]},
        owners=[{"pid": 2, "slurm_job": "2"}],
    ),
    "no clock": node({"clock_mhz": None}),
    "a single card": node(SLOW | HOT, count=1),
    "a rear row": node(*[{"celsius": 74}] * 4),
    "a rear row that is far hotter": node(*[{"celsius": 83}] * 4),
    "one rear card at work": node({"celsius": 83}, {}, {}, {}, {}, **IDLE),
    "hotter at more power": node(HOT, power_watts=300, celsius=45),
    "hotter at an unknown power": node(HOT | {"power_watts": None}, power_watts=None),
    "cooling down after a job": node(IDLE | HOT, **IDLE),
}


@pytest.mark.parametrize("cards", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_node_raises_nothing(cards):
    assert raised(cards) == []


@pytest.mark.parametrize(
    ("card", "reason", "configured"),
    [
        ({"clock_mhz": 1400}, "none", False),
        (SLOW | {"clock_reason": "idle"}, "idle", False),
        (SLOW | {"clock_reason": None, "power_watts": None}, "unknown", False),
        ({"clock_mhz": 1200, "clock_reason": "software_thermal"}, "software_thermal", False),
        (CAPPED | {"clock_mhz": 1200, "power_watts": 300}, "power_cap", False),
        (CAPPED | {"clock_mhz": 396}, "power_cap", False),
        (CAPPED | {"clock_mhz": 1200, "power_watts": 300, "power_limit_watts": 300}, "power_limit", True),
        (SLOW | {"clock_reason": "clock_setting"}, "clock_setting", True),
    ],
)
def test_the_reason_is_given_and_a_setting_is_marked(card, reason, configured):
    [cause] = suffering(card).diff.state.conditions.values()
    assert (cause.data["reason"], cause.data["configured"]) == (reason, configured)


@pytest.mark.parametrize(("slow", "count"), [(1, 2), (2, 4), (4, 8)])
def test_up_to_half_of_the_cards_may_be_slow(slow, count):
    assert raised(node(*[SLOW] * slow, count=count)) == [(n, "clock.lagging") for n in range(slow)]


@pytest.mark.parametrize("seed", range(3))
def test_pauses_between_steps_neither_hide_a_slow_card_nor_accuse_another(seed):
    chance, watch, events = random.Random(seed), Watch(*node()), []
    for _ in range(150):
        events += watch.see(*node(*(IDLE if chance.random() < 0.3 else SLOW if n == 3 else {} for n in range(8))))
    assert [(event.type, event.slot) for event in events] == [("clock.lagging", "0000:03:00.0")]


def test_one_good_sample_only_delays_it():
    watch = Watch(*node())
    assert watch.types(*node(SLOW), looks=50) + watch.types(*node()) == []
    assert watch.types(*node(SLOW), looks=14) == ["clock.lagging"]


@pytest.mark.parametrize("between", [{}, IDLE], ids=["at full speed", "idle"])
def test_slow_starts_do_not_add_up(between):
    watch = Watch(*node())
    for _ in range(4):
        assert watch.types(*node(SLOW), looks=45) + watch.types(*node(between), looks=60) == []


def test_a_suspicion_writes_no_state_or_report_and_holds_up_no_release():
    watch = Watch(*node())
    watch.see(*node(), looks=3)
    (reporter := Reporter(watch.settings, watch.diff)).due(watch.now)
    for n in range(50):
        watch.see(*node({"clock_mhz": 400 + n, "clock_reason": ("none", "power_cap")[n % 2], "power_watts": 200 + n}))
        assert not watch.diff.state_changed and not reporter.due(watch.now)
    assert len(watch.levels().data["answering"]) == 8


@pytest.mark.parametrize(
    "cards",
    [node(**IDLE), node(IDLE | {"clock_mhz": 1980}), node(SLOW, **IDLE), node(**SLOW), node({"clock_mhz": 1600})],
    ids=["all idle", "idle at full clock", "siblings idle", "siblings as slow", "a little better"],
)
def test_what_is_no_evidence_of_health_clears_nothing(cards):
    watch = suffering(SLOW)
    watch.restart()
    assert watch.types(*cards, looks=200) == []


def test_a_card_that_works_alone_at_its_siblings_old_clock_has_recovered():
    assert suffering(SLOW).types(*node({}, **IDLE), looks=30) == ["clock.recovered"]


def test_a_setting_that_all_cards_get_ends_it():
    setting = SLOW | {"clock_reason": "clock_setting"}
    assert suffering(setting).types(*node(**setting), looks=30) == ["clock.recovered"]


@pytest.mark.parametrize("fault", [SLOW, HOT], ids=["slow", "hot"])
class TestEveryConditionEnds:
    def test_at_a_reboot_and_comes_back_if_it_lasts(self, fault):
        (watch := suffering(fault)).reboot()
        [event] = watch.see(*node(**IDLE))
        assert describe(event).endswith("the node was rebooted") and not watch.diff.state.conditions
        assert len(watch.see(*node(fault), looks=200)) == 1

    def test_with_a_new_card(self, fault):
        watch = suffering(fault)
        assert watch.types(*node({"card": 1}), looks=100) == ["device.replaced"]
        assert not watch.diff.state.conditions

    def test_a_day_after_it_last_showed(self, fault):
        watch = suffering(fault)
        watch.see(*node(fault))
        watch.now += 2 * DAY
        assert watch.types(*node(fault)) + watch.types(*node(**IDLE), looks=100) == []
        watch.now += DAY - 102
        assert watch.types(*node(**IDLE)) == []
        assert [event.data["ending"] for event in watch.see(*node(**IDLE))] == ["expired"]


@pytest.mark.parametrize(("fault", "ended"), [(SLOW, ["clock.recovered"]), (HOT, [])])
def test_a_reset_may_cure_a_clock_but_no_heat_sink(fault, ended):
    watch = suffering(fault | {"energy_joules": 1000})
    assert watch.types(*node(IDLE | {"energy_joules": 0})) == ["device.reset", *ended]


def test_a_hot_card_is_raised_below_its_thresholds_and_cleared_only_at_the_same_power():
    watch = suffering(HOT)
    [cause] = watch.diff.state.conditions.values()
    assert describe(cause).endswith("runs at 80 °C, and its siblings at 59 °C, for the same power (630 W)")
    assert watch.types(*node(IDLE), looks=100) + watch.types(*node({"power_watts": 300}), looks=100) == []
    assert watch.types(*node(), looks=30) == ["temperature.converged"]


def test_a_card_that_has_crossed_a_threshold_gets_no_early_warning():
    watch = Watch(*node())
    assert watch.types(*node({"celsius": 86}), looks=200) == ["temperature.crossed"]


def test_hot_cards_are_found_on_a_board_with_rows_and_beside_one_sibling():
    cards = node(HOT, HOT, {}, {}, celsius=45)
    assert raised(cards) == [(0, "temperature.diverged"), (1, "temperature.diverged")]
    assert raised(node(HOT, count=2, celsius=50)) == [(0, "temperature.diverged")]


@pytest.mark.parametrize(
    ("stages", "kind", "incidents"),
    [
        ([HOT, SLOW | {"celsius": 86, "slowdowns": ["software_thermal"], "clock_reason": "power_cap"}], "heat", 4),
        ([SLOW | {"slowdowns": ["power_brake"], "clock_reason": "power_brake"}], "power", 2),
        ([SLOW], "slow GPU", 1),
    ],
)
def test_one_cause_is_one_fault_and_one_message_to_the_owner(make_rig, stages, kind, incidents):
    rig, watch = make_rig(owners={"via": HOOK}), Watch(*node())
    for stage in stages:
        for _ in range(10):
            watch.now = rig.now
            for event in watch.see(*node(stage | {"owners": [{"pid": 7, "user": "user-1"}]}), looks=40):
                rig.step(event)
            rig.wait(40)
    [fault] = list_faults(rig.state, rig.now)[0]
    assert (fault.kind, len(fault.incidents), rig.cordoned) == (kind, incidents, set())
    assert len(rig.deliver("owner")) == 1


def test_the_owner_is_not_told_to_throw_results_away(make_rig):
    rig, watch = make_rig(owners={"via": HOOK}), Watch(*node())
    [event] = watch.see(*node(SLOW | {"owners": [{"pid": 7, "user": "ada"}]}), looks=60)
    rig.step(event)
    rig.wait(60)
    assert "does not affect its results" in word(rig.deliver("owner"), for_owner=True).body
