"""Users' own cases: how they are found, read, run and reported."""

import json
import re
from pathlib import Path

import pytest

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.model.events.catalog import CATALOG, typed
from gpu_watchdog.replay.case_runner import judge, passed
from gpu_watchdog.replay.script import Given, Script
from gpu_watchdog.replay.suite import load_cases

LOST = "{name: lost, event: device.lost, actions: [cordon, notify], until: {for: 10m}}"
RECOVERS = "[{event: device.lost}, {at: 1h, event: device.recovered}]"


@pytest.fixture
def write(tmp_path):
    def write(events, expect, rule=LOST, more=""):
        folder = tmp_path / "rules"
        (folder / "tests").mkdir(parents=True, exist_ok=True)
        (folder / "mine.yaml").write_text(f"rules:\n- {rule}\n")
        case = f"tests:\n- name: mine\n  rule: lost\n  events: {events}\n  expect: {expect}\n  {more}\n"
        (folder / "tests/mine.yaml").write_text(case)
        return folder

    return write


@pytest.fixture
def holds(write):
    def holds(*args, **kwargs):
        (ready,) = load_cases([write(*args, **kwargs)])
        return passed(judge(ready))

    return holds


@pytest.mark.parametrize(
    ("expect", "verdict"),
    [
        ("[{does: [notify, cordon, open], message: is lost}]", True),
        ("[{does: [open, cordon]}]", False),
        ("[{does: [open, cordon, notify, drain]}]", False),
        ("[{does: [open, cordon, notify, notify]}]", False),
        ("[{at: 1ms, does: [open, cordon, notify]}]", False),
        ("[{node: other, does: [open, cordon, notify]}]", False),
        ("[{does: [open, cordon, notify], message: is hot}]", False),
        ("[]", False),
    ],
)
def test_a_case_passes_only_if_exactly_the_expected_happens(holds, expect, verdict):
    assert holds("[{event: device.lost}]", expect) is verdict


def test_what_happens_after_the_last_expectation_counts(holds):
    assert not holds(RECOVERS, "[{does: [open, cordon, notify]}]")


def test_drains_commands_and_named_receivers_need_no_configuration(holds):
    rule = "{name: lost, event: device.lost, actions: [drain, {run: reboot}, {notify: [a, b]}]}"
    expect = "[{does: [open, cordon, drain, {run: reboot}, {notify: a}, {notify: b}]}]"
    assert holds("[{event: device.lost}]", expect, rule)


def test_a_check_passes_at_once_unless_the_case_answers_it(holds):
    rule = "{name: lost, event: device.lost, actions: cordon, until: {for: 10m, check: burn}}"
    expect = "[{{does: [open, cordon]}}, {{at: {}, does: [resolve, release]}}]".format
    assert holds(RECOVERS, expect("70m"), rule)
    fails = RECOVERS[:-1] + ", {at: 75m, event: check.completed, name: burn, passed: false}]"
    assert holds(fails, expect("85m"), rule)


@pytest.mark.parametrize(
    ("away", "back", "at"),
    [
        ("agent.stopped", "agent.started", "190m"),
        ("agent.paused, until: 3h", "agent.resumed", "190m"),
        ("driver.unavailable", "driver.recovered", "190m"),
    ],
)
def test_no_node_returns_while_its_agent_cannot_see(holds, away, back, at):
    events = RECOVERS[:-1] + f", {{at: 61m, event: {away}}}, {{at: 3h, event: {back}}}]"
    assert holds(events, f"[{{does: [open, cordon, notify]}}, {{at: {at}, does: [resolve, release, notify]}}]")


def test_a_silence_puts_actions_off_until_it_expires(holds):
    events = "[{event: silence.added, expires: 2h}, {at: 1m, event: device.lost}]"
    assert holds(events, "[{at: 1m, does: open}, {at: 2h, does: [cordon, notify]}]")


def test_a_node_keeps_its_labels_and_they_count_for_budgets(holds):
    events = """[{event: agent.started, labels: {rack: 1}}, {event: device.lost},
        {event: device.lost, node: b, labels: {rack: 1}}]"""
    expect = "[{does: [open, cordon, notify]}, {node: b, does: [open, notify]}]"
    assert holds(events, expect, more="engine: {max_cordoned_per: {rack: 1}}\n  ignore: budget-exhausted")


