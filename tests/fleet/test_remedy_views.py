"""The ladder in `explain`, `status`, `report` and the metrics, and the card's record in the message to a person."""

import asyncio
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.doctor import bus as doctor
from gpu_watchdog.engine.core import messages
from gpu_watchdog.engine.workers import cards
from gpu_watchdog.fleet.faults import list_faults, remedy_among
from gpu_watchdog.fleet.guards import release_conditions
from gpu_watchdog.fleet.reliability import compute
from gpu_watchdog.metrics.engine import _fleet, _waiting
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.snapshot import EccCounts, Gpu, GpuReading
from gpu_watchdog.store import fault_log
from gpu_watchdog.store.views import EngineView
from support.events import event
from support.fault_records import DAY, failure, warning
from support.people import double_bit_error, fall_off_the_bus, overheat
from support.stored import beat, store, store_state

IDENTITY = "GPU 3 (H100, 0000:13:00.0), UUID GPU-n2-3"
PAGER = {"kind": "pagerduty", "routing_key": "k" * 32}


def remedy(rig, node="n1"):
    return remedy_among(each for each in list_faults(rig.state, rig.now)[0] if each.node == node)


def returns(rig):
    return release_conditions(EngineView(rig.state, "e", 0), "n1", list_faults(rig.state, rig.now)[0], rig.now)


def fail_reset(rig, node):
    rig.tell(double_bit_error(node))
    rig.reach("reset_gpu", node)
    rig.answer("reset_gpu", "failed", node, output="it is not supported")


@pytest.fixture
def rig(mending):
    """n2 needs a person, and the drain of n1 waits for a process."""
    rig = mending(nodes=(), remediation={"steps": ["reset_gpu"]})
    rig.now = time.time() - 60
    rig.join("n1")
    rig.join("n2")
    fail_reset(rig, "n2")
    rig.tell(double_bit_error())
    rig.wait(5)
    rig.answer("idle", "failed", output="train (pid 7)")
    return rig


@pytest.fixture
async def config(rig, connect, tmp_path):
    await store(rig, bus := connect(config := {"state_dir": str(tmp_path / "state")}))
    reading = GpuReading(
        gpu=Gpu.model_validate(event("ecc.errors", "n2", 3).data["gpu"] | {"serial": "165"}),
        vbios_version="96.00",
        driver_version="570.86",
        ecc=EccCounts(lifetime_corrected=1200, lifetime_uncorrected=4),
        repairs_pending={"row_remap": True, "channel": False},
    )
    await bus.put("reports", "n2", Report(node="n2", time=datetime.now(UTC), gpus=[reading]).model_dump_json().encode())
    times = (rig.now - 400 * DAY, rig.now - 399 * DAY)
    own = [failure(*times, "elsewhere", cards=["GPU-n2-3"]), warning(*times, cards=["GPU-n2-3"])]
    await fault_log.append(bus, [*own, failure(*times, "n2", cards=["GPU-n2-33"])])
    return config


def assert_is_whole(card):
    assert card.startswith(
        "GPU 3 (H100, 0000:13:00.0), serial 165, UUID GPU-n2-3, VBIOS 96.00, driver 570.86; lifetime ECC errors:"
        " 4 uncorrected, 1,200 corrected; pending repairs: row_remap; 1 earlier failure, the last at "
    )


def test_the_view_follows_a_rung_and_verification_comes_first_on_the_way_back(mending):
    rig, seen = mending(), []
    rig.tell(double_bit_error())
    for go_on in (
        lambda: rig.wait(5),
        lambda: rig.answer("idle"),
        lambda: rig.reset(3),
        lambda: rig.answer("selftest"),
    ):
        go_on()
        seen.append(
            (
                remedy(rig).stage,
                remedy(rig).waits,
                returns(rig)[0].endswith("verify the node after the step to reset GPU 3."),
            )
        )
        assert (remedy(rig).deadline is None) == (remedy(rig).stage == "probation")
    assert seen == [
        ("drain", "It waits for the node's agent.", False),
        ("act", "It waits for the node's agent.", True),
        ("verify", "It waits for the self-test.", True),
        ("probation", None, False),
    ]
    assert [each.summary for each in remedy(rig).attempts] == ["The step to reset GPU 3 worked: the self-test passed."]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda rig: (overheat(rig, "n1"), rig.wait(120)), "gpu-too-hot is left to a person"),
        (lambda rig: rig.send("check.failed", name="fan", status="critical", condition="fan"), "has no remedy"),
        (lambda rig: (rig.join("n1", []), rig.tell(double_bit_error())), "does not allow reset_gpu"),
        (lambda rig: rig.tell(fall_off_the_bus()), "no step that can cure the fault"),
        (lambda rig: (fail_reset(rig, "n2"), rig.tell(double_bit_error())), "remedies are stopped"),
        (lambda rig: (rig.send("hold.requested", by="ada"), rig.tell(double_bit_error())), "an operator holds"),
    ],
)
def test_a_cordoned_node_with_no_ladder_says_why(mending, fault, reason):
    fault(rig := mending(nodes=("n1", "n2"), remediation={"steps": ["reset_gpu"], "stop_after": 1}))
    assert (rig.state.nodes["n1"].ladder, remedy(rig).stage) == (None, None)
    assert reason in remedy(rig).summary
    rig.restart(remediation=None)
    assert remedy(rig) is None


def test_a_node_whose_fault_a_person_has_cured_no_longer_asks_for_one(rig):
    assert remedy(rig, "n2").needs_person
    rig.reboot("n2")
    assert (remedy(rig, "n2").state, remedy(rig, "n2").needs_person) == ("left to a person", False)


