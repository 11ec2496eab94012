"""Keeps every test from resetting a real GPU or stopping this machine, with a folder that is first on the PATH.

Its `nvidia-smi` is the fake driver's where $FAKE_NVML is set, and otherwise passes only queries on to the real one.
A program that is named by its whole path gets past it, so never write one into a test's settings.
"""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

REFUSED = ("reboot", "shutdown", "poweroff", "halt", "kexec", "telinit", "systemctl")
_REFUSE = """#!/bin/sh
refuse() {{
  echo "${{0##*/}} $*" >>{log}
  echo "${{0##*/}}: refused, since this is a test" >&2
  exit 4
}}
"""
_NVIDIA_SMI = """
[ -x "${FAKE_NVML:-/nonexistent}.smi" ] && exec "$FAKE_NVML.smi" "$@"
for word; do
  case $word in --query-gpu=* | --format=* | -L | -q | -x | --version) ;; *) refuse "$@" ;; esac
done
IFS=:
for folder in $PATH; do
  [ -x "$folder/nvidia-smi" ] && [ ! -e "$folder/refusals" ] && exec "$folder/nvidia-smi" "$@"
done
exit 127
"""


class Guard:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="gpu-watchdog-guard-"))
        self._log = self.folder / "refusals"
        self._log.touch()
        # Some tests run commands as another user.
        self.folder.chmod(0o755)
        self._log.chmod(0o622)
        for name, body in (dict.fromkeys(REFUSED, 'refuse "$@"\n') | {"nvidia-smi": _NVIDIA_SMI}).items():
            (self.folder / name).write_text(_REFUSE.format(log=shlex.quote(str(self._log))) + body)
            (self.folder / name).chmod(0o755)

    def take_refusals(self):
        if refusals := self._log.read_text().splitlines():
            self._log.write_text("")
        return refusals


_GUARD = pytest.StashKey[Guard]()


def pytest_configure(config):
    guard = config.stash[_GUARD] = Guard()
    config.add_cleanup(lambda: shutil.rmtree(guard.folder))
    os.environ["PATH"] = f"{guard.folder}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(autouse=True)
def guard(pytestconfig):
    yield (guard := pytestconfig.stash[_GUARD])
    if refusals := guard.take_refusals():
        pytest.fail(f"this would have acted on the real machine: {refusals}")
