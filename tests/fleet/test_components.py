"""Ports, fans and a switch's outage under the shipped rules, as the commands show them."""

import json
import time
from datetime import UTC, datetime

import pytest

from gpu_watchdog.fleet.faults import list_faults
from gpu_watchdog.fleet.reliability import compute, records_in
from gpu_watchdog.metrics import engine as engine_metrics
from gpu_watchdog.model.faults import Hardware
from gpu_watchdog.model.records import Report
from support.components import fan, port, reading, tell
from support.fault_records import DAY, HOUR
from support.inventory import cards
from support.stored import beat, store

NODES = [f"n{number}" for number in range(1, 9)]
SWITCH = NODES[:6]
UP, DOWN = "up, 400 Gb/s, InfiniBand", "down: it has no link"


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.now = time.time() - 300
    for node in NODES:
        rig.send("agent.started", node)
    return rig


def cut(rig, *nodes, seconds=300):
    for node in nodes:
        tell(rig, "port.down", port(), node, reason="no_link")
    rig.wait(seconds)


def restore(rig, *nodes):
    for node in nodes:
        tell(rig, "port.restored", port(), node)


@pytest.fixture
async def ask(rig, cli, connect, tmp_path):
    """Stores the rig's state and a report of n1 with these readings changed. Returns a function that runs a command."""
    bus = connect(config := {"state_dir": str(tmp_path / "state")})

    def run(*args):
        done = cli.run(*args, config=config)
        print("" if "json" in args else done.stdout, done.stderr)
        assert done.returncode == 0
        return json.loads(done.stdout) if "json" in args else " ".join((done.stdout + done.stderr).split())

    async def ask(*changed, watching=True):
        usual = [*(reading(port(n), UP) for n in range(8)), *(reading(fan(f"FAN{n}")) for n in range(1, 41))]
        usual.append(reading(port(9), DOWN, working=False, watched=False))
        components = list({each.component.slot: each for each in (*usual, *changed)}.values())
        gpus = [each.model_copy(update={"clock_mhz": 1980, "power_watts": 612}) for each in cards("h100", 2)]
        await store(rig, bus)
        report = Report(node="n1", time=datetime.now(UTC), gpus=gpus, components=components)
        await bus.put("reports", "n1", report.model_dump_json().encode())
        for node in NODES:
            await beat(bus, node, watching)
        return run

    return ask


def gpus(run):
    return {(row["health"], row["state"], row["reason"]) for row in run("gpus", "-o", "json")}


async def test_a_healthy_node_sums_up_its_components_and_shows_clock_and_power(ask):
    run = await ask()
    text = run("explain", "n1")
    assert text.startswith("n1 is healthy.")
    for words in ("1,980 MHz 612 W", f"port 8 healthy {UP}", "fan 40 healthy ok FAN1,", f"port 1 not watched {DOWN}"):
        assert words in text
    assert "FAN40" not in text
    assert len(run("explain", "n1", "-o", "json")["components"]) == 49
    assert gpus(run) == {("healthy", "free", None)}


async def test_components_that_no_agent_reads_are_unknown(ask):
    found = (await ask(watching=False))("explain", "n1", "-o", "json")
    assert {each["health"] for each in found["components"]} == {"unknown", "not watched"}


async def test_a_port_that_has_just_gone_down_is_named_wherever_its_gpus_are_offered(rig, ask):
    cut(rig, "n1", seconds=30)
    run = await ask(reading(port(), DOWN, working=False))
    assert gpus(run) == {("healthy", "free", f"on its node: port mlx5_3/1 is {DOWN}")}
    assert f"port mlx5_3/1 is {DOWN}" in run("gpus", "--by", "node")
    assert f"Note, on n1: port mlx5_3/1 is {DOWN}." in run("wait")
    text = run("explain", "n1")
    assert text.startswith("n1 has a problem that a rule will act on if it lasts")
    assert f"port 1 faulty {DOWN} mlx5_3/1" in text


async def test_a_port_that_stays_down_takes_its_node_out_and_blames_no_gpu(rig, ask):
    cut(rig, "n1")
    run = await ask(reading(port(), DOWN, working=False))
    assert gpus(run) == {("healthy", "cordoned", "cordoned")}
    text = run("explain", "n1")
    assert "1. port-down ends once port mlx5_3/1 works as it did, and then the fault stays away for 10m. 2." in text
    assert (text.count("works as it did"), f"port 1 faulty {DOWN} mlx5_3/1" in text, "FAN" in text) == (1, True, False)
    assert "fan 40 healthy" in run("explain", "n1", "--detail")
    assert "1 critical, 7 healthy" in run("status")


async def test_a_slow_port_and_a_failed_fan_leave_the_gpus_free_with_a_word(rig, ask):
    tell(rig, "port.degraded", port(), condition="rate", kind="rate", value=200, usual=400)
    tell(rig, "sensor.failed", fan("FAN\x1b[2J"), condition="failed", reason="it has stopped")
    rig.wait(300)
    run = await ask(reading(port(), "up, 200 Gb/s"), reading(fan("FAN\x1b[2J"), "failed", working=False))
    slow = "on its node: port mlx5_3/1 runs at 200 Gb/s instead of 400 (and 1 more)"
    assert gpus(run) == {("healthy", "free", slow)}
    text = run("explain", "n1")
    assert "fan 1 faulty failed FAN [2J port 1 degraded up, 200 Gb/s mlx5_3/1" in text
    assert ("\x1b" in text, run("explain", "n1", "-o", "json")["health"]) == (False, "warning")


