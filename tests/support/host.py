"""A stand-in for a machine's sys/, proc/ and kernel log, laid out as the kernel lays them out."""

import os
import shutil
import uuid

import pytest

from gpu_watchdog.probes.kernel_log.parser import Parser

NVIDIA, AMD = 0x10DE, 0x1002


def xid(code, pci="0000:3b:00.0", detail="Ch 00000008", pid=None, name="python3"):
    """The driver's message for an Xid."""
    who = f"pid={pid}, name={name}, " if pid else ""
    return f"NVRM: Xid (PCI:{pci.partition('.')[0]}): {code}, {who}{detail}"


def parse(line):
    """The record of a line that is read on its own."""
    return Parser().feed(line)


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


class Host:
    """Give the agent `root` as its host_root and `kernel_log` as its kernel_log."""

    def __init__(self, root):
        self.root = root
        self.kernel_log = root / "var/log/kern.log"
        self._bus = root / "sys/bus/pci/devices"
        self._bus.mkdir(parents=True)
        write(root, {"var/log/kern.log": b""})
        self.reboot(uptime=86_400)

    def reboot(self, uptime=0):
        self.boot_id = str(uuid.uuid4())
        write(self.root / "proc", {"sys/kernel/random/boot_id": self.boot_id, "uptime": f"{uptime:.2f} 0.00"})
        self.log("Linux version 6.8.0")

    def log(self, *messages, tag="kernel"):
        with self.kernel_log.open("a") as file:
            file.writelines(f"Mar  4 02:17:55 gpu-07 {tag}: {message}\n" for message in messages)

    def add_device(self, pci, vendor=NVIDIA, device=0x2330, kind=0x0302, *, driver=None, under=None, width=16):
        """A PCI device of class `kind`, below the bridge at the address `under`. Returns its folder."""
        path = (self.device(under) if under else self.root / "sys/devices/pci0000:00") / pci
        ids = {"vendor": f"0x{vendor:04x}", "device": f"0x{device:04x}", "class": f"0x{kind:04x}00"}
        config = vendor.to_bytes(2, "little") + device.to_bytes(2, "little") + bytes(60)
        write(path, ids | {"config": config, "current_link_width": width, "max_link_width": width})
        (self._bus / pci).symlink_to(os.path.relpath(path, self._bus))
        self.bind(pci, driver)
        return path

    def bind(self, pci, driver):
        """Bind a driver anew, or with None unbind it. sysfs does not give a new link an old one's inode."""
        if (link := self.device(pci) / "driver").is_symlink():
            link.rename(self.root / f"unbound-{uuid.uuid4()}")
        if driver == "nvidia":
            self.restart(pci)
        if driver:
            link.symlink_to(os.path.relpath(self.root / "sys/bus/pci/drivers" / driver, link.parent))

    def restart(self, pci):
        """NVIDIA's driver stops a GPU and starts it again, as in a reset, and so asks for its interrupts anew."""
        if (folder := self.device(pci) / "msi_irqs").exists():
            folder.rename(self.root / f"freed-{uuid.uuid4()}")
        folder.mkdir()

    def add_bridge(self, pci, vendor=0x8086, **options):
        return self.add_device(pci, vendor, 0x1234, 0x0604, **options)

    def add_nvidia(self, pci, **options):
        return self.add_device(pci, **{"driver": "nvidia"} | options)

    def add_amd(self, pci, unique_id=None, **options):
        """A healthy MI300X, which has no edge sensor."""
        path = self.add_device(pci, AMD, 0x74A1, 0x1200, **{"driver": "amdgpu"} | options)
        files = {
            "unique_id": unique_id or uuid.uuid5(uuid.NAMESPACE_OID, pci).hex[:16],
            "product_name": "AMD Instinct MI300X",
            "mem_info_vram_total": 192 * 2**30,
            "mem_info_vram_used": 2**28,
            "gpu_busy_percent": 0,
            "ras/umc_err_count": "ue: 0\nce: 0\nde: 0",
        }
        for number, label, limit in ((2, "junction", 100), (3, "mem", 105)):
            sensor = {"label": label, "input": 40_000, "crit": limit * 1000, "emergency": (limit + 10) * 1000}
            files |= {f"hwmon/hwmon4/temp{number}_{name}": value for name, value in sensor.items()}
        write(path, files | {"hwmon/hwmon4/freq1_input": 132_000_000, "hwmon/hwmon4/power1_input": 138_000_000})
        return path

    def device(self, pci):
        return (self._bus / pci).resolve()

    def set(self, pci, files):
        """Write a device's files, such as {"current_link_width": 8}."""
        write(self.device(pci), files)

    def drop(self, pci):
        """The device falls off the bus: the kernel still lists it, but it reads as all ones."""
        self.set(pci, {"config": b"\xff" * 64, "current_link_width": 63})

    def restore(self, pci):
        ids = (int((self.device(pci) / name).read_text(), 16).to_bytes(2, "little") for name in ("vendor", "device"))
        self.set(pci, {"config": b"".join(ids) + bytes(60), "current_link_width": 16})

    def remove(self, pci):
        path = self.device(pci)
        (self._bus / pci).unlink()
        shutil.rmtree(path)

    def add_process(self, pid, name="python3", uid=0, cgroup="0::/user.slice"):
        status = f"Name:\t{name}\nPid:\t{pid}\nUid:\t{uid}\t{uid}\t{uid}\t{uid}"
        write(self.root / "proc" / str(pid), {"comm": name, "status": status, "cgroup": cgroup})

    def add_user(self, name, uid):
        (self.root / "etc").mkdir(exist_ok=True)
        with (self.root / "etc/passwd").open("a") as file:
            file.write(f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n")


class KmsgPipe:
    """A named pipe that carries records in the format of /dev/kmsg. It holds 64 KiB, and replays nothing."""

    def __init__(self, path):
        self.path = path
        self.sequence = 0
        os.mkfifo(path)
        self._descriptor = os.open(path, os.O_RDWR)

    def log(self, *messages, priority=4):
        for message in messages:
            os.write(self._descriptor, f"{priority},{self.sequence},{self.sequence * 1000},-;{message}\n".encode())
            self.sequence += 1

    def close(self):
        os.close(self._descriptor)


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "host")


@pytest.fixture
def kmsg(tmp_path):
    pipe = KmsgPipe(tmp_path / "kmsg")
    yield pipe
    pipe.close()
