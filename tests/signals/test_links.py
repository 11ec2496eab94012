"""Links are judged against what the machine itself has shown, never against a data sheet."""

import pytest

from gpu_watchdog.signals import resets
from support.diffs import Watch, gpu

LONG = 100


def card(width, load=0, slot=0, **fields):
    return gpu(slot, **{"pcie_width": width, "pcie_max_width": 16, "utilization_percent": load} | fields)


def test_a_card_that_has_always_been_narrow_is_healthy_until_it_narrows_further():
    watch = Watch(card(8))
    assert watch.see(card(8), looks=LONG) + watch.see(card(8, 100), looks=LONG) == []
    (narrowed,) = watch.see(card(4, 100), looks=LONG)
    assert (narrowed.type, narrowed.data["width"], narrowed.data["max_width"]) == ("pcie.narrowed", 4, 8)
    assert watch.types(card(8), looks=LONG) == ["pcie.restored"]


def test_a_card_that_keeps_its_lanes_at_idle_is_judged_at_idle_even_after_a_reboot():
    watch = Watch(card(16))
    watch.see(card(16), looks=15)
    watch.reboot()
    assert watch.types(card(8), looks=LONG) == ["pcie.narrowed"]
    watch.reboot()
    assert watch.types(card(8), looks=LONG) == []
    assert watch.types(card(16), looks=LONG) == ["pcie.restored"]


@pytest.mark.parametrize(
    "day",
    [
        [(card(16, 100), LONG), (card(16), 30), (card(4), LONG)],
        [(card(4), LONG), (card(16, 100), LONG), (card(16), 30)],
        [(card(16, performance_state=0), LONG), (card(4, performance_state=8), LONG)],
        [(card(16, pcie_speed="16.0 GT/s PCIe"), LONG), (card(1, pcie_speed="2.5 GT/s PCIe"), LONG)],
        [(card(16, 100), LONG), (card(16, 5), LONG), (card(4, 5), LONG), (card(4, 30, performance_state=8), LONG)],
    ],
    ids=["slow to let go", "idle first", "held awake", "a slower link", "a desktop's load"],
)
def test_a_card_that_gives_up_lanes_to_save_power_is_healthy(day):
    watch = Watch(day[0][0])
    assert [event for reading, polls in day * 3 for event in watch.see(reading, looks=polls)] == []


def test_a_card_that_saves_power_comes_back_after_a_reboot_although_it_gets_no_work():
    watch = Watch(card(4))
    watch.see(card(4), looks=LONG)
    watch.see(card(16, 100))
    bursts = [kind for _ in range(5) for load in (100, 0) for kind in watch.types(card(4, load), looks=5)]
    assert bursts + watch.types(card(4), looks=LONG) == ["pcie.narrowed"]
    watch.reboot()
    assert watch.types(card(4), looks=LONG) == ["pcie.restored"]


def test_a_card_that_was_wrongly_blamed_at_idle_is_not_blamed_again_once_work_has_widened_it():
    watch = Watch(card(16))
    watch.see(card(16), looks=LONG)
    assert watch.types(card(4), looks=LONG) + watch.types(card(16, 100), looks=LONG) == [
        "pcie.narrowed",
        "pcie.restored",
    ]
    assert watch.see(card(4), looks=LONG) == []


def test_the_operators_width_counts_from_the_first_poll_and_can_accept_a_narrower_link():
    watch = Watch(card(8), expected={"pcie_width": 16})
    assert watch.types(card(8), looks=LONG) == ["pcie.narrowed"]
    assert watch.types(card(16), looks=LONG) + watch.types(card(8, 100), looks=LONG) == [
        "pcie.restored",
        "pcie.narrowed",
    ]
    watch.restart(expected={"pcie_width": 8})
    assert watch.types(card(8, 100), looks=LONG) == ["pcie.restored"]