def test_a_clearing_event_clears_the_conditions_that_it_fits(holds):
    rule = "{name: lost, event: temperature.crossed, actions: []}"
    events = """[{event: temperature.crossed, level: warning}, {event: temperature.crossed, level: critical},
        {at: 1m, event: temperature.recovered, %s}]"""
    assert holds(events % "level: critical", "[{does: open}]", rule)
    assert holds(events % "celsius: 50", "[{does: open}, {at: 1m, does: resolve}]", rule)


def test_a_rule_that_fails_on_an_event_does_not_pass_for_one_that_is_quiet(holds):
    rule = "{name: lost, event: device.lost, when: 'labels.rack == \"a\" && 1 / (gpu.index) == 1', actions: cordon}"
    assert not holds("[{event: device.lost, labels: {rack: a}}]", "[]", rule, more="ignore: rule-failed")


@pytest.mark.parametrize("event_type", sorted(CATALOG.keys() - {"notification.sent"}))
def test_every_event_can_be_written_as_its_type_alone(event_type):
    script = Script()
    script.add(Given(event=event_type))
    assert typed(script.events[0]).summary()


@pytest.mark.parametrize(
    ("events", "expect", "problem"),
    [
        ("[{event: device.lots}]", "[]", ':4: unknown event type "device.lots"; did you mean "device.lost"?'),
        ("[{event: temperature.crossed, celcius: 9}]", "[]", 'unknown field "celcius"; did you mean "celsius"?'),
        ("[{event: temperature.crossed, level: critcal}]", "[]", 'did you mean "critical"?'),
        ("[{event: temperature.crossed, celsius: hot}]", "[]", ":4: temperature.crossed: celsius: input should be"),
        ("[{event: device.lost, gpu: {skus: x}}]", "[]", 'did you mean "sku"?'),
        ("[{event: device.lost, gpu: [1]}]", "[]", ":4: device.lost: gpu must be an index"),
        ("[{event: device.lost, gpu: {pci: [1]}}]", "[]", ":4: device.lost: pci must be text"),
        ("[{event: device.lost, labels: x}]", "[]", ":4: device.lost: labels must be a mapping"),
        ("[{event: device.lost, node: ''}]", "[]", ":4: device.lost: node:"),
        ("[{event: device.lost, owners: [[x]]}]", "[]", ":4: device.lost: user must be text"),
        ("[{event: agent.paused, until: soon}]", "[]", ":4: agent.paused: until:"),
        ("[{event: device.lost, at: 5}]", "[]", ':4: at: "5" is not a duration'),
        ("[{event: device.lost, at: 5m}, {event: device.lost, at: 0}]", "[]", "list them in order"),
        ("[]", "[]", ":4: events: list should have at least 1 item"),
        (RECOVERS, "[{does: cordn}]", ':5: unknown outcome "cordn"; did you mean "cordon"?'),
        (RECOVERS, "[{does: {notify: [a]}}]", ":5: expected {notify: RECEIVER}"),
        (RECOVERS, "[{does: open, rule: lots}]", ':5: unknown rule "lots"; did you mean "lost"?'),
        (RECOVERS, "[{does: cordon, message: x}]", ":5: `message` is that of an incident"),
        (RECOVERS, "", 'the key "expect" is missing'),
        (RECOVERS, "[]\n  ignore: lost", ":6: a case cannot ignore the rule"),
        (RECOVERS, "[]\nversion: 2", ":6: this release reads version 1"),
    ],
)
def test_a_mistake_is_named_with_its_line(write, events, expect, problem):
    with pytest.raises(ConfigError, match=r"tests/mine\.yaml:\d") as refusal:
        load_cases([write(events, expect)])
    assert problem in str(refusal.value)


