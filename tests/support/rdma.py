"""A stand-in for an RDMA card, with the files and words of the kernel's drivers/infiniband/core/sysfs.c."""

import os
import shutil

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.probes.rdma import Rdma
from support.diffs import Watch, gpu
from support.host import write

MELLANOX = 0x15B3
NO_GID = ":".join(["0000"] * 8)
RATES = {400: "400 Gb/sec (4X NDR)", 200: "200 Gb/sec (2X NDR)", 100: "100 Gb/sec (4X EDR)", 25: "25 Gb/sec (1X EDR)"}
_COUNTERS = (
    "link_downed",
    "symbol_error",
    "link_error_recovery",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_rcv_data",
)


def _link(link, target):
    """A link in sysfs always ends in its target's name."""
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"{os.path.relpath(target.parent, link.parent)}/{target.name}")


class RdmaCard:
    """One PCI function with one port. With an `interface` it is RoCE, and otherwise InfiniBand."""

    def __init__(self, host, number, interface=None, rate=400, up=True, driver="mlx5_core", name=None):
        self.host, self.interface, self.rate = host, interface, rate
        self.name, self.pci = name or f"mlx5_{number}", f"0000:{0xA0 + number:02x}:00.0"
        self.card = host.add_device(self.pci, MELLANOX, 0x1021, 0x0200 if interface else 0x0207, driver=driver)
        self._entry = host.root / "sys/class/infiniband" / self.name
        self.port = self.card / "infiniband" / self.name / "ports/1"
        write(self.card, {f"infiniband_verbs/uverbs{number}/ibdev": self.name})
        self.set(link_layer="Ethernet" if interface else "InfiniBand", **{f"gids/{n}": NO_GID for n in range(16)})
        self.count(**dict.fromkeys(_COUNTERS, 0))
        if interface:
            self.net = self.card / "net" / interface
            write(self.net, {"carrier_down_count": 0, "statistics/rx_crc_errors": 0})
            _link(host.root / "sys/class/net" / interface, self.net)
            for index in (0, 1):
                self.gid(index, f"fe80:0000:0000:0000:0ac0:ebff:fe00:{number:04x}")
                self.gid(index + 2, f"0000:0000:0000:0000:0000:ffff:0a00:{number:04x}")
        (self.up if up else self.down)()
        _link(self.port.parents[1] / "device", self.card)
        self.show()

    def set(self, **files):
        """Each file changes at once, as in sysfs."""
        for name, content in files.items():
            write(self.port, {f"{name}.new": content})
            (self.port / f"{name}.new").replace(self.port / name)

    def count(self, **counters):
        self.set(**{f"counters/{name}": value for name, value in counters.items()})

    def gid(self, index, gid, interface=None):
        """None empties the entry, whose interface can then not be read."""
        self.set(**{f"gid_attrs/ndevs/{index}": interface or self.interface, f"gids/{index}": gid or NO_GID})
        if not gid:
            (self.port / f"gid_attrs/ndevs/{index}").unlink()

    def up(self, rate=None):
        self.set(rate=RATES[rate or self.rate], phys_state="5: LinkUp", state="4: ACTIVE")

    def down(self):
        """A port with no link still has a rate."""
        if self.interface:
            self.set(state="1: DOWN", phys_state="3: Disabled", rate="40 Gb/sec (4X QDR)")
        else:
            self.set(state="1: DOWN", phys_state="2: Polling", rate="10 Gb/sec (4X SDR)")

    def flap(self):
        """Between two readings."""
        self.count(link_downed=int((self.port / "counters/link_downed").read_text()) + 1)

    def hang(self, name):
        """Reading this file of the port blocks, until the function that is returned is called."""
        path, content = self.port / name, (self.port / name).read_bytes()
        os.mkfifo(self.port / "pipe")
        (self.port / "pipe").replace(path)

        def answer():
            pipe = os.open(path, os.O_RDWR)
            self.set(**{name: content})
            os.close(pipe)

        return answer

    def hide(self):
        """As when the port moves to another network namespace."""
        self._entry.unlink()

    def show(self):
        _link(self._entry, self.port.parents[1])

    def unregister(self):
        """The driver gives the card up, and stays bound to it."""
        self.hide()
        for name in ("infiniband", "infiniband_verbs"):
            shutil.rmtree(self.card / name)

    def remove(self):
        self.hide()
        if self.interface:
            (self.host.root / "sys/class/net" / self.interface).unlink()
        self.host.remove(self.pci)


def add_ports(host, count=8, **options):
    return [RdmaCard(host, number, **options) for number in range(count)]


def route_default(host, *interfaces):
    """The kernel's table, with a default route through each, the first preferred."""
    head = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"
    row = "{}\t00000000\t0100000A\t0003\t0\t0\t{}\t00000000\t0\t0\t0"
    rows = [row.format(name, n * 100) for n, name in enumerate(interfaces)]
    write(host.root, {"proc/1/net/route": "\n".join(line.ljust(127) for line in (head, *rows))})


class Fabric:
    """The real probe and the real signal on a stand-in's files, with a reading every five virtual seconds."""

    def __init__(self, host, **agent):
        self.host, self.watch = host, Watch(host_root=host.root, **agent)
        self._start()

    def _start(self):
        self.source = Rdma(Settings(agent=self.watch.settings), once=False)

    def restart(self, **agent):
        self.watch.restart(host_root=self.host.root, **agent)
        self._start()

    def reboot(self):
        self.watch.reboot()
        self._start()

    async def see(self, readings=2, **snapshot):
        events = []
        for _ in range(readings):
            topic = self.watch.diff.state.topics.get("ports")
            self.ports = await self.source.read([part.component for part in topic.parts.values()] if topic else [])
            self.watch.now += 4
            events += self.watch.see(gpu(), components={"ports": self.ports}, **snapshot)
        return events

    async def says(self, readings=2, **snapshot):
        return [f"{event.type}: {describe(event)}" for event in await self.see(readings, **snapshot)]

    @property
    def watched(self):
        return [port.component.name for port in self.ports if port.watched]
