"""Drains and undrains on a real Slurm cluster."""

import asyncio
import shutil

import pytest

from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.model.actions import ActionError, Job
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.schedulers.slurm import commands
from support.parts import eventually
from support.slurm import NODES

OURS = "gpu-watchdog: lost [gpuwatchdog]"


@pytest.fixture
def watchdog(slurm, open_adapter):
    return open_adapter(slurm.config)


async def test_a_node_is_drained_with_our_reason_and_undrained(slurm, watchdog):
    assert await watchdog.inspect("n1") == "free"
    assert await watchdog.cordon("n1", "c1", "lost") == "ours"
    assert (slurm.drained(), slurm.reason("n1")) == ({"n1"}, OURS)
    assert await watchdog.cordon("n1", "c1", "lost and hot") == "ours"
    assert "lost and hot" in slurm.reason("n1")
    for _ in range(2):
        assert await watchdog.release("n1") == "free"
        assert slurm.state("n1") == "idle"


async def test_an_unchanged_reason_is_not_written_again(watchdog, wrapped):
    await watchdog.cordon("n1", "c1", "lost")
    assert await wrapped('[ "$1" != update ] || exit 1').cordon("n1", "c1", "lost") == "ours"


@pytest.mark.parametrize(
    "reason", ["", '"quoted"', "a\nNodeName=n2\n   State=IDLE", "a|b\0\x1b[2J", "91 °C [root@now]", "long " * 1000]
)
async def test_any_reason_becomes_one_short_line_that_we_still_recognise(slurm, watchdog, reason):
    await watchdog.cordon("n1", "c1", reason)
    written = slurm.reason("n1")
    assert written.isprintable() and len(written) <= 150 and not set(written) & set('|="')
    assert await watchdog.survey() == {"n1": "ours"}


@pytest.mark.parametrize("state", ["drain", "down", "fail"])
@pytest.mark.parametrize("ours_first", [False, True])
async def test_an_administrators_state_and_reason_survive_fault_and_recovery(slurm, watchdog, state, ours_first):
    if ours_first:
        await watchdog.cordon("n1", "c1", "lost")
    slurm.update("n1", f"state={state}", "reason=new fans")
    before = slurm.state("n1")
    assert await watchdog.cordon("n1", "c1", "lost", held=ours_first) == "foreign"
    assert await watchdog.release("n1", held=ours_first) == "foreign"
    assert (slurm.state("n1"), slurm.reason("n1")) == (before, "new fans")


@pytest.mark.parametrize(
    "reason",
    [
        f"{OURS} keep out",
        f"RMA: {OURS}",
        f"{OURS}\nkeep out",
        f"fans\n   Reason={OURS}",
        f"RMA: {OURS} : reboot issued",
        "firmware : reboot issued, keep out",
        "gres/gpu count reported lower than configured (7 < 8), RMA 12",
    ],
)
async def test_a_reason_that_a_person_added_to_is_theirs(slurm, watchdog, reason):
    slurm.drain("n1", reason)
    assert await watchdog.release("n1", held=True) == "foreign"
    assert slurm.drained() == {"n1"}


@pytest.mark.parametrize("addition", ["Not responding", "Reboot issued"])
async def test_a_reason_that_slurm_added_to_is_still_ours(slurm, watchdog, addition):
    slurm.drain("n1", f"{OURS} : {addition}")
    assert await watchdog.release("n1") == "free"


async def test_a_node_that_went_down_under_our_drain_stays_down(slurm, watchdog):
    slurm.update("n1", "state=down", f"reason={OURS}")
    slurm.drain("n1", OURS)
    assert await watchdog.inspect("n1") == "ours"
    assert await watchdog.release("n1") == "foreign"
    assert slurm.state("n1") == "down"


async def test_a_persons_resume_reads_as_free_and_stops_a_requeue(slurm, open_adapter):
    watchdog = open_adapter(slurm.config, requeue=True)
    job = slurm.submit("n1")
    await watchdog.cordon("n1", "c1", "lost")
    slurm.resume("n1")
    assert await watchdog.inspect("n1") == "free"
    assert await watchdog.drain("n1", "all") is None
    assert slurm.job_state(job) == "RUNNING"


