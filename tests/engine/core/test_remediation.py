"""The ladder under the shipped rules, in virtual time."""

from datetime import UTC, datetime

import pytest

from gpu_watchdog.engine.core import notices
from gpu_watchdog.engine.core.inputs import Done, Draining, Failed, Heartbeats, Roster
from gpu_watchdog.engine.core.remedy_text import MENDING, REPAIR
from gpu_watchdog.engine.core.step import Core
from gpu_watchdog.model.allocations import FORMAT, Allocation
from gpu_watchdog.model.snapshot import Owner
from support.core import HOOK
from support.events import pci
from support.mending import STEPS
from support.people import BOT, People, double_bit_error, fall_off_the_bus, overheat, xid

SLURM = {"kind": "slurm"}
PAGER = {"kind": "pagerduty", "routing_key": "k" * 32}
JOB = {"pid": 7, "pod_uid": "a", "slurm_job": "12"}


def survive_reset(rig, node="n1"):
    rig.reach("reset_gpu", node)
    rig.answer("reset_gpu", "failed", node, output="it is not supported")


def survive_everything(rig, node="n1"):
    survive_reset(rig, node)
    rig.reach("reboot", node)
    rig.answer("reboot", "failed", node, output="exit status 1")
    rig.reach(None, node)
    rig.running(node)["cycle"]("exit status 7")
    rig.settle()


def test_a_memory_error_ends_in_one_reset_of_that_gpu_and_the_nodes_return(mending):
    rig = mending()
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    task = rig.asked()["reset_gpu"][1]
    assert (task.gpus, task.sender, task.expires) == (["GPU-n1-3"], "agent-n1/boot-1", rig.now + 300)
    assert [each.work.indices for each in rig.called("evict")] == [(3,)]
    assert (len(rig.called("stop_clients")), rig.called("restart_clients")) == (1, [])
    rig.reset(3)
    assert (len(rig.called("restart_clients")), rig.asked()["selftest"][1].gpus) == (1, ["GPU-n1-3"])
    rig.answer("selftest")
    rig.wait(299)
    assert rig.cordoned
    rig.wait(10)
    assert (rig.story(), rig.cordoned) == (["started reset_gpu", "completed reset_gpu"], set())
    assert [(each.tried, each.cured_by) for each in rig.state.unrecorded.values()] == [(["reset_gpu"], "reset_gpu")]
    assert rig.state.nodes["n1"].ladder is None


@pytest.mark.parametrize("scheduler", [{"kind": "kubernetes"}, SLURM, None])
def test_xid_79_starts_at_the_reboot(mending, scheduler):
    rig = mending(scheduler=scheduler)
    rig.tell(fall_off_the_bus())
    rig.reach(None if scheduler == SLURM else "reboot")
    assert [each.scope for each in rig.called("evict")] == ["all"] * bool(scheduler)
    assert len(rig.called("scheduler_reboot")) == (scheduler == SLURM)
    rig.send("agent.stopped")
    rig.step(Heartbeats(silent={"n1": 100}))
    rig.wait(900, watching=False)
    rig.reboot()
    rig.answer("selftest", "skipped", output="there is no CUDA library")
    rig.wait(610)
    assert (rig.story(), rig.decided("node.silent")) == (["started reboot", "completed reboot"], [])
    assert rig.decided("remediation.completed")[0]["detail"] == "the self-test was skipped: there is no CUDA library"
    assert (len(rig.decided("node.released")), [each.rebooted for each in rig.called("release")]) == (
        1,
        [True] * bool(scheduler),
    )


def test_a_fault_that_survives_every_rung_goes_to_a_person_once(mending):
    rig = mending(receivers={"ops": BOT, "pager": PAGER})
    people = People(rig)
    rig.tell(double_bit_error())
    people.wait(2)
    survive_reset(rig)
    rig.reach("reboot")
    people.wait(2)
    rig.reboot()
    rig.wait(1)
    rig.send("xid.logged", gpu=3, **xid(48))
    rig.reach(None)
    rig.running()["cycle"]()
    people.wait(2)
    assert people.texts("pager") == []
    rig.reboot()
    rig.answer("selftest", "failed", output="GPU 3 read back wrong data")
    people.wait(40)
    rig.restart()
    rig.wait(3 * 86_400)
    people.wait(40)
    steps = ("reset_gpu", "reboot", "run cycle")
    assert rig.story() == [*(f"{verb} {step}" for step in steps for verb in ("started", "failed")), "exhausted"]
    assert (rig.cordoned, [thread for thread, _ in people.messages["ops"]].count(None)) == ({"n1"}, 1)
    for receiver in ("ops", "pager"):
        [told] = [text for text in people.texts(receiver) if text.startswith("Needs a person")]
        assert all(each in told for each in ("not supported", "is still there", "wrong data", "gpu-watchdog release"))
    assert len(people.texts("pager")) == 1
    rig.send("release.requested", by="ada")
    assert not rig.cordoned


def test_a_fault_that_is_mended_pages_nobody_and_has_one_thread(mending):
    rig = mending(receivers={"ops": BOT, "pager": PAGER | {"min_severity": "critical"}})
    people = People(rig)
    rig.tell(double_bit_error())
    people.wait(4)
    rig.reach("reset_gpu")
    people.wait(4)
    rig.reset(3)
    rig.answer("selftest")
    people.wait(330)
    assert [[each.missed for each in batch] for _, batch in people.messages["pager"]] == [[True]]
    assert [thread for thread, _ in people.messages["ops"]] == [None, *["thread-1"] * 3]
    said = ("will try to mend", "reset GPU 3", "worked: the self-test passed", "The step to reset GPU 3 worked")
    assert [words in text for words, text in zip(said, people.texts(), strict=True)] == [True] * 4
    assert "Nothing for now" in people.texts()[0]


