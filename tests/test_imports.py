"""Most tests fork their commands from a process that has imported everything, and so would not see these mistakes."""

import json
import subprocess
import sys

import pytest

from gpu_watchdog.config import schedulers

pytestmark = pytest.mark.processes

CLIENTS = {"apprise", "httpx2", "lightkube", "slack_sdk"}
WITH_CLIENTS = ("slack", "webhook", "alertmanager", "apprise")


def imported_by(script):
    script += "\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize("module", ["signals.thermal", "model.events.health", "model.events.catalog", "api"])
def test_a_module_can_be_the_first_to_be_imported(module):
    assert f"gpu_watchdog.{module}" in imported_by(f"import gpu_watchdog.{module}")


def test_an_agent_that_shares_the_engines_settings_loads_none_of_their_clients():
    url = "http://127.0.0.1:9/"
    given = {kind: {"kind": kind, "webhook_url" if kind == "slack" else "url": url} for kind in WITH_CLIENTS}
    given["pagerduty"] = {"kind": "pagerduty", "routing_key": "key", "api_url": url}
    script = (
        "import gpu_watchdog.cli.app, gpu_watchdog.agent.service\nfrom gpu_watchdog.config.settings import Settings\n"
    )
    assert not any(".receivers.slack" in name or ".schedulers.slurm" in name for name in imported_by(script))
    for kind in schedulers.KINDS:
        script += f"Settings(engine={json.dumps({'receivers': given, 'scheduler': {'kind': kind}})})\n"
    assert not CLIENTS & imported_by(script)


def test_watching_its_node_costs_an_agent_no_client():
    assert not CLIENTS & imported_by("import gpu_watchdog.agent.service, gpu_watchdog.probes.kubernetes.node_watch")


@pytest.mark.parametrize("command", ["status", "explain", "gpus"])
def test_a_question_loads_neither_the_logger_nor_the_rule_language(command):
    loaded = imported_by(f"import gpu_watchdog.cli.app, gpu_watchdog.cli.{command}, gpu_watchdog.bus.jetstream")
    assert not {"structlog", "rich", "jinja2", "cel_expr_python", *CLIENTS} & loaded
