"""with_bmc.py OUTPUT QEMU...: runs QEMU with a simulated BMC, whose fan does as the guest's output asks."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from support.bmc import Bmc

RPM = {"FAN2 stops": 0, "FAN2 turns": 9000}

output, argv = Path(sys.argv[1]), sys.argv[2:]
output.write_text("")
with tempfile.TemporaryDirectory() as folder, closing(Bmc(Path(folder))) as bmc:
    guest, done = subprocess.Popen([*argv, *bmc.qemu_options]), 0
    while guest.poll() is None:
        asked = [RPM[line] for line in output.read_text(errors="replace").splitlines() if line in RPM]
        for rpm in asked[done:]:
            bmc.fans[1].value(rpm)
        done = len(asked)
        time.sleep(1)
