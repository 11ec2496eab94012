"""Every view gives the same verdict on a node."""

import time
from datetime import UTC, datetime

import pytest

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.fleet.check import judge_poll
from gpu_watchdog.fleet.explain import explain_node
from gpu_watchdog.fleet.health import worst
from gpu_watchdog.fleet.inventory import list_gpus, read_inventory
from gpu_watchdog.fleet.node_health import read_node_health
from gpu_watchdog.fleet.status import engine_summary
from gpu_watchdog.model.records import Report
from gpu_watchdog.store.state_mirror import StateMirror
from gpu_watchdog.store.views import read_engine
from gpu_watchdog.web.picture import Picture
from support.events import pci
from support.stored import beat, store

NARROW = {"width": 8, "max_width": 16, "condition": "pcie"}


@pytest.fixture
def verdicts(connect, tmp_path):
    async def verdicts(rig, watching=True, holder="engine-1"):
        bus, now = connect({"state_dir": str(tmp_path)}), time.time()
        await store(rig, bus, holder)
        await beat(bus, "n1", watching)
        report = Report(node="n1", time=datetime.now(UTC), gpus=[{"gpu": {"pci": pci(0)}}])
        await bus.put("reports", "n1", report.model_dump_json().encode())
        explained, (row,) = await explain_node(bus, "n1", now), await list_gpus(bus)
        assert (await Picture.take(await read_inventory(bus), now)).nodes["n1"]["health"] == explained.health
        assert f"  Health         1 {explained.health}" in await engine_summary(bus, await read_engine(bus), now)
        await (states := StateMirror()).catch_up(bus)
        for_a_job = await read_node_health(bus, states, "n1")
        assert (for_a_job.level, for_a_job.should_checkpoint) == (explained.health, explained.health == "critical")
        assert bool(for_a_job.reason) == (explained.health != "healthy")
        assert explained.gpu_health == {pci(0): row["health"]}
        return explained.health, row["health"]

    return verdicts


@pytest.mark.parametrize(
    ("kind", "fields", "node", "gpu"),
    [
        ("agent.started", {}, "healthy", "healthy"),
        ("xid.logged", {"code": 31, "category": "application"}, "healthy", "healthy"),
        ("temperature.crossed", {}, "warning", "degraded"),
        ("repair.pending", {"kind": "row_remap", "condition": "repair"}, "warning", "degraded"),
        ("pcie.narrowed", NARROW, "critical", "faulty"),
        ("ecc.errors", {}, "critical", "faulty"),
    ],
)
async def test_the_views_and_check_agree(make_rig, verdicts, kind, fields, node, gpu):
    rig = make_rig()
    rig.now = time.time()
    sent = rig.send(kind, **fields)
    assert await verdicts(rig) == (node, gpu)
    findings, health = judge_poll([sent], EngineSettings(), rig.rules, "n1")
    assert (worst(["healthy", *(each.status for each in findings)]), health.of_gpu(pci(0), False)) == (node, gpu)


@pytest.mark.parametrize("blind", [{"watching": False}, {"holder": None}], ids=["no agent", "no engine"])
@pytest.mark.parametrize(("kind", "node"), [("agent.started", "unknown"), ("ecc.errors", "critical")])
async def test_what_cannot_be_seen_is_unknown_unless_a_fault_was_seen(make_rig, verdicts, blind, kind, node):
    rig = make_rig()
    rig.send(kind)
    assert await verdicts(rig, **blind) == (node, "unknown")


async def test_a_node_known_only_by_its_heartbeat_is_unknown(make_rig, verdicts):
    rig = make_rig()
    rig.core.world.enrol("n1", {})
    assert await verdicts(rig) == ("unknown", "unknown")


@pytest.mark.parametrize("rule", ["ecc.errors", "device.lost, severity: info", "device.lost, for: 1m"])
async def test_a_lost_gpu_is_critical_whatever_the_rules_say(make_rig, verdicts, rule):
    rig = make_rig(f"- {{name: r, event: {rule}, actions: [notify]}}")
    sent = rig.send("device.lost")
    assert (await verdicts(rig))[0] == "critical"
    assert worst(each.status for each in judge_poll([sent], EngineSettings(), rig.rules, "n1")[0]) == "critical"