@pytest.mark.parametrize("start_again", [Watch.restart, Watch.reboot])
def test_a_width_that_was_accepted_for_one_slot_does_not_excuse_another(start_again):
    watch = Watch(card(16, 100), card(8, 100, slot=1), expected={"pcie_width": 8})
    start_again(watch)
    assert watch.types(card(8, 100), card(8, 100, slot=1), looks=LONG) == ["pcie.narrowed"]
    start_again(watch)
    assert watch.types(card(8, 100), card(8, 100, slot=1), looks=LONG) == []


def test_narrower_than_its_siblings_at_first_sight_is_only_uneven():
    cards = [card(16), card(16, slot=1), card(8, slot=2), card(8, slot=3, pcie_max_width=8)]
    watch = Watch(*cards)
    assert [(event.type, event.slot) for event in watch.see(*cards, looks=LONG)] == [("pcie.uneven", cards[2].slot)]
    watch.restart(expected={"pcie_width": 8})
    assert watch.types(*cards, looks=LONG) == ["pcie.restored"]


def test_an_idle_card_is_not_compared_with_a_busy_sibling():
    assert Watch(card(16, 100), card(4, slot=1)).see(card(16, 100), card(4, slot=1), looks=LONG) == []


def test_a_slots_width_holds_for_a_new_card_but_not_for_a_new_machine():
    def after_swap(*new):
        watch = Watch(card(16, 100), card(16, 100, slot=1))
        return [kind for kind in watch.types(*new, looks=LONG) if kind != "device.replaced"]

    assert after_swap(card(8, 100, card=1), card(16, 100, slot=1)) == ["pcie.narrowed"]
    assert after_swap(card(8, 100, card=1), card(8, 100, slot=1, card=1)) == []


def linked(counts, sku="NVIDIA H100 80GB HBM3", of=18, **fields):
    cards = [gpu(slot, nvlinks={link: link < up for link in range(of)}, **fields) for slot, up in enumerate(counts)]
    for each in cards:
        each.gpu.sku = sku
    return cards


def blamed(cards, **agent):
    return [event.slot for event in Watch(*cards, **agent).see(*cards, looks=LONG) if event.type == "nvlink.down"]


@pytest.mark.parametrize(
    ("cards", "slots"),
    [
        (linked([18, 18, 0, 18, 18, 18, 18, 18], fabric="healthy"), [2]),
        (linked([12, 12, 12, 10], "NVIDIA A100-SXM4-80GB", nvswitch_links=12), [3]),
        (linked([0, 12, 12, 12]), [0]),
        (linked([12] * 8, fabric="healthy"), []),
        (linked([5, 5, 5, 4], "Tesla V100-SXM2-16GB", of=6), []),
        (linked([12, 12, 0, 0], "NVIDIA H100 PCIe"), []),
        (linked([12, 12, 0], "NVIDIA H100 PCIe"), []),
        (linked([12, 12, 12, 12, 12, 12, 0, 0], "NVIDIA A100 80GB PCIe"), []),
    ],
    ids=["none of 18", "10 of 12", "no switch", "12 of 18", "half a board", "a pair", "a pair of 3", "three pairs"],
)
def test_nvlinks_are_compared_with_siblings_at_first_sight(cards, slots):
    assert blamed(cards) == [cards[slot].slot for slot in slots]


def test_a_gpu_that_lists_no_link_at_all_is_compared_too():
    cards = linked([18] * 8, fabric="healthy")
    cards[4].nvlinks = {}
    assert blamed(cards) == [cards[4].slot]


def test_links_that_are_no_longer_listed_are_down_if_a_sibling_or_the_operator_says_so():
    cards = linked([18] * 4)
    watch = Watch(*cards)
    assert [event.slot for event in watch.see(*linked([0], of=0), *cards[1:], looks=LONG)] == [cards[0].slot]
    assert Watch(*cards).see(*linked([0] * 4, of=0), looks=LONG) == []
    console = gpu(9)
    assert blamed([*linked([0] * 4, of=0), console], expected={"nvlinks": 18}) == [each.slot for each in cards]


