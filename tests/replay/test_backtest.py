"""Backtests of recorded histories, and of a real engine's run."""

import csv
import io
import json
import os
import pty
import subprocess
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.engine.core.inputs import Failed, Heartbeats, Noticed, Tick
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.census import CensusDisagreed
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.replay.backtest import TOTAL, Trial, replay
from gpu_watchdog.replay.history import History, read_file
from gpu_watchdog.replay.simulation import setup_for
from gpu_watchdog.store.history import read_events
from support.commands import COMMAND
from support.events import event
from support.parts import eventually

T0 = 1_700_000_000
HOUR = 3600
LOST = "- {name: lost, event: device.lost, actions: [cordon, notify], until: {for: %s}}\n"
AN_HOUR_LOST = [
    event("device.lost", at=T0),
    event("device.recovered", at=T0 + HOUR),
    event("device.added", "n2", at=T0 + 10 * HOUR),
]


def as_lines(events):
    return "".join(f"{each.model_dump_json()}\n" for each in events)


@pytest.fixture
def files(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def read(path):
    history = History(io.BytesIO())
    read_file(path, history, lambda done, total: None)
    return history


def backtest(path, engine, rules=None):
    history, decisions = read(path), []
    trial = Trial(setup_for(engine, rules and [rules]), history, decisions.append)
    replay(history, [trial], lambda done, total: None)
    return trial, decisions


def test_the_candidate_is_counted_beside_the_current_rules_and_nothing_is_touched(cli, files, tmp_path):
    receivers = {name: {"kind": "slack", "webhook_url_file": tmp_path / "absent"} for name in ("a", "b")}
    current = files("old.yaml", "rules:\n" + LOST % "30m")
    config = {"state_dir": tmp_path / "state", "engine": {"rules": current, "receivers": receivers}}
    added = "- {name: added, event: device.added, actions: [{notify: unconfigured}]}"
    args = ["rules", "backtest", files("new.yaml", "rules:\n" + LOST % "2h" + added)]
    args += ["--events", files("events", as_lines(AN_HOUR_LOST))]

    rows = {row.pop("rule"): row for row in cli.json(*args, config=config)}
    assert rows["lost"] == {
        "incidents": 1,
        "cordons": 1,
        "node_hours": 3,
        "notifications": 2,
        "current_incidents": 1,
        "current_cordons": 1,
        "current_node_hours": 1.5,
        "current_notifications": 2,
    }
    assert (rows["added"]["notifications"], rows["added"]["current_notifications"]) == (1, None)
    assert (rows[TOTAL]["notifications"], rows[TOTAL]["node_hours"]) == (3, 3)

    table = cli.run(*args, config=config)
    assert "lost 1 -> 1 1 -> 1 1.5 -> 3.0 2 -> 2" in " ".join(table.stdout.split())
    assert table.stderr == ""
    *_, total = csv.DictReader(cli.run(*args, "-o", "csv", config=config).stdout.splitlines())
    assert (total["rule"], total["current_node_hours"]) == (TOTAL, "1.5")
    assert not (tmp_path / "state").exists()


@pytest.mark.processes
def test_a_reboot_without_a_clean_stop_ends_an_incident_though_no_engine_was_there_to_ask(files):
    events = [event("xid.logged", at=T0, code=79, cordon="yes"), event("node.rebooted", at=T0 + HOUR), AN_HOUR_LOST[-1]]
    for number, each in enumerate(events[:2], 1):
        each.agentid, each.bootid, each.agentseq = "agent", f"boot-{number}", number
    _, decisions = backtest(files("events", as_lines(events)), EngineSettings(max_cordoned="100%"))
    assert [each.type for each in decisions if each.type.startswith("node.")] == ["node.cordoned", "node.released"]


def test_the_cause_of_a_silence_is_replayed(files):
    events = [event("device.added", at=T0), event("node.silent", at=T0 + 61, seconds=61, refused="the stream is full")]
    _, decisions = backtest(files("events", as_lines(events)), EngineSettings())
    assert [each.data["refused"] for each in decisions if each.type == "node.silent"] == ["the stream is full"]


def test_a_terminal_gets_a_progress_bar(files):
    ours, theirs = pty.openpty()
    argv = [COMMAND, "rules", "backtest", "--events", "/dev/stdin", "-o", "json"]
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=theirs, env=env) as process:
        os.close(theirs)
        process.stdin.write(as_lines(AN_HOUR_LOST).encode())
        process.stdin.close()
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
            while True:
                shown += terminal.read(4096)
        assert json.load(process.stdout)[-1]["cordons"] == 1
    assert b"Replaying" in shown


