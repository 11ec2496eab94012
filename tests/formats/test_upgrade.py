"""The release runs a fleet, and today's code takes it over: first the engine, then the agent."""

import json
import subprocess
import sys
from importlib import import_module

from support.parts import eventually

RULES = """
- {name: lost, event: device.lost, actions: [cordon, {run: collect}, notify], until: {check: diag}}
- {name: ecc, event: ecc.errors, actions: [cordon], until: manual}
"""


async def test_an_incident_a_silence_and_the_history_outlast_an_upgrade(any_fleet, fake_nvml, release_env, tmp_path):
    fleet, cli, gpu, ran = any_fleet, any_fleet.cli, fake_nvml.add(), tmp_path / "ran"
    fleet.use_rules(RULES)
    fleet.config["engine"]["commands"] = {"collect": {"argv": ["sh", "-c", f"echo once >> {ran}"]}}
    checks = {"diag": {"argv": ["true"], "on_request": True}}
    fleet.config["agent"] = fake_nvml.agent_config | {"heartbeat": "200ms", "checks": checks}
    engine = cli.start("engine", config=fleet.config, env=release_env)
    agent = cli.start("agent", config=fleet.config, env=fake_nvml.env | release_env)
    await fleet.wait_for("agent.started")
    silence = ("silence", "add", "--rule", "ecc", "--for", "1h", "--reason", "kept")
    assert cli.run(*silence, config=fleet.config, env=release_env).returncode == 0
    gpu.lose()
    await fleet.wait_for("action.completed")
    await fleet.wait_for("notification.sent")
    engine.stop()
    before = json.loads(cli.run("status", "-o", "json", config=fleet.config, env=release_env).stdout)
    history = cli.json("events", config=fleet.config)

    await fleet.start_engine()
    [row] = cli.json("status", config=fleet.config)
    assert [row | {"ends": None}] == [each | {"ends": None, "fault": row["fault"], "remedy": None} for each in before]
    assert [each["reason"] for each in cli.json("silence", "list", config=fleet.config)] == ["kept"]
    assert cli.json("events", config=fleet.config)[: len(history)] == history
    standby = cli.run("engine", config=fleet.config, env=release_env)
    # On Python 3.11.2 the release says so in a traceback, which ends with 1.
    assert standby.returncode in (1, 2) and "has format 2, from a newer gpu-watchdog" in standby.stderr

    # The release's agent runs the check that today's engine asks for.
    gpu.recover()
    assert [each["incident"] for each in await fleet.wait_for("incident.resolved")] == [row["incident"]]
    await fleet.wait_for("node.released")
    assert [each["passed"] for each in await fleet.events("check.completed")] == [True]

    agent.stop()
    cli.start("agent", config=fleet.config, env=fake_nvml.env)
    await fleet.wait_for("agent.started", 2)
    gpu.ecc(uncorrected=1)
    [row] = await eventually(lambda: cli.json("status", config=fleet.config))
    assert (row["rule"], row["silenced"], row["cordon"], ran.read_text()) == ("ecc", True, None, "once\n")


def test_every_event_model_of_the_release_is_still_where_it_was(cli, release_env):
    script = "from gpu_watchdog.model.events.catalog import CATALOG as C\n"
    script += "for m in C.values(): print(m.__module__, m.__name__, m.type, *m.model_fields)"
    lines = subprocess.check_output([sys.executable, "-c", script], env=release_env, text=True).splitlines()
    assert len(lines) > 60
    for module, name, event_type, *fields in map(str.split, lines):
        model = getattr(import_module(module), name)
        assert (model.type, set(fields) - set(model.model_fields)) == (event_type, set())