@pytest.mark.parametrize(
    "fault",
    [
        lambda rig: (overheat(rig, "n1"), rig.wait(120)),
        lambda rig: rig.send("repair.failed", gpu=3, kind="row_remap"),
        lambda rig: rig.send("xid.logged", gpu=3, **xid(64)),
        lambda rig: rig.send("xid.logged", gpu=3, **xid(54)),
    ],
)
def test_some_faults_go_straight_to_a_person_whatever_else_is_wrong(mending, fault):
    rig = mending(receivers={"ops": PAGER})
    people = People(rig)
    fault(rig)
    rig.tell(double_bit_error())
    people.wait(20)
    assert (rig.story(), rig.asked(), rig.cordoned) == ([], {}, {"n1"})
    assert people.messages["ops"]


def test_a_repeat_offender_goes_to_a_person(mending):
    rig = mending()
    for _ in range(2):
        rig.tell(double_bit_error())
        rig.reach("reset_gpu")
        rig.reset(3)
        rig.answer("selftest")
        rig.wait(3600)
    rig.tell(double_bit_error())
    rig.wait(60)
    assert (rig.story().count("started reset_gpu"), rig.asked(), rig.cordoned) == (2, {}, {"n1"})


def test_a_check_that_fails_with_the_gpu_does_not_stop_the_reboot_but_has_no_remedy_itself(mending):
    rig = mending()
    rig.send("check.failed", name="smi", status="critical", condition="check/smi/critical")
    rig.wait(60)
    assert rig.story() == []
    rig.tell(fall_off_the_bus())
    rig.reach("reboot")


@pytest.mark.parametrize(
    ("allowed", "first"),
    [([], None), (["reboot"], "reboot"), (["run cycle"], "run cycle"), (["run other"], None)],
)
def test_only_the_steps_that_the_node_allows_are_taken(mending, allowed, first):
    rig = mending(nodes=())
    rig.join(remedies=allowed)
    rig.tell(double_bit_error())
    rig.wait(60)
    assert (rig.story(), bool(rig.called("evict"))) == ([f"started {first}"] if first else [], bool(first))


def test_nothing_is_done_to_a_node_that_someone_else_has_out_or_that_waits_for_the_budget(mending):
    rig = mending(nodes=("n1", "n2", "n3"), max_cordoned=1, remediation={"at_once": 3})
    rig.cluster["n1"] = "foreign"
    for node in ("n1", "n2", "n3"):
        rig.tell(double_bit_error(node))
    rig.wait(60)
    assert [rig.story(node) for node in ("n1", "n2", "n3")] == [[], ["started reset_gpu"], []]


def uncordon(rig):
    rig.cluster["n1"] = "lifted"
    rig.settle(inspect=True)