def test_status_puts_the_node_that_needs_a_person_first(config, cli):
    print(text := cli.run("status", config=config).stdout)
    assert "being mended: 1, needs a person: 1; at most 1 at once" in text
    assert text.index("cordoned, NEEDS A PERSON") < text.index("cordoned, being mended")
    assert all(each in text for each in ("It waits for train (pid 7). Deadline in 59m", "failed: it is not supported"))
    states = {(row["node"], row["remedy"]) for row in cli.json("status", config=config) if row["cordon"]}
    assert states == {("n1", "being mended"), ("n2", "needs a person")}


def test_explain_has_the_ladder_and_the_cards_record(config, cli):
    busy, lost = cli.json("explain", "n1", "n2", config=config)
    assert (busy["remedy"]["stage"], busy["cards"], lost["remedy"]["needs_person"]) == ("drain", [], True)
    [card] = lost["cards"]
    assert_is_whole(card)
    for options in ([], ["--detail"]):
        print(text := cli.run("explain", "n1", "n2", *options, config=config).stdout)
        assert all(each in text for each in (card, "NEEDS A PERSON", "no step is left", "Deadline", "train (pid 7)"))
    assert "; remedy reset_gpu" in text


async def test_a_page_that_is_withheld_while_its_node_is_mended_is_not_a_queue(mending, connect, cli, tmp_path):
    rig = mending(nodes=(), remediation={"steps": ["reset_gpu"]}, receivers={"pager": PAGER})
    rig.now = time.time() - 200
    rig.join("n1")
    rig.tell(double_bit_error())
    rig.reach("reset_gpu")
    await store(rig, bus := connect(config := {"state_dir": str(tmp_path / "state")}))
    assert rig.state.notices and _waiting(rig.core.world, "pager") == 0
    assert "queued" not in (await doctor._engine(bus, True, 0, [])).detail
    assert "Notifications  none queued" in cli.run("status", config=config).stdout
    for options in ([], ["--detail"]):
        text = cli.run("explain", "n1", *options, config=config).stdout
        assert "pager: not paged while it is mended" in text and "still queued" not in text
    rig.answer("reset_gpu", "failed", output="it is not supported")
    await store_state(rig.state, bus)
    assert _waiting(rig.core.world, "pager") == len(rig.state.notices)
    assert "notifications are queued" in (await doctor._engine(bus, True, 0, [])).detail


async def test_an_agent_that_is_off_the_driver_for_a_reset_is_not_taken_for_paused(rig, config, connect, cli):
    async def told():
        await store_state(rig.state, bus)
        agent = await doctor._agent(bus, Settings(**config, agent={"node": "n1"}), 0)
        return cli.run("explain", "n1", config=config).stdout, repr(agent)

    await beat(bus := connect(config), "n1", watching=False)
    explained, examined = await told()
    assert "NOT reading" in explained and "pause --end" in examined
    rig.reach("reset_gpu")
    for text in await told():
        assert "GPU is being reset" in text and "NOT reading" not in text and "pause --end" not in text


async def test_only_the_message_to_a_person_has_the_record_and_a_slow_bus_leaves_the_identity(
    rig, config, connect, monkeypatch
):
    world = rig.core.world
    batch = [each for message in messages.plan(world, "ops").messages for each in message.batch]
    filled = {each.node: each.cards for each in await cards.with_cards(connect(config), world, batch)}
    assert (filled["n1"], len(filled["n2"])) == ([], 1)
    assert_is_whole(filled["n2"][0])
    monkeypatch.setattr(cards, "_SECONDS", 0.01)
    hung = SimpleNamespace(get=lambda *_: asyncio.Event().wait())
    assert [card for each in await cards.with_cards(hung, world, batch) for card in each.cards] == [IDENTITY]


def test_the_report_counts_an_open_fault_that_was_left_to_a_person(config, cli):
    found = cli.json("report", config=config)
    assert (found["by_remedy"], found["left_to_person"]) == ([{"step": "reset_gpu", "tried": 1, "cured": 0}], 1)
    assert "Left to a person after these: 1 fault." in cli.run("report", config=config).stdout


def test_the_report_counts_what_each_rung_cured():
    records = [
        failure(110, 120, "a", tried=["reset_gpu"], cured_by="reset_gpu"),
        failure(110, 120, "b", tried=["reset_gpu", "reboot"], cured_by="reboot"),
        failure(110, 120, "c", tried=["reboot", "run cycle"]),
        failure(110, None, "still-being-mended", tried=["reboot"]),
        failure(110, 120, "untreated"),
        failure(10, 20, "period-before", tried=["reboot"]),
    ]
    found = compute(records, 100, 200, since=0, nodes=6)
    rungs = [(each.step, each.tried, each.cured) for each in found.by_remedy]
    assert (rungs, found.left_to_person) == ([("reset_gpu", 2, 1), ("reboot", 3, 1), ("run cycle", 1, 0)], 1)


def test_the_metrics_count_the_stages_and_show_a_stop(mending):
    def values():
        samples = (sample for metric in _fleet(rig.core.world) for sample in metric.samples)
        return {
            each.labels.get("stage", "stopped"): each.value for each in samples if "remed" in each.name and each.value
        }

    rig = mending(remediation={"steps": ["reset_gpu"], "stop_after": 1})
    assert values() == {}
    fail_reset(rig, "n1")
    assert values() == {"exhausted": 1, "stopped": 1}
