"""Clears a GPU, reboots a node and requeues jobs on a real Slurm cluster."""

import pytest

from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.snapshot import Owner
from support.parts import eventually

OURS = "gpu-watchdog: lost [gpuwatchdog]"
SLUID = "s5K1KKYAYG5D00"


@pytest.fixture
def watchdog(slurm, open_adapter):
    return open_adapter(slurm.config, requeue=True)


def work(*indices, on=(), elsewhere=()):
    owners, others = (tuple(Owner(pid=1, slurm_job=job) for job in jobs) for jobs in (on, elsewhere))
    return GpuWork(indices=indices, owners=owners, elsewhere=others)


def waits_for(*jobs):
    return sorted(f"job {job} of nobody" for job in jobs)


async def reaches(slurm, job, state):
    await eventually(lambda: slurm.job_state(job) == state)
    return job


async def failed(slurm, node, *options):
    return await reaches(slurm, slurm.submit(node, *options, command="exit 1"), "FAILED")


async def two_tasks(slurm):
    """An array on n1. Returns the tasks' names and the ids of their cgroups, of which the last is the array's own."""
    array = slurm.submit("n1", "--array=0-1")
    tasks = [await reaches(slurm, f"{array}_{task}", "RUNNING") for task in range(2)]
    ids = [slurm.run("squeue", "-h", "-j", task, "-o%A") for task in tasks]
    assert ids[1] == array
    return tasks, ids


async def test_a_gpus_jobs_are_those_seen_on_it_and_those_given_it_unless_seen_elsewhere(slurm, open_adapter):
    watchdog = open_adapter(slurm.config)
    first, second, third = (slurm.submit("n1", gpus=2) for _ in range(3))
    never_asked, other_node = slurm.submit("n1", gpus=0), slurm.submit("n2")
    await watchdog.cordon("n1", "c1", "lost")
    for given, expected in [
        (work(0), [first]),
        (work(3, 4), [second, third]),
        (work(7), []),
        (work(7, on=[never_asked, other_node, "99999", SLUID, "-a", None]), [never_asked]),
        (work(0, on=[second], elsewhere=[first]), [second]),
        (work(0, on=[first], elsewhere=[first]), [first]),
    ]:
        assert sorted(await watchdog.drain_gpus("n1", given)) == waits_for(*expected), given
    assert {slurm.job_state(job) for job in (first, second, third, never_asked)} == {"RUNNING"}


async def test_with_requeue_only_the_gpus_jobs_that_allow_it_are_moved(slurm, watchdog):
    moved, pinned, bystander = slurm.submit("n1"), slurm.submit("n1", "--no-requeue"), slurm.submit("n1")
    await watchdog.cordon("n1", "c1", "lost")
    assert sorted(await watchdog.drain_gpus("n1", work(0, 1))) == waits_for(moved, pinned)
    await reaches(slurm, moved, "PENDING")
    assert await watchdog.drain_gpus("n1", work(0, 1, on=[moved])) == waits_for(pinned)
    assert [slurm.restarts(job) for job in (moved, pinned, bystander)] == [1, 0, 0]


@pytest.mark.parametrize(("node", "gres"), [("n2", "shard:1"), ("n3", "mps:50")])
async def test_a_share_of_a_gpu_counts_for_that_gpu_alone(slurm, open_adapter, node, gres):
    watchdog = open_adapter(slurm.config)
    slurm.submit(node)
    jobs = [slurm.submit(node, f"--gres={gres}", gpus=0) for _ in range(2)]
    await watchdog.cordon(node, "c1", "lost")
    assert sorted(await watchdog.drain_gpus(node, work(1))) == waits_for(*jobs)
    assert await watchdog.drain_gpus(node, work(2)) == []


async def test_on_a_node_with_mig_slurms_numbers_are_not_taken_for_cards(slurm, wrapped):
    watchdog = wrapped('[ "$3" != node ] || { $real "$@" | sed s/Gres=gpu:h100/Gres=gpu:1g.10gb/; exit; }')
    _, seen = slurm.submit("n1"), slurm.submit("n1")
    await watchdog.cordon("n1", "c1", "lost")
    assert await watchdog.drain_gpus("n1", work(0, on=[seen])) == waits_for(seen)


async def test_a_sluid_is_looked_up(slurm, wrapped):
    """From 26.05, squeue takes a SLUID wherever it takes a job's number."""
    job = slurm.submit("n1")
    watchdog = wrapped(f'set -- $(echo "$@" | sed s/{SLUID}/{job}/)')
    slurm.drain("n1", OURS)
    assert await watchdog.drain_gpus("n1", work(7, on=[SLUID])) == waits_for(job)
    assert await watchdog.drain_gpus("n1", work(0, elsewhere=[SLUID])) == []
    assert await watchdog.requeue("n1", SLUID, running=True) is True