async def test_a_survey_tells_ours_from_a_persons_and_another_fleets(slurm, watchdog, open_adapter):
    other = open_adapter(slurm.config, "other")
    await asyncio.gather(watchdog.cordon("n1", "c1", "lost"), other.cordon("n2", "c1", "lost [gpuwatchdog]"))
    slurm.drain("n3", "fans")
    assert await watchdog.release("n2") == "foreign"
    assert await watchdog.survey() == {"n1": "ours", "n2": "foreign", "n3": "foreign"}
    assert await other.survey() == {"n1": "foreign", "n2": "ours", "n3": "foreign"}


@pytest.mark.parametrize("name", ["ALL", "all", "n[1-9]", "n1,n2", "n1 n2", "n1\n", "-a", "", "localhost", "n9", "N1"])
async def test_a_name_that_is_not_exactly_one_node_never_reaches_an_update(slurm, wrapped, tmp_path, name):
    watchdog = wrapped(f'[ "$1" != update ] || touch {tmp_path}/updated')
    calls = watchdog.inspect(name), watchdog.cordon(name, "c1", "lost"), watchdog.drain(name, "all")
    for call in (*calls, watchdog.reboot(name)):
        with pytest.raises(ActionError, match="has no node") as raised:
            await call
        assert raised.value.permanent
    slurm.drain(",".join(NODES), OURS)
    assert await watchdog.release(name) == "free"
    assert not (tmp_path / "updated").exists()


@pytest.mark.parametrize("read", ["echo Socket timed out >&2; exit 1", "exit 0", "echo NodeName=n1; exit 0"])
async def test_after_a_failed_read_nothing_is_written(slurm, wrapped, read):
    slurm.drain("n1", "new fans")
    watchdog = wrapped(f'[ "$1" = update ] || {{ {read}; }}')
    for call in (watchdog.cordon("n1", "c1", "lost"), watchdog.release("n1"), watchdog.survey()):
        with pytest.raises(ActionError) as raised:
            await call
        assert not raised.value.permanent
    assert (slurm.state("n1"), slurm.reason("n1")) == ("drained", "new fans")


@pytest.mark.parametrize(("limit", "value", "problem"), [("TIMEOUT", 0, "timed out"), ("MAX_OUTPUT", 900, "limit")])
async def test_a_late_or_cut_answer_is_an_error(watchdog, monkeypatch, limit, value, problem):
    monkeypatch.setattr(commands, limit, value)
    with pytest.raises(ActionError, match=problem):
        await watchdog.survey()


@pytest.mark.parametrize("state", ["IDLE+CLOUD+POWERED_DOWN", "MIXED*+PLANNED", "NOVEL+UNHEARD_OF"])
async def test_an_unfamiliar_state_is_not_skipped(slurm, wrapped, state):
    watchdog = wrapped(f'[ "$1" = update ] || {{ $real "$@" | sed s/State=IDLE/State={state}/; exit; }}')
    assert await watchdog.cordon("n1", "c1", "lost") == "ours"
    assert slurm.drained() == {"n1"}
    assert await watchdog.release("n1") == "free"
    assert slurm.drained() == set()


async def test_an_ordinary_user_is_told_what_rights_are_needed(wrapped):
    watchdog = wrapped('exec setpriv --reuid=65534 --regid=65534 --clear-groups $real "$@"')
    with pytest.raises(ActionError, match="run the engine as root"):
        await watchdog.cordon("n1", "c1", "lost")


async def test_by_default_a_drain_waits_for_jobs_whatever_the_environment_hides(slurm, open_adapter, monkeypatch):
    monkeypatch.setenv("SQUEUE_USERS", "root")
    monkeypatch.setenv("SLURM_CLUSTERS", "elsewhere")
    watchdog = open_adapter(slurm.config)
    job = slurm.submit("n1")
    await watchdog.cordon("n1", "c1", "lost")
    assert await watchdog.drain("n1", "all") == [f"job {job} of nobody"]
    assert (slurm.state("n1"), slurm.job_state(job)) == ("draining", "RUNNING")
    slurm.cancel_jobs()
    assert await watchdog.drain("n1", "all") == []