def test_a_byte_order_mark_and_windows_line_ends_and_empty_lines_are_fine(files):
    text = "\ufeff" + as_lines(AN_HOUR_LOST).replace("\n", "\r\n \r\n")
    assert [each for each, _ in read(files("events", text))] == AN_HOUR_LOST


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"id": "cut off', "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b"\xff\xfe{\0", "not a JSON object in UTF-8"),
        (b'{"id": "1"}', "source: Field required"),
        (as_lines([AN_HOUR_LOST[0].model_copy(update={"data": {}})]).encode(), "node: Field required"),
        (as_lines([event("device.lost", at=2e11)]).encode(), "the year 8307"),
        (b"x" * 1_000_000, "longer than the limit"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(files, line, problem):
    with pytest.raises(ConfigError, match=f"events:5: .*{problem}"):
        read(files("events", as_lines(AN_HOUR_LOST).encode() + b"\n" + line))


def test_an_empty_or_absent_history_is_refused(cli, files):
    for path, problem in ((files("empty", "\n"), "holds no events"), ("absent", "cannot be read")):
        done = cli.run("rules", "backtest", "--events", path)
        assert (done.returncode, problem in done.stderr) == (2, True)


@pytest.fixture
def recorded(make_rig, files):
    """A rig that writes down its events and decisions in order, as the bus would."""

    def record(rules=None, **settings):
        rig, log = make_rig(rules, **settings), []
        step = rig.step

        def logging_step(given):
            before = len(rig.decisions)
            step(given)
            log.extend([given] * hasattr(given, "specversion") + rig.decisions[before:])

        rig.step = logging_step
        return rig, lambda: files("events", as_lines(log))

    return record


def story(decisions):
    return [(each.time, each.node, describe(each)) for each in decisions if each.type != "notification.sent"]


def test_facts_from_outside_and_commands_are_replayed(recorded):
    rig, history = recorded()
    rig.send("device.lost", "n1")
    rig.send("ecc.errors", "n2")
    rig.send("agent.started", "n3")
    rig.wait(HOUR)
    rig.cluster["n1"] = "lifted"
    rig.settle(inspect=True)
    rig.send("release.requested", "n2", by="operator")
    rig.step(Heartbeats(silent={"n3": 61}))
    rig.wait(HOUR)
    rig.step(Heartbeats(heard={"n3": {}}))
    rig.step(Noticed(CensusDisagreed(node="n3", source="cuda", present=8, listed=7)))
    rig.silence(HOUR, "n2")
    rig.send("device.lost", "n2")
    rig.wait(2 * HOUR)
    _, decisions = backtest(history(), rig.settings)
    assert len(rig.decided("node.released")) == 2
    assert sorted(story(decisions)) == sorted(story(rig.decisions))


def test_a_failure_of_the_scheduler_reaches_the_rules(recorded):
    rig, history = recorded()
    rig.read("device.lost")
    rig.wait(0, watching=False)
    rig.read("release.requested", by="operator")
    rig.step(Tick())
    rig.step(Failed(rig.task(), "forbidden", permanent=False))
    trial, _ = backtest(history(), rig.settings)
    assert trial.figures()["action-failed"]["notifications"] == 1


def test_the_old_rules_decisions_are_no_input(recorded, files):
    rig, history = recorded()
    for _ in range(3):
        rig.send("device.lost")
        rig.send("device.recovered")
        rig.wait(HOUR)
    on_cordons = files("new.yaml", "rules: [{name: echo, event: node.cordoned, actions: notify}]")
    assert len(rig.decided("node.cordoned")) == 3
    assert backtest(history(), rig.settings, on_cordons)[1] == []


def test_hours_go_to_the_rule_that_keeps_the_node_out(recorded):
    rig, history = recorded()
    for _ in range(3):
        rig.send("device.lost")
        rig.wait(50 * 60)
        rig.send("device.recovered")
        rig.wait(10 * 60 + 5 * HOUR)
    rig.send("agent.started", "n2")
    figures = backtest(history(), rig.settings)[0].figures()
    assert [figures[rule]["node_hours"] for rule in ("gpu-lost", "repeat-offender", TOTAL)] == [3, 5, 8]


def test_rules_that_never_rest_are_stopped(recorded, files):
    rig, _ = recorded()
    rules = """rules:
    - {name: a, event: device.added, actions: cordon, until: {for: 1s}}
    - {name: b, event: node.released, actions: cordon, until: {for: 1s}}
    - {name: c, event: incident.resolved, actions: cordon, until: {for: 1s}}"""
    history = files("events", as_lines([event("device.added", at=T0), event("agent.started", at=T0 + 1e7)]))
    with pytest.raises(ConfigError, match="keep triggering each other"):
        backtest(history, rig.settings, files("new.yaml", rules))


LIVE_RULES = """
- {name: lost, event: device.lost, severity: critical, actions: [cordon, notify], until: {for: 300ms}}
- {name: hot, event: temperature.crossed, for: 300ms, actions: [cordon, notify]}
- {name: slow, event: temperature.crossed, for: 1h, actions: notify}
- {name: twice, event: xid.logged, count: {at_least: 2, within: 1h}, actions: [cordon, notify], until: manual}
"""


def by_node(rows):
    """Deliveries are paced, so their place among the other decisions is free."""
    stories = defaultdict(list)
    for node, kind, summary in rows:
        if kind != "notification.sent":
            stories[node].append(summary.replace("would cordon", "cordoned").replace("would release", "released"))
    return stories


async def test_a_backtest_of_a_live_run_decides_as_the_run_did(any_fleet, files):
    fleet = any_fleet
    fleet.use_rules(LIVE_RULES)
    fleet.config["engine"]["receivers"]["ops"]["group_interval"] = "100ms"
    # A backtest assumes a scheduler. With neither one nor a command, a spent budget opens no incident.
    engine = await fleet.start_engine(max_cordoned=2, commands={"unused": {"argv": ["true"]}})
    await fleet.send("device.lost", "n1")
    await fleet.wait_for("node.cordoned")
    await fleet.send("temperature.crossed", "n2")
    await fleet.wait_for("node.cordoned", 2)
    for _ in range(2):
        await fleet.send("xid.logged", "n3")
    await fleet.wait_for("budget.exhausted")
    await fleet.send("device.recovered", "n1")
    await fleet.wait_for("budget.available")
    await fleet.wait_for("node.cordoned", 3)
    await fleet.send("release.requested", "n3", by="operator")
    await fleet.wait_for("node.released", 2)
    expires = datetime.now(UTC) + timedelta(hours=1)
    await fleet.send("silence.added", "n4", silence="s", by="operator", expires=expires)
    await fleet.send("device.lost", "n4")
    await fleet.send("temperature.recovered", "n2")
    await fleet.wait_for("node.released", 3)

    async def at_rest():
        state = await fleet.state()
        return not (state.notices or state.unpublished)

    await eventually(at_rest)
    engine.stop()

    history = [each async for each in read_events(fleet.bus)]
    live = [(each.node, each.type, describe(each)) for each in history if each.source == "/engine"]
    assert {node: len(told) for node, told in by_node(live).items()} == {
        "n1": 4,
        "n2": 4,
        "n3": 4,
        "n4": 1,
        "_fleet": 3,
    }
    export = fleet.run("events", "--output", "json")
    assert export.returncode == 0, export.stderr
    exported = files("events", export.stdout)
    for source in ([], ["--events", exported]):
        rows = fleet.cli.json("rules", "backtest", fleet.rules, "--decisions", *source, config=fleet.config)
        replayed = [(row["node"], row["type"], row["summary"]) for row in rows]
        assert by_node(replayed) == by_node(live)
        # Whether a late cordon is an update or part of the first message depends on that pace too.
        assert sorted(row for row in replayed if "updated" not in row[2] and row[1] == "notification.sent") == sorted(
            row for row in live if "updated" not in row[2] and row[1] == "notification.sent"
        )
    assert [each async for each in read_events(fleet.bus)] == history


async def test_nodes_with_nothing_but_a_heartbeat_widen_the_budget(any_fleet):
    await any_fleet.bus.prepare()
    any_fleet.config["engine"]["max_cordoned"] = "50%"
    for node in ("n1", "n2", "n3", "n4"):
        beat = Heartbeat.model_validate({"node": node, "interval": 10, "watching": True})
        await any_fleet.bus.put("heartbeats", node, beat.model_dump_json().encode())
    for node in ("n1", "n2", "n3"):
        await any_fleet.send("device.lost", node)
    assert any_fleet.cli.json("rules", "backtest", config=any_fleet.config)[-1]["cordons"] == 2


def test_remedies_are_counted_by_their_first_step_whatever_the_history_says_was_done(cli, files, tmp_path):
    about = {"rule": "uncorrected-ecc", "cause": "earlier", "step": "reset_gpu", "at": T0 + 9}
    recorded = [
        event("remediation.started", **about),
        event("task.completed", task="reset_gpu", request="earlier", status="failed", at=T0 + 9),
        event("remediation.failed", error="no", **about),
        event("remediation.completed", **about),
    ]
    first = [event("ecc.errors", at=T0), event("ecc.errors", "n2", at=T0), event("device.lost", "n2", at=T0 + 1)]
    last = [event("device.reset", at=T0 + 10), event("device.added", at=T0 + HOUR)]
    config = {"state_dir": tmp_path / "state", "engine": {"remediation": {}, "max_cordoned": "100%"}}
    plain, mixed = (
        cli.json("rules", "backtest", "--events", files("events", as_lines(events)), config=config)
        for events in (first + last, first + recorded + last)
    )
    assert plain == mixed
    assert (plain[-1]["remedies"], plain[-1]["current_remedies"]) == ({"reboot": 1, "reset_gpu": 1},) * 2
    table = cli.run("rules", "backtest", "--events", tmp_path / "events", config=config).stdout
    assert table.splitlines()[-1].endswith("1 reboot, 1 reset_gpu -> 1 reboot, 1 reset_gpu")
