"""A fake libcuda.so.1, whose GPUs hold a little real memory.

cuda.follow(fake_nvml)                       # after the GPUs are added
cli.start("agent", config=..., env=cuda.env)
cuda.script(gpu, stuck_at=70_000)            # any name from HEALTHY; it applies to the next process
cuda.script(gpu, fails_in="cuMemcpyDtoH_v2", result=ECC_UNCORRECTABLE)
cuda.mend(gpu)
"""

import os
import shutil
import subprocess
from importlib.metadata import files

import pytest

from support.nvml import GIB
from support.parts import ROOT, missing, program

HANG, CRASH = -1, -2
OUT_OF_MEMORY, ECC_UNCORRECTABLE, NVLINK_UNCORRECTABLE = 2, 214, 220
# In the order of `struct gpu`, which explains them.
HEALTHY = {"total": 79 * GIB, "free": 2**21, "to_gpu": 55, "from_gpu": 52, "to_peer": 370}
HEALTHY |= {"stuck_at": -1, "stuck_to": 1, "wraps_at": 2**40, "garbles_peers": 0, "integrated": 0}
HEALTHY |= {"fails_in": "-", "result": 0, "link": "-"}


class FakeCuda:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "cuda"
        self._nvml, self._scripts = None, {}
        self.set(0)

    @property
    def env(self):
        """For a process that uses this library and the NVML that it follows."""
        nvml = self._nvml.env if self._nvml else {}
        libraries = os.pathsep.join(filter(None, (nvml.get("LD_LIBRARY_PATH"), str(self.folder))))
        return nvml | {"FAKE_CUDA": str(self.file), "LD_LIBRARY_PATH": libraries}

    def set(self, result, *addresses):
        """The result of cuInit, and the GPUs that CUDA has."""
        self._result, self._addresses = result, addresses
        uuids = {gpu.pci: gpu.uuid for gpu in self._nvml.gpus} if self._nvml else {}
        gpus = (
            [pci.upper(), uuids.get(pci, "-"), *(HEALTHY | self._scripts.get(pci, {})).values()] for pci in addresses
        )
        draft = self.file.with_suffix(".new")
        draft.write_text("\n".join([str(result), *(" ".join(map(str, gpu)) for gpu in gpus)]))
        draft.replace(self.file)

    def follow(self, nvml):
        """Have the GPUs that the fake NVML has now. Call it again after adding or replacing one."""
        self._nvml = nvml
        self.set(0, *(gpu.pci for gpu in nvml.gpus))

    def script(self, gpu, **values):
        assert values.keys() <= HEALTHY.keys()
        self._scripts.setdefault(gpu.pci, {}).update(values)
        self.set(self._result, *self._addresses)

    def mend(self, gpu):
        self.script(gpu, **HEALTHY)

    def only_list(self):
        """Become a library with no function that could create a context."""
        build(self.folder, "-DONLY_LISTS")

    @property
    def starts(self):
        """The process behind each cuInit."""
        return self._words(".log")

    @property
    def contexts(self):
        """The address of the GPU of each context that was ever created."""
        return [pci.lower() for pci in self._words(".contexts")[1::2]]

    def _words(self, suffix):
        log = self.file.with_suffix(suffix)
        return log.read_text().split() if log.exists() else []


def build(folder, *flags):
    headers = [file.locate() for file in files("nvidia-cuda-runtime") or () if file.name == "cuda.h"]
    header = headers[0] if headers else missing("cuda.h is not installed")
    options = ["-shared", "-fPIC", "-Wall", f"-I{header.parent}", *flags, ROOT / "tests/support/fake_cuda.c"]
    subprocess.run([program("cc"), *options, "-o", folder / "libcuda.so.1"], check=True)
    return folder / "libcuda.so.1"


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def cuda(tmp_path, monkeypatch, cuda_library):
    shutil.copy(cuda_library, tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("FAKE_CUDA", str(tmp_path / "cuda"))
    return FakeCuda(tmp_path)
