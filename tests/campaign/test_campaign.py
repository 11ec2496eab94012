"""Short campaigns. benchmarks/campaign.py runs the long ones."""

import pytest

from campaign.checker import untested
from campaign.failures import KINDS
from campaign.plan import ON_NATS, SITES, Plan
from campaign.run import Campaign


def test_a_seed_gives_one_timetable_with_every_kind_of_failure():
    first, again, other = (Plan(seed, 1, 30, len(ON_NATS), 3).steps(0) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(step.kind for step in first) == sorted(ON_NATS)


def test_every_kind_of_failure_has_a_site():
    assert {kind for site in SITES.values() for kind in site.get("kinds", ON_NATS)} == set(KINDS)


@pytest.fixture
def play(request, tmp_path, slack, nvml_libraries, cuda_library, release_env):
    async def play(site, seconds, **changes):
        settings = {"nodes": 4, "kinds": ON_NATS} | SITES[site] | changes
        plan = Plan(1, 1, seconds, len(settings["kinds"]), window=3, longest=4, **settings)
        cluster = request.getfixturevalue("slurm" if plan.scheduler == "slurm" else "kube")
        campaign = Campaign(tmp_path, plan, cluster, slack, (nvml_libraries, cuda_library), release_env)
        assert await campaign.run() == []
        assert {kind for kind, *_ in campaign.record.failures} >= set(plan.kinds)
        assert untested(campaign.record, plan.mends) == []
        return campaign.record

    return play


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_promises_hold_through_every_failure_of_a_fleet_on_nats(play):
    await play("kubernetes", 35)


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_they_hold_on_one_machine(play):
    await play("embedded", 40)


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_they_hold_through_an_upgrade(play):
    record = await play("upgrade", 30, kinds=("kill engine", "cut agent", "kill server"))
    assert [kind for kind, *_ in record.failures].count("upgrade") == 6


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_they_hold_while_slurms_nodes_are_mended(play):
    record = await play("slurm-remedies", 15, kinds=("kill engine", "kill agent", "stall scheduler"), patience=600)
    assert any(job.end for job in record.jobs)
