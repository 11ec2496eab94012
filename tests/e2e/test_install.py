"""The demo: from the checkout on a real server, and as users install it."""

import os
import subprocess
import sys

import nats
import pytest

from support.parts import ROOT, missing, program

STORY = [
    "SIMULATED",
    "sku.seen",
    "device.lost",
    "node.cordoned",
    "notification",
    "node.released",
    "temperature.crossed",
    "ecc.errors",
    "remediation.started",
    "device.reset",
    "remediation.completed",
    "Resolved: uncorrected-ecc",
]


def assert_the_whole_story(done):
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(STORY, key=done.stdout.index) == STORY


async def test_the_demo_on_a_real_server_keeps_to_its_own_prefix_and_cleans_up(cli, nats_server):
    client = await nats.connect(nats_server.url)
    real, everything = await client.subscribe("gpuwatchdog.>"), await client.subscribe("*.events.>")
    await client.flush()
    assert_the_whole_story(cli.run("demo", "--bus", nats_server.url))
    await client.flush()
    assert (real.pending_msgs, everything.pending_msgs > 4, await client.jsm().streams_info()) == (0, True, [])
    await client.close()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_beside_the_other_watchdog(tmp_path, source):
    def run(*argv, check=True):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done

    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(program("git"), "clone", "--quiet", ROOT, "source")
        run(sys.executable, "-m", "build", "--outdir", "dist", "source")
        [package] = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", "watchdog", package)
    assert_the_whole_story(run("venv/bin/gpu-watchdog", "demo", check=False))
    assert "site-packages" in run("venv/bin/python", "-c", "import watchdog.observers as o; print(o.__file__)").stdout