@pytest.mark.parametrize("by", ["process", "index", "requeue"])
async def test_the_task_that_has_its_arrays_id_is_requeued_alone(slurm, watchdog, by):
    tasks, ids = await two_tasks(slurm)
    await watchdog.cordon("n1", "c1", "lost")
    if by == "requeue":
        assert await watchdog.requeue("n1", ids[1], running=True) is True
    else:
        given = work(1) if by == "index" else work(7, on=ids[1:])
        assert await watchdog.drain_gpus("n1", given) == waits_for(tasks[1])
    await reaches(slurm, tasks[1], "PENDING")
    assert slurm.job_state(tasks[0]) == "RUNNING"
    for job in ids:
        assert await watchdog.requeue("n1", job, running=True) is True
    await reaches(slurm, tasks[0], "PENDING")
    for job in ids:
        assert await watchdog.requeue("n1", job, running=True) is True
    assert [slurm.restarts(task) for task in tasks] == [1, 1]


async def test_a_heterogeneous_job_is_requeued_as_a_whole(slurm, watchdog):
    parts = ("--nodelist=n2", ":", "--nodelist=n1", "--gres=gpu:1")
    job = await reaches(slurm, slurm.run("sbatch", "--parsable", "-o/dev/null", "--wrap=sleep 300", *parts), "RUNNING")
    await watchdog.cordon("n1", "c1", "lost")
    assert await watchdog.drain_gpus("n1", work(0)) == [f"job {job}+1 of root"]
    await eventually(lambda: slurm.run("squeue", "-h", "-j", job, "-o%T").split() == ["PENDING"] * 2)


async def test_nothing_is_done_to_a_node_that_is_not_ours(slurm, watchdog):
    dead, job = await failed(slurm, "n1"), slurm.submit("n1")
    await watchdog.cordon("n1", "c1", "lost")
    assert await watchdog.stop_clients("n1") == []
    for act in (lambda: slurm.drain("n1", "keep out"), lambda: slurm.resume("n1")):
        act()
        assert await watchdog.drain_gpus("n1", work(0, on=[job])) is None
        assert await watchdog.stop_clients("n1") is None
        assert await watchdog.reboot("n1") is False
        for each in (dead, job):
            assert await watchdog.requeue("n1", each, running=True) is False
    assert (slurm.job_state(dead), slurm.job_state(job)) == ("FAILED", "RUNNING")
    assert "REBOOT_REQUESTED" not in slurm.flags("n1")


async def test_a_failed_job_is_requeued_once_even_if_it_fails_again_elsewhere(slurm, watchdog):
    job = await failed(slurm, "n1")
    await watchdog.cordon("n1", "c1", "lost")
    for _ in range(2):
        assert await watchdog.requeue("n1", job, running=False) is True
        assert (slurm.job_state(job), slurm.restarts(job)) == ("PENDING", 1)
    slurm.run("scontrol", "update", f"jobid={job}", "reqnodelist=n2", "starttime=now")
    await reaches(slurm, job, "FAILED")
    assert await watchdog.requeue("n1", job, running=True) is True
    assert (slurm.job_state(job), slurm.restarts(job)) == ("FAILED", 1)


async def test_a_job_that_ended_otherwise_or_elsewhere_or_forbids_it_is_not_requeued(slurm, watchdog):
    jobs = [
        await reaches(slurm, slurm.submit("n1", command="true"), "COMPLETED"),
        await failed(slurm, "n1", "--no-requeue"),
        await failed(slurm, "n2"),
        slurm.submit("n1", "--no-requeue"),
        slurm.submit("n2"),
        slurm.run("sbatch", "--parsable", "-o/dev/null", "--hold", "--wrap=true"),
        cancelled := slurm.submit("n1"),
    ]
    slurm.run("scancel", cancelled)
    await reaches(slurm, cancelled, "CANCELLED")
    victim = await failed(slurm, "n1")
    await watchdog.cordon("n1", "c1", "lost")
    for job in (*jobs, "99999", "9999999999", SLUID, "", "0", "-a", f"{victim},{victim}", f"{victim}\n", f"{victim}_*"):
        assert await watchdog.requeue("n1", job, running=True) is False, job
    assert {slurm.restarts(job) for job in (*jobs, victim)} == {0}


@pytest.mark.parametrize("state", ["RUNNING", "SUSPENDED"])
async def test_a_job_that_still_runs_is_requeued_only_if_asked(slurm, watchdog, state):
    job = slurm.submit("n1")
    if state == "SUSPENDED":
        slurm.run("scontrol", "suspend", job)
    await watchdog.cordon("n1", "c1", "lost")
    assert await watchdog.requeue("n1", job, running=False) is None
    assert slurm.job_state(job) == state
    assert await watchdog.requeue("n1", job, running=True) is True
    await eventually(lambda: watchdog.requeue("n1", job, running=True))
    assert (slurm.job_state(job), slurm.restarts(job)) == ("PENDING", 1)


