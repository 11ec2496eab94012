"""The guest's GPU: the fake driver in /run/nvml, healthy at each boot. A word written to `faults` there breaks it."""

import os
from pathlib import Path

from support.nvml import FakeNvml

folder = Path("/run/nvml")
nvml = FakeNvml(folder, None)
gpu = nvml.add("h100", uuid="GPU-5b1f0c1e-6d0a-4c57-9d43-1f6f3a0e7b21")
nvml.install_smi()
os.mkfifo(folder / "faults")
while True:
    match (folder / "faults").read_text().strip():
        case "ecc":
            gpu.ecc(uncorrected=1)
        case "lose":
            gpu.lose()
