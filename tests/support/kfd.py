"""A stand-in for /sys/class/kfd/kfd, with the files of the kernel's amdkfd/kfd_topology.c and kfd_process.c."""

import shutil

from support.host import write


class Kfd:
    def __init__(self, host):
        self.folder, self.ids, self._nodes = host.root / "sys/class/kfd/kfd", {}, 0
        (self.folder / "proc").mkdir(parents=True)
        self._add_node(0, 0, 0)  # The processor.

    def _add_node(self, gpu_id, location, domain):
        properties = (
            f"cpu_cores_count 0\ndevice_id 29857\nlocation_id {location}\ndomain {domain}\ndrm_render_minor 128"
        )
        write(self.folder / f"topology/nodes/{self._nodes}", {"gpu_id": gpu_id, "properties": properties})
        self._nodes += 1

    def add_gpu(self, pci, partitions=1):
        domain, bus, device = (int(part, 16) for part in pci.partition(".")[0].split(":"))
        for partition in range(partitions):
            self.ids[pci, partition] = gpu_id = 28_851 + 97 * self._nodes
            self._add_node(gpu_id, bus << 8 | device << 3 | partition, domain)

    def open(self, pid):
        """The process gets files for every GPU, before it uses any."""
        files = {f"{name}_{gpu_id}": 0 for gpu_id in self.ids.values() for name in ("vram", "sdma")}
        write(self.folder / f"proc/{pid}", files | {"pasid": 32_769})
        (self.folder / f"proc/{pid}/queues").mkdir()

    def allocate(self, pid, pci, size=2**30, partition=0):
        write(self.folder / f"proc/{pid}", {f"vram_{self.ids[pci, partition]}": size % 2**64})

    def add_queue(self, pid, pci, partition=0):
        queues = self.folder / f"proc/{pid}/queues"
        files = {"gpuid": str(self.ids[pci, partition]).encode(), "size": b"1048576", "type": b"0"}
        write(queues / str(len(list(queues.iterdir()))), files)

    def close(self, pid):
        shutil.rmtree(self.folder / f"proc/{pid}")

    def bar(self, pci):
        """A device cgroup bars the GPU: its files open, and fail on read."""
        for path in self.folder.glob("topology/nodes/*/gpu_id"):
            if int(path.read_text()) == self.ids[pci, 0]:
                path.unlink()
                path.mkdir()