async def test_requeue_moves_only_the_jobs_in_scope_that_allow_it(slurm, open_adapter):
    watchdog = open_adapter(slurm.config, requeue=True)
    gpu, per_job, cpu = slurm.submit("n1"), slurm.submit("n1", "--gpus=1", gpus=0), slurm.submit("n1", gpus=0)
    pinned = slurm.submit("n1", "--no-requeue")
    await watchdog.cordon("n1", "c1", "lost")

    assert await watchdog.drain("n1", "gpu") != []
    await eventually(lambda: slurm.job_state(gpu) == slurm.job_state(per_job) == "PENDING")
    assert slurm.job_state(cpu) == "RUNNING"
    assert await watchdog.drain("n1", "all") != []
    await eventually(lambda: slurm.job_state(cpu) == "PENDING")
    assert slurm.job_state(pinned) == "RUNNING"
    slurm.run("scancel", pinned)
    await eventually(lambda: is_empty(watchdog.drain("n1", "all")))


@pytest.mark.parametrize(("node", "gres"), [("n2", "shard:2"), ("n3", "mps:50")])
async def test_a_job_with_a_share_of_a_gpu_is_a_gpu_job(slurm, open_adapter, node, gres):
    watchdog = open_adapter(slurm.config, requeue=True)
    job = slurm.submit(node, f"--gres={gres}", gpus=0)
    await watchdog.cordon(node, "c1", "lost")
    await watchdog.drain(node, "gpu")
    assert slurm.job_state(job) in ("COMPLETING", "PENDING")


async def test_requeue_leaves_the_tasks_of_an_array_that_run_on_other_nodes(slurm, open_adapter):
    watchdog = open_adapter(slurm.config, requeue=True)
    array = slurm.run("sbatch", "--parsable", "-o/dev/null", "--array=0-1", "--gres=gpu:8", "--wrap=sleep 300")
    await eventually(lambda: slurm.job_state(f"{array}_0") == slurm.job_state(f"{array}_1") == "RUNNING")
    # The last task has the id of the whole array.
    node = slurm.run("squeue", "-h", "-j", f"{array}_1", "-o%N")
    await watchdog.cordon(node, "c1", "lost")
    await eventually(lambda: is_empty(watchdog.drain(node, "gpu")))
    assert (slurm.job_state(f"{array}_0"), slurm.job_state(f"{array}_1")) == ("RUNNING", "PENDING")


async def test_a_job_known_only_by_its_sluid_still_leads_to_a_user(slurm, watchdog):
    (job,) = await watchdog.jobs("n1", [Owner(pid=1, slurm_job="s5K1KKYAYG5D00", user="daemon")])
    assert (job.owner, job.id) == ("daemon", "s5K1KKYAYG5D00")


async def test_a_job_leads_to_its_own_user_even_after_it_ends(slurm, watchdog):
    job = slurm.submit("n1", user="daemon", name="llama|7b\nroot|x")
    slurm.submit("n1", user="nobody")
    owners = [Owner(pid=1, slurm_job=job, user="root"), Owner(pid=2, slurm_job=job), Owner(pid=3, user="root")]
    assert await watchdog.jobs("n1", owners) == [Job(f"llama|7b (job {job})", "daemon")]
    slurm.cancel_jobs()
    (found,) = await watchdog.jobs("n1", owners)
    assert (found, found.id) == (Job(f"llama|7b (job {job})", "daemon"), job)


async def test_a_job_that_slurm_cannot_name_falls_back_on_the_user_of_the_process(watchdog, wrapped):
    known, nameless = Owner(pid=1, slurm_job="99998", user="ada"), Owner(pid=2, slurm_job="99999")
    odd = [Owner(pid=3, slurm_job=job, user="eve") for job in ("1,2", "-a", "0", "")]
    assert await watchdog.jobs("n1", [known, nameless, *odd]) == [Job("job 99998", "ada")]
    away = wrapped("exit 1")
    assert await away.jobs("n1", [known]) == [Job("job 99998", "ada")]
    with pytest.raises(ActionError):
        await away.jobs("n1", [nameless])


async def test_a_missing_program_or_file_is_refused_at_the_start(slurm, open_adapter, tmp_path):
    with pytest.raises(ConfigError, match="slurm_conf cannot be read"):
        open_adapter(slurm.config, slurm_conf=tmp_path / "slurm.conf")
    with pytest.raises(ConfigError, match="/scontrol; install"):
        open_adapter(slurm.config, scontrol=tmp_path / "scontrol")
    with pytest.raises(ConfigError, match="/squeue; install"):
        open_adapter(slurm.config, scontrol=shutil.copy(slurm.bin / "scontrol", tmp_path))


async def is_empty(draining):
    return await draining == []
