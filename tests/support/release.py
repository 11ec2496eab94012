"""The code of a release, out of the git history."""

import subprocess

import pytest

from support.parts import ROOT, missing, program

RELEASE = "cf6fb05"


def unpack(folder):
    """With the environment that it returns, `gpu-watchdog` runs the release's code."""
    archive = subprocess.run([program("git"), "archive", RELEASE, "watchdog", "rules"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"the git history lacks {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return {"PYTHONPATH": str(folder / "watchdog")}


@pytest.fixture(scope="session")
def release_env(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))