GUARDS = {
    "hold": lambda rig: rig.send("hold.requested", by="ada"),
    "silence": lambda rig: rig.silence(86_400, "n1"),
    "override": uncordon,
    "dry run": lambda rig: rig.restart(dry_run=True),
    "release": lambda rig: rig.send("release.requested", by="ada"),
    "switched off": lambda rig: (rig.restart(remediation=None), rig.settle()),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("stage", ["waiting", "drain", "act"])
def test_each_guard_stops_the_ladder_at_each_stage_and_the_clients_return(mending, guard, stage):
    rig = mending()
    rig.tell(double_bit_error())
    if stage == "drain":
        rig.blocked["stop_clients"] = lambda task: Draining(task, "pod dcgm")
    if stage != "waiting":
        rig.reach(None)
    GUARDS[guard](rig)
    rig.blocked.clear()
    for _ in range(30):
        assert rig.asked() == {}
        rig.wait(60)
    if guard == "dry run":
        rig.restart(dry_run=False, remediation=None)
        rig.settle()
    real = [each for each in rig.decided("remediation.started") if not each["dry_run"]]
    assert (len(real), rig.state.nodes["n1"].clients_stopped) == (stage != "waiting", False)
    assert bool(rig.called("restart_clients")) == (stage != "waiting")


def test_a_dry_run_says_what_it_would_do_and_asks_nothing_of_anyone(mending):
    rig = mending(dry_run=True, receivers={"ops": PAGER})
    people = People(rig)
    rig.tell(double_bit_error())
    people.wait(10)
    rig.wait(7200)
    [started] = rig.decided("remediation.started")
    assert (started["dry_run"], started["then"], rig.asked(), rig.calls) == (True, ["reboot", "run cycle"], {}, [])
    assert "would reset GPU 3" in people.texts()[0]
    rig.restart(dry_run=False)
    rig.settle()
    rig.reach("reset_gpu")


def test_a_fault_that_goes_by_itself_during_the_drain_gets_no_reboot(mending):
    rig = mending()
    rig.send("device.lost")
    rig.wait(5)
    rig.send("device.recovered")
    rig.wait(700)
    assert (rig.story(), rig.cordoned) == (["started reboot", "called off reboot"], set())


def test_a_symptom_that_needs_a_reboot_changes_the_step_and_another_gpu_joins_the_reset(mending):
    rig = mending()
    rig.tell(double_bit_error())
    rig.wait(5)
    rig.tell(double_bit_error(gpu=5))
    rig.answer("idle")
    assert rig.asked()["reset_gpu"][1].gpus == ["GPU-n1-3", "GPU-n1-5"]
    rig = mending()
    rig.tell(double_bit_error())
    rig.wait(5)
    rig.send("xid.logged", gpu=3, **xid(79))
    rig.reach("reboot")
    assert rig.story() == ["started reset_gpu", "called off reset_gpu", "started reboot"]


def test_a_new_fault_on_another_gpu_gets_its_own_reset_and_a_relapse_climbs(mending):
    rig = mending()
    for gpu in (3, 5):
        rig.tell(double_bit_error(gpu=gpu))
        rig.reach("reset_gpu")
        rig.reset(gpu)
        rig.answer("selftest")
    rig.tell(double_bit_error(gpu=5))
    rig.reach("reboot")
    assert rig.story() == [*["started reset_gpu", "completed reset_gpu"] * 2, "failed reset_gpu", "started reboot"]


def test_jobs_that_the_agent_finds_on_the_gpu_are_drained_until_it_finds_none(mending):
    rig = mending()
    rig.send("ecc.errors", gpu=3, owners=[JOB])
    rig.wait(5)
    other, beside = Owner(pid=8, pod_uid="b"), Owner(pid=9, pod_uid="c")
    rig.answer("idle", "failed", owners=[other], elsewhere=[beside], output="python (pid 8)")
    [evicted] = rig.called("evict")
    assert (evicted.work.owners, evicted.work.elsewhere, evicted.scope) == ((other, Owner(**JOB)), (beside,), None)
    assert (list(rig.asked()), rig.called("stop_clients")) == (["idle"], [])
    rig.answer("idle")
    assert list(rig.asked()) == ["reset_gpu"]


@pytest.mark.parametrize("blocker", ["pod a/b (kept by a disruption budget)", "python (pid 8)", "the node's agent"])
def test_a_drain_past_its_deadline_names_what_blocks_it_and_goes_to_a_person(mending, blocker):
    rig = mending(scheduler=None) if "pid" in blocker else mending()
    if "pod" in blocker:
        rig.blocked["evict"] = lambda task: Draining(task, blocker)
    rig.tell(fall_off_the_bus())
    rig.wait(5)
    if "pid" in blocker:
        rig.answer("idle", "failed", output=blocker)
    rig.wait(3599)
    assert rig.story() == ["started reboot"]
    rig.wait(86_400)
    [exhausted] = rig.decided("remediation.exhausted")
    assert (exhausted["reason"].endswith(f"it waits for {blocker}"), exhausted["tried"], rig.asked()) == (True, [], {})


def test_no_incident_ends_before_the_node_is_verified(mending):
    rig = mending("- {name: lost, event: device.lost, actions: [cordon], remedy: reboot}")
    rig.send("device.lost")
    rig.reach("reboot")
    rig.reboot()
    rig.wait(100)
    assert rig.cordoned
    rig.answer("selftest")
    rig.wait(1)
    assert not rig.cordoned


def test_a_self_test_that_cannot_run_is_repeated_and_never_climbs(mending):
    rig = mending()
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    rig.reset(3)
    while "selftest" in rig.asked():
        rig.answer("selftest", "unknown", output="cuInit failed")
        rig.wait(30)
    rig.wait(86_400)
    assert (rig.story(), rig.cordoned) == (["started reset_gpu", "exhausted"], {"n1"})
    assert "could not run: cuInit failed" in rig.decided("remediation.exhausted")[0]["reason"]


@pytest.mark.parametrize(("status", "climbs"), [("critical", True), ("unknown", False)])
def test_the_rules_own_check_is_part_of_the_proof(mending, status, climbs):
    until = "until: {event: [device.reset, node.rebooted], check: diag}"
    rig = mending(f"- {{name: ecc, event: ecc.errors, actions: [cordon], remedy: reset_gpu, {until}}}")
    rig.send("ecc.errors")
    rig.reach("reset_gpu")
    rig.reset(0)
    rig.wait(10)
    assert rig.checks() == {}
    rig.answer("selftest")
    rig.wait(1)
    rig.send("check.completed", name="diag", request=rig.checks()["diag"], passed=False, status=status)
    rig.wait(10)
    assert ("started reboot" in rig.story()) == climbs


@pytest.mark.parametrize(("cure", "gpus"), [("device.reset", ["GPU-n1-0"]), ("device.replaced", [])])
def test_the_built_in_check_is_asked_for_the_faulty_card_while_that_is_there(mending, cure, gpus):
    rig = mending("- {name: ecc, event: ecc.errors, actions: [cordon], until: {event: device.reset, check: selftest}}")
    rig.send("ecc.errors")
    rig.send(cure)
    rig.wait(1)
    assert rig.asked()["check"][1].gpus == gpus


def test_a_gpu_that_is_still_lost_after_the_boot_gets_time_and_then_the_next_rung(mending):
    rig = mending()
    rig.send("device.lost")
    rig.reach("reboot")
    rig.reboot(cured=False)
    rig.wait(359)
    assert (rig.story(), rig.asked()) == (["started reboot"], {})
    rig.wait(10)
    assert rig.story() == ["started reboot", "failed reboot", "started run cycle"]


def test_a_node_that_does_not_come_back_is_power_cycled_without_its_agent(mending):
    rig = mending()
    rig.send("device.lost")
    rig.reach("reboot")
    rig.answer("reboot")
    rig.send("agent.stopped")
    rig.wait(1799, watching=False)
    assert rig.running() == {}
    rig.wait(10, watching=False)
    rig.step(Heartbeats(silent={"n1": 1800}))
    rig.settle()
    rig.running()["cycle"]()
    rig.reboot()
    rig.answer("selftest")
    rig.wait(610)
    assert (rig.story()[-1], rig.cordoned) == ("completed run cycle", set())


def test_a_command_that_has_the_machine_replaced_has_cured_it(mending):
    rig = mending(remediation={"steps": [{"run": "cycle"}]})
    rig.send("agent.restated", remedies=["run *"], conditions=[], cards={"a": "old"})
    rig.tell(double_bit_error())
    rig.reach(None)
    rig.running()["cycle"]()
    rig.send("agent.stopped")
    rig._boots["n1"] += 1
    rig.send("agent.started", cards={"a": "new"})
    rig.wait(400)
    assert (rig.story(), rig.cordoned) == (["started run cycle", "completed run cycle"], set())


@pytest.mark.parametrize("permanent", [True, False])
def test_a_reboot_through_slurm_is_never_asked_for_twice(mending, permanent):
    rig = mending(scheduler=SLURM)
    rig.blocked["scheduler_reboot"] = lambda task: Failed(task, "no answer", permanent)
    rig.send("device.lost")
    rig.reach(None)
    rig.wait(6)
    assert ("failed reboot" in rig.story()) == permanent
    rig.wait(400)
    assert (len(rig.called("scheduler_reboot")), rig.story()[1]) == (1, "failed reboot")


@pytest.mark.parametrize("steps", [["reboot"], [{"run": "cycle"}]])
def test_a_new_engine_waits_for_what_the_last_may_have_started(mending, steps):
    rig = mending(scheduler=SLURM, remediation={"steps": steps})
    rig.blocked["scheduler_reboot"] = lambda task: Draining(task, "")
    rig.send("device.lost")
    rig.reach(None)
    rig.calls.clear()
    rig.restart()
    rig.wait(60)
    assert (rig.called("scheduler_reboot"), rig.running()) == ([], {})
    rig.reboot()
    assert list(rig.asked()) == ["selftest"]


def test_a_new_engine_sends_the_same_request_and_only_once_the_cordon_is_confirmed(mending):
    rig = mending()
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    before = rig.asked()
    rig.restart()
    assert rig.asked() == {}
    rig.settle()
    assert rig.asked() == before


def test_a_step_that_the_agent_refuses_is_tried_again_up_to_the_days_limit(mending):
    rig = mending(remediation={"max_per_day": 2})
    rig.tell(double_bit_error())
    for _ in range(2):
        rig.reach("reset_gpu")
        rig.restart()
        rig.settle()
        rig.answer("reset_gpu", "refused", output="it has expired")
    assert rig.story() == [*["started reset_gpu", "called off reset_gpu"] * 2, "exhausted"]
    assert "the limit; the agent refused: it has expired" in rig.decided("remediation.exhausted")[0]["reason"]


def test_only_so_many_nodes_at_once_in_the_order_of_their_faults(mending):
    nodes = ("n3", "n1", "n2")
    rig = mending(nodes=nodes, remediation={"at_once": 1, "drain_timeout": "10m"}, receivers={"ops": PAGER})
    people = People(rig)
    for node in nodes:
        rig.tell(double_bit_error(node))
        rig.wait(1)
    rig.reach("reset_gpu", "n3")
    rig.restart()
    rig.settle()
    rig.wait(500)
    assert [bool(rig.story(node)) for node in nodes] == [True, False, False]
    rig.reset(3, node="n3")
    rig.answer("selftest", node="n3")
    assert [bool(rig.story(node)) for node in nodes] == [True, True, False]
    people.wait(380)
    assert "n2" not in "".join(people.titles())
    people.wait(60)
    assert "n2" in people.titles()[-1], "a node that waits for too long is paged"


def test_remedies_stop_when_they_keep_failing_until_a_person_resumes_them(mending):
    rig = mending(nodes=("n1", "n2", "n3"), remediation={"stop_after": 2})
    people = People(rig)
    for node in ("n1", "n2"):
        rig.tell(double_bit_error(node))
        survive_everything(rig, node)
    rig.restart()
    rig.tell(double_bit_error("n3"))
    people.wait(60)
    rig.wait(2 * 86_400)
    assert (rig.story("n3"), len(rig.decided("remediation.stopped"))) == ([], 1)
    assert any("remedies are stopped, since they failed on n1, n2" in text for text in people.texts())
    rig.send("remediation.requested", "_fleet", None, by="ada")
    rig.reach("reset_gpu", "n3")
    assert rig.story("n1")[-1] == "exhausted"


def test_a_person_can_reboot_a_healthy_node_and_that_is_no_fault(mending):
    rig = mending()
    for _ in range(5):
        rig.send("remediation.requested", gpu=None, by="ada")
        assert rig.cordoned
        rig.reach("reboot")
        rig.reboot()
        rig.answer("selftest")
        rig.wait(10)
        assert not rig.cordoned
    assert (rig.state.unrecorded, rig.state.incidents, rig.state.nodes["n1"].cordons) == ({}, {}, [])


def test_a_person_can_start_the_ladder_again_at_any_step(mending):
    rig = mending()
    rig.tell(double_bit_error())
    survive_everything(rig)
    rig.send("remediation.requested", gpu=None, by="ada", step="reboot")
    rig.reach("reboot")
    rig.reboot()
    rig.answer("selftest")
    rig.wait(310)
    assert (rig.story()[-2:], rig.cordoned) == (["started reboot", "completed reboot"], set())


def test_a_request_that_no_engine_read_for_hours_starts_nothing(mending):
    rig = mending()
    rig.read("remediation.requested", gpu=None, by="ada")
    rig.now += 7200
    rig.settle()
    rig.wait(60)
    assert (rig.asked(), rig.story()) == ({}, ["exhausted"])


@pytest.mark.parametrize("allowed", [True, False])
def test_a_job_that_the_hardware_hit_is_requeued_once_and_a_running_one_only_for_a_drain(mending, allowed):
    rig = mending(nodes=(), scheduler=SLURM | {"requeue": True})
    rig.join(remedies=["reboot"] * allowed)
    rig.blocked["requeue"] = lambda task: Done(task, "ours", requeued=True)
    rig.send("xid.logged", gpu=3, owners=[JOB], **xid(79))
    rig.send("device.lost", gpu=3, owners=[JOB])
    rig.restart()
    rig.wait(60)
    assert [(each.job, each.even_running) for each in rig.called("requeue")] == [("12", allowed)]
    assert [(each["action"], each["target"]) for each in rig.decided("action.completed")] == [("requeue", "12")]


def test_heat_requeues_no_job(mending):
    rig = mending(scheduler=SLURM | {"requeue": True})
    overheat(rig, "n1", owners=[JOB])
    rig.wait(200)
    assert (rig.cordoned, rig.called("requeue")) == ({"n1"}, [])


def fail_the_self_test(rig):
    """The reset ends the fault, and the node fails its test."""
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    rig.reset(3)
    rig.answer("selftest", "failed")


def test_a_node_that_is_down_for_its_reboot_does_not_widen_the_budget(mending):
    rig = mending(nodes=("n1", "n2", "n3", "n4"), max_cordoned="50%")
    rig.send("device.lost")
    rig.reach("reboot")
    rig.step(Heartbeats(silent={"n1": 100}))
    rig.send("device.lost", "n2")
    assert rig.cordoned == {"n1"}


def test_a_release_ends_the_ladder_even_if_a_fault_is_right_behind_it(mending):
    rig = mending()
    rig.send("remediation.requested", gpu=None, by="ada", step="run cycle")
    rig.read("release.requested", by="ada")
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    assert rig.story() == ["started run cycle", "called off run cycle", "started reset_gpu"]


@pytest.mark.parametrize("answer", ["failed", None])
def test_a_reset_that_worked_though_the_agent_did_not_say_so_is_verified(mending, answer):
    rig = mending("- {name: e, event: ecc.errors, actions: [cordon], remedy: reset_gpu, until: {event: device.reset}}")
    rig.send("ecc.errors")
    rig.reach("reset_gpu")
    request = rig.asked()["reset_gpu"][0]
    rig.send("device.reset")
    if answer:
        rig.send("task.completed", gpu=None, task="reset_gpu", request=request, status=answer)
    rig.wait(10 if answer else 1030)
    assert (rig.cordoned, list(rig.asked())) == ({"n1"}, ["selftest"])


def test_a_command_that_fails_after_it_has_cycled_the_power_is_verified(mending):
    rig = mending(remediation={"steps": [{"run": "cycle"}]})
    rig.send("device.lost")
    rig.reach(None)
    rig.reboot()
    rig.running()["cycle"]("it timed out")
    rig.wait(10)
    assert list(rig.asked()) == ["selftest"]


@pytest.mark.parametrize("guard", ["silence", "dry run"])
def test_a_guard_that_keeps_the_self_test_from_running_returns_no_node(mending, guard):
    rig = mending()
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    rig.reset(3)
    GUARDS[guard](rig)
    rig.wait(1000)
    rig.restart(dry_run=False)
    rig.wait(2 * 86_400)
    assert (rig.story(), rig.cordoned) == (["started reset_gpu", "exhausted"], {"n1"})


def test_a_node_that_failed_its_test_and_lost_its_cordon_with_its_node_is_cordoned_again(mending):
    rig = mending()
    rig.step(Roster({"n1": Allocation(FORMAT, False, id="old")}))
    fail_the_self_test(rig)
    rig.cluster.clear()
    rig.step(Roster({"n1": Allocation(FORMAT, False, id="new")}))
    rig.send("agent.restated", remedies=["reboot"], conditions=[])
    rig.wait(10)
    assert (rig.story()[-1], rig.cordoned) == ("exhausted", {"n1"})


def test_the_incidents_of_a_node_that_failed_its_test_and_was_put_back_can_end(mending):
    rig = mending()
    fail_the_self_test(rig)
    uncordon(rig)
    rig.wait(7200)
    assert (rig.story()[-1], rig.cordoned, rig.state.incidents) == ("exhausted", set(), {})


def test_a_node_that_failed_its_test_and_cannot_be_mended_for_long_goes_to_a_person(mending):
    rig = mending()
    fail_the_self_test(rig)
    GUARDS["silence"](rig)
    rig.wait(7200)
    assert rig.decided("remediation.exhausted")[0]["reason"].endswith("its test, and the node is silenced")


@pytest.mark.parametrize("dry_run_first", [False, True])
def test_a_node_that_failed_its_test_returns_once_a_persons_remedy_is_verified(mending, dry_run_first):
    rig = mending(remediation={"steps": ["reset_gpu"]})
    fail_the_self_test(rig)
    if dry_run_first:
        rig.restart(dry_run=True)
        rig.send("remediation.requested", gpu=None, by="ada")
        rig.restart(dry_run=False)
    rig.wait(7200)
    assert (rig.story()[-1], rig.cordoned) == ("exhausted", {"n1"})
    rig.send("remediation.requested", gpu=None, by="ada", gpus=rig.decided("remediation.started")[0]["gpus"])
    rig.reach("reset_gpu")
    rig.reset(3)
    rig.answer("selftest")
    rig.wait(700)
    assert (rig.story()[-1], rig.cordoned) == ("completed reset_gpu", set())


def test_no_command_runs_on_the_agents_old_word_that_the_gpus_are_idle(mending):
    rig = mending(scheduler=None, remediation={"steps": [{"run": "cycle"}]})
    rig.send("device.lost")
    rig.wait(5)
    rig.read("task.completed", gpu=None, task="idle", request=rig.asked()["idle"][0], status="passed")
    rig.now += 60
    rig.restart()
    assert (rig.running(), list(rig.asked())) == ({}, ["idle"])
    rig.answer("idle")
    assert list(rig.running()) == ["cycle"]


def test_with_no_scheduler_a_machine_that_has_been_up_since_its_drain_is_not_taken_for_empty(mending):
    rig = mending(scheduler=None)
    rig.send("device.lost")
    rig.reach("reboot")
    rig.reboot(cured=False)
    rig.send("agent.stopped")
    rig.wait(600, watching=False)
    assert (rig.story()[-1], list(rig.asked())) == ("started run cycle", ["idle"])


def test_a_persons_remedy_that_the_agent_refuses_is_not_tried_over_and_over(mending):
    rig = mending()
    rig.send("remediation.requested", gpu=None, by="ada")
    rig.reach("reboot")
    rig.answer("reboot", "refused", output="the request expired 1h ago")
    assert (rig.story(), rig.asked()) == (["started reboot", "called off reboot", "exhausted"], {})


def test_a_webhook_is_not_told_to_do_what_the_watchdog_is_doing(mending):
    rig = mending(receivers={"ops": HOOK})
    rig.tell(double_bit_error())
    assert {each.next_step for each in rig.deliver() if each.action} == {MENDING}
    survive_everything(rig)
    last = rig.deliver()[-1]
    assert (last.needs_person, last.next_step.startswith(REPAIR)) == (True, True)


@pytest.mark.parametrize("scheduler", [SLURM, None])
def test_a_person_can_have_a_hung_machine_power_cycled_once_the_scheduler_has_drained_it(mending, scheduler):
    rig = mending(scheduler=scheduler)
    rig.step(Heartbeats(silent={"n1": 100}))
    rig.send("remediation.requested", gpu=None, by="ada", step="run cycle")
    assert list(rig.running()) == ["cycle"] * bool(scheduler)


def test_a_driver_that_is_built_at_boot_gets_its_time(mending):
    rig = mending()
    rig.tell(fall_off_the_bus())
    rig.reach("reboot")
    rig.reboot(cured=False)
    rig.send("driver.unavailable", reason="not_loaded", condition="driver")
    rig.wait(1200, watching=False)
    assert rig.story() == ["started reboot"]
    rig.send("driver.recovered", condition="driver", conditions=[], answering=[pci(gpu) for gpu in range(8)])
    rig.answer("selftest")
    assert rig.story() == ["started reboot", "completed reboot"]


def test_a_driver_that_the_gpu_operator_builds_at_boot_gets_its_time(mending):
    rig = mending()
    rig.tell(fall_off_the_bus())
    rig.reach("reboot")
    rig.reboot(cured=False)
    rig.send("agent.paused", gpu=None, reason="driver_upgrade", until=datetime.fromtimestamp(rig.now + 1800, UTC))
    rig.wait(1200, watching=False)
    assert rig.story() == ["started reboot"]
    rig.send("agent.resumed", gpu=None, conditions=[], answering=[pci(gpu) for gpu in range(8)])
    rig.answer("selftest")
    assert rig.story() == ["started reboot", "completed reboot"]


def test_a_new_engine_does_not_take_a_booting_node_for_one_that_never_went_down(mending):
    rig = mending(nodes=("n1", "n2"))
    rig.send("device.lost")
    rig.reach("reboot")
    rig.answer("reboot")
    rig.core = Core(rig.state, rig.settings, rig.rules, "new")
    rig.read("sku.seen", "n2", sku="H100", count=8)
    rig.now += 600
    rig.wait(30, watching=False)
    assert rig.story() == ["started reboot"]


@pytest.mark.parametrize(("status", "ending"), [("passed", "completed reboot"), ("failed", "started run cycle")])
def test_a_reboot_that_comes_late_is_verified_all_the_same(mending, status, ending):
    rig = mending()
    rig.send("device.lost")
    rig.reach("reboot")
    rig.answer("reboot")
    rig.wait(370)
    assert rig.story()[1:] == ["failed reboot", "started run cycle"]
    rig.reboot()
    rig.wait(300)
    rig.answer("selftest", status)
    rig.wait(10)
    assert rig.story()[-1] == ending


@pytest.mark.parametrize("seconds", [120, 360, 448, 3000])
@pytest.mark.parametrize(("step", "fault"), [("reset_gpu", double_bit_error), ("reboot", fall_off_the_bus)])
def test_a_step_that_was_withdrawn_unread_is_offered_again_and_nothing_climbs(mending, step, fault, seconds):
    rig = mending()
    rig.tell(fault())
    rig.reach(step)
    before = rig.asked()
    rig.silence(seconds, "n1")
    assert rig.asked() == {}
    rig.wait(seconds)
    if seconds > 120:
        rig.wait(1100)
        rig.reach(step)
    assert ((rig.asked() == before), list(rig.asked())) == (seconds == 120, [step])
    assert not [each for each in rig.story() if each.startswith("failed")]


@pytest.mark.parametrize(("kind", "fields"), [("nvlink.down", {"links": [1]}), ("device.lost", {})])
def test_only_the_drivers_own_verdict_raises_a_rules_remedy(mending, kind, fields):
    rig = mending(f"- {{name: own, event: {kind}, actions: [cordon], remedy: reset_gpu}}")
    rig.send(kind, **fields)
    rig.reach("reset_gpu")


@pytest.mark.parametrize(("scheduler", "step"), [({"kind": "kubernetes"}, "run"), (SLURM, "scheduler_reboot")])
def test_a_machine_that_hangs_is_restarted_from_outside_once_it_is_drained(mending, scheduler, step):
    rig = mending(scheduler=scheduler)
    rig.tell(fall_off_the_bus())
    rig.wait(60, watching=False)
    rig.step(Heartbeats(silent={"n1": 60}))
    rig.settle()
    rig.wait(10, watching=False)
    assert (list(rig.running()), bool(rig.called("scheduler_reboot"))) == (["cycle"] * (step == "run"), step != "run")


@pytest.mark.parametrize(("scheduler", "fault"), [(SLURM, double_bit_error), (None, fall_off_the_bus)])
def test_a_step_that_needs_a_silent_agent_pages_and_lets_others_go_first(mending, scheduler, fault):
    rig = mending(nodes=("n1", "n2"), scheduler=scheduler, receivers={"ops": PAGER})
    people = People(rig)
    rig.tell(fault())
    people.wait(60)
    rig.tell(double_bit_error("n2"))
    rig.step(Heartbeats(silent={"n1": 60}))
    people.wait(40)
    assert (rig.story("n2"), rig.called("evict"), rig.running()) == (["started reset_gpu"], [], {})
    [page] = people.texts()
    assert "No remedy can start: the node's agent is silent" in page


@pytest.mark.parametrize("word", ["idle", "silent"])
def test_an_uncordon_that_came_during_the_drain_is_seen_before_the_step(mending, word):
    rig = mending(remediation={"steps": [{"run": "cycle"}]})
    rig.tell(fall_off_the_bus())
    rig.wait(5)
    rig.cluster["n1"] = "lifted"
    rig.answer("idle") if word == "idle" else rig.step(Heartbeats(silent={"n1": 60}))
    rig.settle()
    assert (rig.running(), rig.story()[-1]) == ({}, "called off run cycle")


@pytest.mark.parametrize("count", [4, 5, 7])
def test_an_outbreak_is_paged_though_it_is_being_mended(mending, count):
    nodes = [f"n{number}" for number in range(count)]
    rig = mending(nodes=nodes, receivers={"ops": PAGER})
    for node in nodes:
        rig.send("device.lost", node)
    assert {notices.is_withheld(rig.state, key) for key in rig.state.notices} == {count < 5}
    (people := People(rig)).wait(30)
    assert len(people.texts()) == (count >= 5)


def test_silence_does_not_overrule_the_agents_word_that_a_process_is_in_the_way(mending):
    rig = mending()
    rig.tell(fall_off_the_bus())
    rig.wait(5)
    rig.answer("idle", "failed", output="python (pid 8)")
    rig.step(Heartbeats(silent={"n1": 60}))
    for _ in range(10):
        rig.wait(60, watching=False)
    assert (rig.running(), rig.state.nodes["n1"].ladder.overdue) == ({}, True)


def test_an_agent_that_is_back_before_the_step_is_asked_after_all(mending):
    rig = mending(scheduler=SLURM)
    rig.tell(fall_off_the_bus())
    rig.wait(5)
    rig.blocked["inspect"] = lambda task: Failed(task, "no answer", False)
    rig.step(Heartbeats(silent={"n1": 60}))
    rig.settle()
    rig.step(Heartbeats(heard={"n1": {}}))
    rig.blocked.clear()
    rig.settle()
    assert (list(rig.asked()), rig.called("scheduler_reboot")) == (["idle"], [])


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("steps", [STEPS, ["reboot"]])
def test_a_node_that_boots_past_the_timeout_is_neither_power_cycled_nor_returned_untested(mending, by_hand, steps):
    rig = mending(remediation={"steps": steps})
    rig.send("remediation.requested", gpu=None, by="ada") if by_hand else rig.send("device.lost")
    rig.reach("reboot")
    rig.answer("reboot")
    rig.send("agent.stopped")
    rig.wait(1810, watching=False)
    rig.reboot()
    rig.wait(1000 if steps != STEPS else 1)
    assert (rig.cordoned, rig.running(), list(rig.asked())) == ({"n1"}, {}, ["selftest"] * (steps == STEPS))


def test_a_step_that_a_failing_scheduler_kept_from_the_node_is_not_a_failure(mending):
    rig = mending()
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    rig.blocked["inspect"] = lambda task: Failed(task, "no answer", False)
    rig.restart()
    rig.wait(1030)
    assert rig.story() == ["started reset_gpu", "called off reset_gpu", "started reset_gpu"]


def test_a_driver_that_came_up_while_no_engine_ran_still_gets_its_test(mending):
    rig = mending()
    rig.tell(fall_off_the_bus())
    rig.reach("reboot")
    rig.reboot(cured=False)
    rig.send("driver.unavailable", reason="not_loaded", condition="driver")
    rig.core = Core(rig.state, rig.settings, rig.rules, "new")
    rig.read("driver.recovered", condition="driver", conditions=[], answering=[pci(gpu) for gpu in range(8)])
    rig.now += 2400
    rig.settle()
    assert list(rig.asked()) == ["selftest"]


def test_a_page_for_a_hung_node_does_not_end_a_persons_request(mending):
    rig = mending(scheduler=SLURM)
    rig.blocked["evict"] = lambda task: Draining(task, "job 12 of ada")
    rig.step(Heartbeats(silent={"n1": 100}))
    rig.send("remediation.requested", gpu=None, by="ada")
    rig.blocked.clear()
    rig.settle()
    rig.wait(1810, watching=False)
    assert list(rig.running()) == ["cycle"]


def test_jobs_that_will_not_leave_do_not_stop_the_fleets_remedies(mending):
    rig = mending(remediation={"stop_after": 1})
    rig.tell(double_bit_error())
    survive_reset(rig)
    rig.blocked["evict"] = lambda task: Draining(task, "job 12 of ada")
    rig.wait(4000)
    assert (rig.story()[-1], rig.decided("remediation.stopped")) == ("exhausted", [])


def test_a_node_that_fails_a_persons_remedy_is_a_critical_fault(mending):
    rig = mending(remediation={"steps": ["reboot"]}, receivers={"ops": PAGER | {"min_severity": "critical"}})
    people = People(rig)
    rig.send("remediation.requested", gpu=None, by="ada")
    rig.reach("reboot")
    rig.reboot()
    rig.answer("selftest", "failed", output="wrong data")
    people.wait(10)
    assert people.titles() == ["Needs a person: operator remedy on n1"]
    rig.send("release.requested", by="ada")
    people.wait(10)
    assert [(each.kind, each.failure) for each in rig.state.unrecorded.values()] == [("failed remedy", True)]
    assert people.titles()[1].startswith("Resolved")


def test_the_thread_names_the_jobs_that_had_to_leave_and_what_the_agent_could_not_put_back(mending):
    rig = mending()
    people = People(rig)
    rig.blocked["evict"] = lambda task: Draining(task, "pod a/b (terminating)")
    rig.tell(double_bit_error())
    rig.reach(None)
    rig.blocked.clear()
    rig.settle()
    rig.read("device.reset", gpu=3)
    rig.read("recovery.completed", gpu=3, action="drain_and_reset")
    rig.answer("reset_gpu", output="persistence mode is still off")
    rig.answer("selftest")
    people.wait(5)
    assert "passed; persistence mode is still off. Asked to leave for it: pod a/b." in people.texts()[-1]


def test_under_a_hold_nobody_is_told_that_the_node_is_being_mended(mending):
    rig = mending(receivers={"ops": HOOK})
    rig.tell(double_bit_error())
    rig.wait(5)
    rig.send("hold.requested", by="ada")
    told = rig.deliver()[0]
    assert ("No remedy can start: an operator holds the node" in told.action, told.next_step == MENDING) == (
        True,
        False,
    )


def test_the_first_message_waits_for_a_new_agents_word_on_its_remedies(mending):
    rig = mending(nodes=())
    rig.boot("n1")
    rig.tell(double_bit_error())
    [first, *_] = rig.state.notices
    assert notices.awaits_scheduler(rig.core.world, first)
    rig.send("agent.restated", remedies=["reset_gpu"], conditions=[])
    assert not notices.awaits_scheduler(rig.core.world, first)
    assert rig.state.nodes["n1"].ladder


def test_a_reset_that_is_never_answered_fails_once_it_cannot_still_be_running(mending):
    """As when the agent loses its state: the next one cannot know whether the reset has begun, and ignores it."""
    rig = mending()
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    rig.wait(17 * 60 - 1)
    assert rig.story() == ["started reset_gpu"]
    rig.wait(10)
    assert (rig.story(), rig.cordoned) == (["started reset_gpu", "failed reset_gpu", "started reboot"], {"n1"})


@pytest.mark.parametrize("was_silent", [False, True])
def test_a_node_whose_events_are_refused_is_not_taken_for_one_that_hangs(mending, was_silent):
    rig = mending()
    rig.send("device.lost")
    if was_silent:
        rig.step(Heartbeats(silent={"n1": 61}))
    else:
        rig.wait(5)
        assert list(rig.asked()) == ["idle"]
    rig.step(Heartbeats(silent={"n1": 61}, refused={"n1": "maximum messages exceeded"}))
    rig.wait(900, watching=False)
    assert not rig.running() and "started run cycle" not in rig.story()
    assert rig.state.nodes["n1"].ladder.waits_for == "the bus refuses the node's events"
    assert [fault.mending for fault in rig.state.faults.values()] == [False]
    rig.step(Heartbeats(heard={"n1": {}}))
    rig.reach("reboot")
    assert rig.story()[-1] == "started reboot"


def test_a_node_that_comes_back_from_a_command_with_its_events_refused_gets_no_further_one(mending):
    commands = {"cycle": {"argv": ["true"]}, "wipe": {"argv": ["true"]}}
    rig = mending(commands=commands, remediation={"steps": ["reboot", {"run": "cycle"}, {"run": "wipe"}]})
    rig.send("device.lost")
    rig.step(Heartbeats(silent={"n1": 61}))
    rig.wait(10, watching=False)
    rig.running()["cycle"]()
    rig.wait(60, watching=False)
    rig.step(Heartbeats(silent={"n1": 131}, refused={"n1": "maximum messages exceeded"}))
    rig.wait(3600, watching=False)
    assert rig.story() == ["started run cycle", "failed run cycle"]


def test_a_new_cause_of_a_silence_does_not_undo_a_release(mending):
    rig = mending("- {name: silent, event: node.silent, actions: [cordon]}")
    rig.step(Heartbeats(silent={"n1": 61}, refused={"n1": "maximum messages exceeded"}))
    rig.settle()
    assert rig.cordoned == {"n1"}
    rig.send("release.requested", by="ada")
    rig.step(Heartbeats(silent={"n1": 61}))
    rig.wait(30, watching=False)
    assert (rig.cordoned, rig.state.nodes["n1"].refused) == (set(), None)