async def test_a_completing_job_is_left_until_slurm_says_how_it_ended(slurm, watchdog):
    job = slurm.submit("n1")
    await watchdog.cordon("n1", "c1", "lost")
    with slurm.frozen("n1"):
        slurm.run("scancel", job)
        assert await watchdog.requeue("n1", job, running=True) is None
        assert await watchdog.drain_gpus("n1", work(0, on=[job])) == waits_for(job)
        assert slurm.job_state(job) == "COMPLETING"
    await reaches(slurm, job, "CANCELLED")
    assert await watchdog.requeue("n1", job, running=True) is False


async def test_a_job_that_is_cancelled_just_before_its_requeue_stays_cancelled(slurm, wrapped):
    job = slurm.submit("n1")
    watchdog = wrapped(f'[ "$1" != requeue ] || {slurm.bin}/scancel {job}')
    await watchdog.cordon("n1", "c1", "lost")
    assert await watchdog.requeue("n1", job, running=True) is None
    await reaches(slurm, job, "CANCELLED")


async def test_our_drain_and_mark_outlast_each_reboot_which_runs_once(slurm, watchdog, open_adapter):
    await watchdog.cordon("n1", "c1", "lost")
    for count in (1, 2):
        assert await watchdog.reboot("n1") and await watchdog.reboot("n1")
        slurm.daemons.wait_until(lambda count=count: slurm.reboots("n1") == count)
        assert await watchdog.reboot("n1")
        slurm.finish_reboot("n1")
        assert (slurm.flags("n1"), slurm.reason("n1")) == ({"IDLE", "DRAIN"}, f"{OURS} : reboot issued")
        assert await open_adapter(slurm.config).survey() == {"n1": "ours"}
    assert await watchdog.release("n1", held=True, rebooted=True) == "free"
    assert slurm.job_state(slurm.submit("n1")) == "RUNNING"
    assert (slurm.reboots("n1"), slurm.reboots("n2")) == (2, 0)


async def test_a_reboot_that_cannot_happen_is_a_permanent_error_with_its_cure(
    slurm, watchdog, wrapped, open_adapter, tmp_path
):
    conf = tmp_path / "slurm.conf"
    conf.write_text(slurm.conf.read_text().replace("RebootProgram=", "#"))
    slurm.power_down("n2")
    for adapter, node, cure in [
        (open_adapter(slurm.config, slurm_conf=conf), "n1", "set one in slurm.conf"),
        (wrapped('exec setpriv --reuid=65534 --regid=65534 --clear-groups $real "$@"'), "n1", "run the engine as root"),
        (watchdog, "n2", "power it up"),
    ]:
        await watchdog.cordon(node, "c1", "lost")
        with pytest.raises(ActionError, match=cure) as raised:
            await adapter.reboot(node)
        assert raised.value.permanent
        assert not slurm.flags(node) & {"REBOOT_REQUESTED", "REBOOT_ISSUED"}


async def test_a_reboot_whose_answer_is_lost_may_still_happen(slurm, wrapped):
    watchdog = wrapped(
        '[ "$1" != reboot ] || { $real "$@"; echo Socket timed out on send/recv operation >&2; exit 1; }'
    )
    await watchdog.cordon("n1", "c1", "lost")
    with pytest.raises(ActionError, match="timed out") as raised:
        await watchdog.reboot("n1")
    assert not raised.value.permanent
    await eventually(lambda: slurm.reboots("n1"))


async def test_the_self_check_says_when_there_is_no_reboot_program(watchdog, wrapped):
    assert "RebootProgram" not in (await watchdog.self_check()).detail
    found = await wrapped("$real \"$@\" | sed '/^RebootProgram/s/= .*/= (null)/'; exit").self_check()
    assert found.result == "ok" and "no RebootProgram" in found.detail


async def test_a_power_cycled_node_returns_to_service(slurm, watchdog, open_adapter):
    await watchdog.cordon("n1", "c1", "lost")
    slurm.register("n1", booted=True)
    assert ("DOWN" in slurm.flags("n1")) == ("22.05" in slurm.run("scontrol", "--version"))
    assert await open_adapter(slurm.config).release("n1", held=True, rebooted=True) == "free"
    assert slurm.job_state(slurm.submit("n1")) == "RUNNING"


@pytest.mark.parametrize("then_reboots", [False, True])
async def test_a_persons_down_outlasts_our_reboot(slurm, watchdog, open_adapter, then_reboots):
    await watchdog.cordon("n1", "c1", "lost")
    await watchdog.reboot("n1")
    slurm.finish_reboot("n1")
    reason = "RMA 12" + " : reboot issued : reboot timed out" * then_reboots
    slurm.update("n1", "state=down", f"reason={reason}")
    assert await open_adapter(slurm.config).release("n1", held=True, rebooted=True) == "foreign"
    assert "DOWN" in slurm.flags("n1") and slurm.reason("n1") == reason
