"""Whose a card is by the scheduler alone, and whether an AMD card is in use."""

import pytest

from gpu_watchdog.model.allocations import Claim, Pool
from gpu_watchdog.model.cards import Card, Identity, Process
from gpu_watchdog.schedulers.placement import holders


def amd(**fields):
    return Card(Identity(vendor="amd"), resource="amd.com/gpu", **fields)


def jobs_by_card(pool, busy=()):
    cards = [amd(utilization_percent=100 * (number in busy)) for number in range(4)]
    return [[claim.job for claim in holders(cards, [pool], card)] for card in cards]


def test_of_several_pods_none_is_known_to_have_a_card():
    pool = Pool("amd.com/gpu", 4, 4, claims=[Claim(2, job="a"), Claim(2, job="b")])
    assert jobs_by_card(pool, busy=range(4)) == [[]] * 4


def test_a_lone_pod_has_the_card_that_is_busy():
    assert jobs_by_card(Pool("amd.com/gpu", 4, 4, claims=[Claim(1, job="a")]), busy=[2]) == [[], [], ["a"], []]


@pytest.mark.parametrize(("capacity", "expected"), [(4, [[], ["7"], [], []]), (32, [[]] * 4)])
def test_slurms_index_names_a_card_unless_it_counts_partitions(capacity, expected):
    pool = Pool("gpu", capacity, capacity, per_card=1, claims=[Claim(1, job="7", places=[1])])
    assert jobs_by_card(pool) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"owners": [Process(5)]}, True),
        ({"owners": [], "utilization_percent": 60}, True),  # Video or graphics, which KFD does not list.
        ({"owners": []}, False),
        ({}, None),
    ],
)
def test_an_amd_card_is_in_use_by_its_processes_or_its_load(fields, expected):
    assert amd(**fields).busy() is expected