async def test_a_failed_fan_is_named_beside_the_heat_and_in_the_report(rig, ask):
    tell(rig, "sensor.failed", fan(), condition="failed", reason="too_slow")
    rig.send("temperature.crossed")
    rig.wait(200)
    run = await ask(reading(fan(), "has failed", working=False))
    assert "likely cause: fan FAN1 has failed" in run("explain", "n1")
    assert "likely cause: fan FAN1 has failed" in run("status")
    text = run("report")
    assert ("kind fan 0 1" in text, "component fan FAN1 0 1 0 fan (in n1)" in text) == (True, True)
    assert "worst_components,fan FAN1,n1," in run("report", "-o", "csv")


async def test_too_few_ports_are_trouble_too_though_none_can_be_named(rig, ask):
    rig.send("port.down", gpu=None, condition="port/count", reason="missing", expected=9, found=8)
    assert gpus(await ask()) == {("healthy", "free", "on its node: has 8 of its 9 RDMA ports up")}


async def test_in_an_outage_every_view_says_that_the_node_is_in_service_and_why(rig, ask):
    cut(rig, *SWITCH)
    run = await ask(reading(port(), DOWN, working=False))
    assert rig.cordoned == set()
    [(health, state, reason)] = gpus(run)
    assert (health, state, "port mlx5_3/1 is down" in reason) == ("healthy", "not offered", True)
    text = run("explain", "n1")
    for words in ("NOT cordoned: many nodes lost ports", "6 of the fleet's 8", "Ends once port mlx5_3/1 works"):
        assert words in text
    found = run("explain", "n1", "-o", "json")
    assert (found["state"], found["health"]) == ("network outage", "critical")
    assert "STILL TAKES JOBS (network outage) (6): n[1-6]" in run("status")
    assert "network outage 1 0" in run("report")


async def test_once_the_switch_is_back_the_gpus_are_offered_again(rig, ask):
    cut(rig, *SWITCH)
    restore(rig, *SWITCH)
    rig.wait(30)
    run = await ask()
    [(_, state, reason)] = gpus(run)
    assert (state, reason.startswith("on its node: had a fault lately: port mlx5_3/1")) == ("free", True)


async def test_a_node_that_is_out_for_its_gpu_still_says_how_its_part_in_an_outage_ends(rig, ask):
    rig.send("device.lost")
    rig.wait(600)
    cut(rig, *SWITCH)
    text = (await ask(reading(port(), DOWN, working=False)))("explain", "n1")
    assert (text.count("once port mlx5_3/1 works"), text.count("once the GPU responds")) == (1, 1)


def test_a_node_in_an_outage_that_a_person_has_cordoned_says_so(rig):
    cut(rig, *SWITCH)
    faults, [outbreak] = list_faults(rig.state, rig.now, cordoned={"n1"})
    assert ({each.node: each.cordon for each in faults}["n1"], len(outbreak.taking_jobs)) == (
        "cordoned by someone else",
        5,
    )


def test_the_metrics_count_the_nodes_in_an_outage(rig):
    def in_outage():
        samples = (each for family in engine_metrics._fleet(rig.core.world) for each in family.samples)
        return next(each.value for each in samples if each.name == "gpu_watchdog_nodes_in_outage")

    cut(rig, "n8", seconds=HOUR)
    assert in_outage() == 0
    cut(rig, *SWITCH)
    assert in_outage() == 6
    restore(rig, *SWITCH)
    rig.wait(HOUR)
    assert in_outage() == 0


def report(rig):
    records = [each.model_copy(update={"hardware": Hardware(gpus=8)}) for each in records_in(rig.state)]
    return compute(records, DAY, rig.now, since=0, nodes=len(NODES))


def test_the_report_counts_an_outage_once_and_the_hours_of_all_its_nodes(rig):
    cut(rig, *SWITCH, seconds=240 + HOUR)
    assert (report(rig).faults, report(rig).open_faults) == (1, 1)
    restore(rig, *SWITCH)
    rig.wait(HOUR)
    found = report(rig)
    assert [(each.name, each.faults) for each in found.by_kind] == [("network outage", 1)]
    assert (found.open_faults, found.worst_nodes, found.worst_components) == (0, [], [])
    assert (found.mttr_seconds, found.gpu_hours_lost) == pytest.approx((4200, 6 * 8 * 4200 / HOUR))
    assert sum(each.faults for each in found.series) == 1


def test_a_port_that_stays_down_after_an_outage_is_its_own_nodes_fault(rig):
    cut(rig, *SWITCH)
    restore(rig, *SWITCH[1:])
    rig.wait(HOUR)
    found = report(rig)
    assert {each.name: each.faults for each in found.by_kind} == {"network outage": 1, "port": 1}
    assert (rig.cordoned, [each.name for each in found.worst_nodes], found.open_faults) == ({"n1"}, ["n1"], 1)


def test_many_lost_gpus_and_a_few_dead_ports_are_no_outage(rig):
    for node in SWITCH:
        rig.send("device.lost", node)
    cut(rig, "n7", "n8")
    assert {each.name: each.faults for each in report(rig).by_kind} == {"lost GPU": 6, "port": 2}


def test_the_report_names_the_components_that_fail(rig):
    for _ in range(2):
        cut(rig, "n1")
        restore(rig, "n1")
        rig.wait(HOUR)
    cut(rig, "n2")
    found = [(each.name, each.node, each.faults) for each in report(rig).worst_components]
    assert found == [("port mlx5_3/1", "n1", 2), ("port mlx5_3/1", "n2", 1)]