@pytest.mark.parametrize(("left", "listed"), [(12, 18), (0, 0)])
def test_links_that_were_accepted_stay_accepted_without_the_setting(left, listed):
    watch = Watch(*linked([18] * 4, fabric="healthy"))
    assert watch.types(*linked([left] * 4, fabric="healthy"), looks=LONG) == ["nvlink.down"] * 4
    cards = linked([left] * 4, of=listed, fabric="healthy")
    watch.restart(expected={"nvlinks": left})
    assert watch.types(*cards, looks=LONG) == ["nvlink.restored"] * 4
    watch.restart(expected={})
    assert watch.types(*cards, looks=LONG) == []


def test_links_do_not_recover_because_the_siblings_that_had_them_are_gone():
    cards = linked([0, 18, 18, 18], fabric="healthy")
    watch = Watch(*cards)
    watch.see(*cards, looks=LONG)
    assert watch.types(cards[0], looks=LONG) == ["device.lost"] * 3


def test_the_operators_links_count_from_the_first_poll_and_can_accept_a_bridge_taken_off():
    assert len(blamed(linked([12] * 4), expected={"nvlinks": 18})) == 4
    watch = Watch(*linked([12, 12]))
    assert watch.types(*linked([0, 0]), looks=LONG) == ["nvlink.down"] * 2
    watch.restart(expected={"nvlinks": 0})
    assert watch.types(*linked([0, 0]), looks=LONG) == ["nvlink.restored"] * 2


@pytest.mark.parametrize(("switch", "events"), [(0, []), (12, ["nvlink.down"])])
def test_mig_on_one_gpu_takes_down_the_far_ends_of_its_links_unless_a_switch_is_between(switch, events):
    watch = Watch(*linked([12, 12], nvswitch_links=switch))
    cards = linked([0, 0], nvswitch_links=switch)
    cards[0].sharing = "mig"
    assert watch.types(*cards, looks=LONG) == events


def test_links_get_time_to_train_after_a_reset():
    watch = Watch(gpu(nvlinks={0: True}, fabric="healthy", energy_joules=1000))
    training = gpu(nvlinks={0: False}, fabric="in_progress", energy_joules=0)
    assert watch.types(training, looks=int(resets.LINK_GRACE)) == ["device.reset"]
    assert watch.types(training, looks=15) == ["nvlink.down", "fabric.unhealthy"]


def test_so_does_the_far_end_of_a_link():
    def pair(up, energy):
        return gpu(0, 0, nvlinks={0: up}, energy_joules=energy), gpu(1, 1, nvlinks={0: up}, energy_joules=1000)

    watch = Watch(*pair(True, 1000))
    assert watch.types(*pair(False, 0), looks=int(resets.LINK_GRACE)) == ["device.reset"]
    assert watch.types(*pair(False, 0), looks=15) == ["nvlink.down"] * 2


def test_a_different_problem_with_the_fabric_is_a_new_condition():
    watch = Watch(gpu(fabric="healthy"))
    restarts = [
        kind for state in ("in_progress", "not_started") * 3 for kind in watch.types(gpu(fabric=state), looks=20)
    ]
    assert restarts == ["fabric.unhealthy"]
    raised, cleared = watch.see(gpu(fabric="degraded"), looks=20)
    assert (raised.data["reason"], cleared.type, cleared.data["remaining"]) == (
        "degraded",
        "fabric.recovered",
        "degraded",
    )


@pytest.mark.parametrize(
    ("sharing", "cuda", "works"),
    [
        ("whole", None, False),
        ("whole", {"error": "cuInit: CUDA_ERROR_SYSTEM_NOT_READY (802)"}, False),
        ("whole", {"devices": [{"pci": "0000:00:00.0", "memory_bytes": 1}]}, True),
        ("mig", None, True),
    ],
)
def test_a_fabric_that_is_not_up_says_whether_jobs_need_it(sharing, cuda, works):
    (raised,) = Watch().see(gpu(fabric="in_progress", sharing=sharing), looks=20, cuda=cuda)
    assert raised.data["blocks_jobs"] != works