@pytest.mark.parametrize("path", [".", "mine.yaml", "tests", "tests/mine.yaml"])
def test_cases_and_their_rules_are_found_from_any_of_their_paths(write, monkeypatch, path):
    monkeypatch.chdir(write(RECOVERS, "[]"))
    (ready,) = load_cases([Path(path)])
    assert [rule.spec.name for rule in ready.setup.own_rules] == ["lost"]


def test_cases_elsewhere_name_their_rules(write, tmp_path):
    cases = (write(RECOVERS, "[]") / "tests/mine.yaml").read_text()
    (tmp_path / "cases.yaml").write_text(f"rules: rules/mine.yaml\n{cases}")
    assert len(load_cases([tmp_path / "cases.yaml"])) == 1


def test_rules_without_cases_are_not_a_pass(write):
    folder = write(RECOVERS, "[]")
    (folder / "tests/mine.yaml").unlink()
    for paths in ([folder], [folder / "mine.yaml"], []):
        with pytest.raises(ConfigError, match=r"put (them|its cases) in"):
            load_cases(paths, EngineSettings(rules=folder))


def test_the_command_shows_expected_beside_actual(cli, write):
    folder = write(RECOVERS, "[{does: [open, cordon, notify]}, {at: 1h5m1s, does: [resolve, release, notify]}]")
    done = cli.run("rules", "test", config={"engine": {"rules": folder}})
    assert done.returncode == 1
    assert "tests/mine.yaml:2: FAILED: mine" in done.stdout
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["0s", "node-1", "lost", "cordon", "cordon"] in rows
    assert ["!", "1h5m1s", "node-1", "lost", "release", "-"] in rows
    assert ["!", "1h10m", "node-1", "lost", "-", "release"] in rows
    assert done.stdout.endswith("1 case, 1 failed.\n")


def test_the_command_passes_and_names_rules_that_have_no_case(cli, write):
    other = json.dumps({"name": "other", "event": "device.added", "actions": []})
    done = cli.run("rules", "test", write("[{event: device.recovered}]", "[]", f"{LOST}\n- {other}"))
    assert (done.returncode, done.stdout) == (0, "1 case, all passed.\nNo case is about: other.\n")


def test_the_example_in_the_manual_passes(tmp_path):
    rules, cases = re.findall(
        r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/how-to/test-rules.md").read_text(), re.S
    )[:2]
    (tmp_path / "tests").mkdir()
    (tmp_path / "heat.yaml").write_text(rules)
    (tmp_path / "tests/heat.yaml").write_text(cases)
    assert [passed(judge(ready)) for ready in load_cases([tmp_path])] == [True, True]


@pytest.mark.parametrize(
    ("engine", "does", "verdict"),
    [
        ("{}", "", True),
        ("{remediation: {}}", "", False),
        ("{remediation: {}}", ", remedy reboot", True),
        ("{remediation: {}}", ", remedy reset_gpu", False),
        ("{remediation: {steps: [reset_gpu]}}", "", True),
        ("{remediation: {steps: [reset_gpu, {run: cycle}]}}", ", remedy run cycle", True),
    ],
)
def test_a_case_with_remediation_expects_the_step_that_would_begin(holds, engine, does, verdict):
    rule = "{name: lost, event: device.lost, actions: [cordon], remedy: reboot}"
    assert holds("[{event: device.lost}]", f"[{{does: [open, cordon{does}]}}]", rule, f"engine: {engine}") == verdict


@pytest.mark.parametrize(
    ("rule", "warning"),
    [
        ("{name: mine, event: device.lost, actions: [notify], remedy: reboot}", "it does not cordon, so its remedy"),
        ("{name: gpu-lost, remedy: reboot, until: manual}", "it has `until: manual`, so its remedy"),
        ("{name: gpu-lost, actions: [notify]}", ""),
    ],
)
def test_rules_check_warns_of_ones_own_remedy_that_is_never_tried(cli, tmp_path, rule, warning):
    (tmp_path / "mine.yaml").write_text(f"rules: [{rule}]")
    done = cli.run("rules", "check", "--extra", tmp_path / "mine.yaml", config={"state_dir": tmp_path / "state"})
    assert (done.returncode, warning in done.stderr, bool(done.stderr)) == (0, True, bool(warning))
