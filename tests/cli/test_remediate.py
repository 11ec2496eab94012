"""`remediate`: what it says must be what the engine then does, and what the engine would ignore is refused."""

import asyncio
from datetime import UTC, datetime

import msgspec
import pytest

from gpu_watchdog.model.allocations import Allocation, Survey
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.snapshot import Gpu, GpuReading
from gpu_watchdog.store.history import read_events
from gpu_watchdog.store.state_store import HEAD, parse_head
from gpu_watchdog.store.views import SURVEY
from support.events import event, pci
from support.people import double_bit_error, fall_off_the_bus, overheat
from support.stored import store_state


@pytest.fixture
async def remediate(cli, connect, tmp_path):
    """Runs the command on the rig's state, and gives the rig what it has sent."""
    config = {"state_dir": str(tmp_path / "state")}
    await (bus := connect(config)).prepare()
    gpus = [Gpu.model_validate(event("ecc.errors", gpu=index).data["gpu"]) for index in range(8)]
    gpus[7].vendor = "amd"
    report = Report(node="n1", time=datetime.now(UTC), gpus=[GpuReading(gpu=gpu) for gpu in gpus])
    await bus.put("reports", "n1", report.model_dump_json().encode())

    async def remediate(rig, *args, holder="engine-1"):
        await store_state(rig.state, bus, holder)
        # So that the command does not wait for an engine to read its request.
        head = parse_head(await bus.get("engine", HEAD))
        await bus.put("engine", HEAD, head.model_copy(update={"position": 99}).model_dump_json().encode())
        done = await asyncio.to_thread(cli.run, "remediate", *args, config=config)
        done.sent = [each async for each in read_events(bus)]
        for each in done.sent:
            rig.step(each)
        rig.settle()
        return done

    remediate.bus = bus
    return remediate


def nothing(rig):
    pass


@pytest.mark.parametrize(
    ("fault", "args", "said", "step", "gpus"),
    [
        (nothing, [], "reboot the node, once the jobs in the way have left; if that fails: run cycle", "reboot", []),
        (nothing, ["--gpu", "2", "--gpu", "gpu-N1-2", "--gpu", pci(4)[5:]], "reset GPUs 2, 4", "reset_gpu", [2, 4]),
        (nothing, ["--step", "cycle"], "run cycle", "run cycle", []),
        (lambda rig: rig.tell(double_bit_error()), [], "reset GPU 3", "reset_gpu", [3]),
        (lambda rig: rig.tell(fall_off_the_bus()), [], "reboot the node", "reboot", []),
        (lambda rig: rig.tell(fall_off_the_bus()), ["--step", "reset_gpu", "--gpu", "3"], "reset", "reset_gpu", [3]),
        (lambda rig: (overheat(rig, "n1"), rig.wait(120)), ["--step", "reboot"], "reboot the node", "reboot", []),
    ],
)
async def test_the_engine_does_what_the_command_said(mending, remediate, fault, args, said, step, gpus):
    fault(rig := mending())
    done = await remediate(rig, "n1", "--reason", "slow", *args)
    assert (done.returncode, done.stderr, [each.data["reason"] for each in done.sent]) == (0, "", ["slow"])
    assert done.stdout.startswith(f"n1: the watchdog will {said}")
    rig.wait(10)
    [started] = rig.decided("remediation.started")
    assert (started["step"], [gpu["index"] for gpu in started["gpus"]]) == (step, gpus)


def cordon_by_hand(rig):
    rig.cluster["n1"] = "foreign"
    rig.tell(double_bit_error())


@pytest.mark.parametrize(
    ("before", "args", "said"),
    [
        (lambda rig: rig.restart(remediation=None), [], "remediation is off"),
        (nothing, ["--step", "cycel"], 'did you mean "cycle"'),
        (nothing, ["--step", ""], "engine.remediation.steps has reset_gpu, reboot, cycle"),
        (nothing, ["n9"], "n9"),
        (nothing, ["--resume"], "give nodes, or else"),
        (lambda rig: rig.join("n1", []), [], "n1: its agent.remedies does not allow"),
        (lambda rig: rig.join("n1", ["reboot"]), ["--step", "cycle"], "does not allow run cycle"),
        (lambda rig: rig.join("n1", ["reboot"]), ["--gpu", "1"], "does not allow reset_gpu"),
        (lambda rig: rig.join("n1", ["reset_gpu"]), [], "the only step that it allows is a reset"),
        (lambda rig: rig.send("hold.requested", by="ada"), [], "n1: an operator holds"),
        (lambda rig: rig.silence(3600, "n1"), [], "n1: the node is silenced"),
        (lambda rig: (rig.tell(double_bit_error()), rig.silence(3600, rule="fatal-xid")), [], "is silenced"),
        (cordon_by_hand, [], "n1: someone else has the node cordoned"),
        (lambda rig: (rig.tell(double_bit_error()), rig.wait(5)), [], "the step to reset GPU 3 is under way"),
        (nothing, ["--gpu", "8"], 'n1: its agent reports no GPU "8"'),
        (nothing, ["--gpu", "7"], "only an NVIDIA GPU"),
        (nothing, ["--gpu", "1", "--step", "reboot"], "cannot go with another --step"),
        (nothing, ["--step", "reset_gpu"], "name one with --gpu"),
        (lambda rig: rig.tell(fall_off_the_bus()), ["--gpu", "3"], "needs more than a reset"),
    ],
)
async def test_nothing_is_sent_for_any_node_if_one_is_refused(mending, remediate, before, args, said):
    before(rig := mending(nodes=("n1", "n2")))
    done = await remediate(rig, "n2", "n1", *args)
    assert (done.returncode, done.stdout, done.sent) == (2, "", [])
    assert said in done.stderr


async def test_with_no_engine_nothing_is_left_to_run_later(mending, remediate):
    done = await remediate(mending(), "n1", holder=None)
    assert (done.returncode, done.sent, "no engine is running" in done.stderr) == (2, [], True)


async def test_a_cordon_that_only_the_scheduler_knows_of_is_respected(mending, remediate):
    survey = Survey(format=1, scheduler="kubernetes", age=0, good_for=600)
    await remediate.bus.put("allocations", "n1", msgspec.json.encode(Allocation(format=1, cordoned=True)))
    await remediate.bus.put("allocations", SURVEY, msgspec.json.encode(survey))
    done = await remediate(mending(), "n1")
    assert (done.returncode, done.sent, "someone else" in done.stderr) == (2, [], True)


async def test_a_dry_run_is_named(mending, remediate):
    done = await remediate(rig := mending(dry_run=True), "n1")
    assert ("would reboot" in done.stdout, "dry run" in done.stdout) == (True, True)
    assert [each["dry_run"] for each in rig.decided("remediation.started")] == [True]


async def test_it_says_that_it_ends_an_override(mending, remediate):
    rig = mending()
    rig.tell(double_bit_error())
    rig.cluster["n1"] = "lifted"
    rig.settle(inspect=True)
    assert not rig.cordoned
    assert "ends the override" in (await remediate(rig, "n1")).stdout
    assert rig.cordoned == {"n1"}


async def test_resume_ends_a_stop_and_sends_nothing_without_one(mending, remediate):
    rig = mending(remediation={"steps": ["reset_gpu"], "stop_after": 1})
    done = await remediate(rig, "--resume")
    assert (done.returncode, done.stdout, done.sent) == (0, "Remedies are not stopped.\n", [])
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    rig.answer("reset_gpu", "failed")
    assert [each.node for each in (await remediate(rig, "--resume")).sent] == ["_fleet"]
    assert len(rig.decided("remediation.resumed")) == 1
