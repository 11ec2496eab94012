"""Reads the RDMA ports in /sys/class/infiniband.

Most of these files are commands to a card's firmware, which can be slow or never return. So they are read in a thread,
the ports' states before their counters, and a read that is stuck holds up no other for more than one reading.
"""

import asyncio
import errno
import io
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.model.snapshot import Component
from gpu_watchdog.model.text import one_line
from gpu_watchdog.probes import pci
from gpu_watchdog.probes.sysfs import list_folder, read_bytes, read_link, read_number, read_text
from gpu_watchdog.process import in_background
from gpu_watchdog.signals.ports import (
    KIND,
    LOCAL_GID,
    NO_ANSWER,
    NO_GID,
    REASONS,
    ROUTABLE_GID,
    Port,
    PortError,
    Reason,
)

_WAIT, _WAIT_ONCE = 1.0, 2.5
_ERRORS_EVERY = 6
_ERRORS: dict[PortError, str] = {
    "symbol": "symbol_error",
    "recovery": "link_error_recovery",
    "receive": "port_rcv_errors",
    "integrity": "local_link_integrity_errors",
    "overrun": "excessive_buffer_overrun_errors",
}
# What a driver answers for a card whose firmware has stopped.
_BROKEN = (errno.EIO, errno.ENXIO, errno.ENOLINK, errno.ETIMEDOUT)
# With more, the card is a switch for its virtual functions, and only the first port leads out of the node.
_MOST_PORTS = 4
_GIDS = 16
_PCI = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_DEFAULT_ROUTE = re.compile(r"^(\S+)\s+0{8}\s+\S+\s+\S+\s+\S+\s+\S+\s+(\d{1,10})\s+0{8}\s", re.MULTILINE)

Fields = dict[str, Any]


class _Place(NamedTuple):
    component: Component
    folder: str
    card: str


class _Seen(NamedTuple):
    working: bool
    downs: int | None
    flaps: int


class Rdma:
    every = 5

    def __init__(self, settings: Settings, once: bool) -> None:
        self._root, self._once = settings.agent.host_root, once
        self._ports = f"{self._root}/sys/class/infiniband"
        self._readings, self._with_traffic = 0, False
        self._results: dict[str, Fields] = {}
        self._busy: set[str] = set()
        self._seen: dict[str, _Seen] = {}
        self._errors: dict[str, dict[PortError, int]] = {}
        self._management: set[str] = set()
        """Remembered, since the default route goes when its port does."""
        self._nvswitch: dict[str, bool] = {}

    async def read(self, watched: Sequence[Component]) -> list[Port]:
        # Old traffic only hints at a port's use, and an agent's history knows better.
        places, self._with_traffic = self._list(), self._once and not watched
        if places:
            with_errors, self._readings = self._readings % _ERRORS_EVERY == 0, self._readings + 1
            # A single reading has no second chance to get past a card that hangs.
            groups = [[place] for place in places] if self._once else [places]
            reading = [in_background(partial(self._read_all, each, with_errors)) for each in groups]
            await asyncio.wait(reading, timeout=_WAIT_ONCE if self._once else _WAIT)
        listed = {place.component.slot for place in places}
        return [*map(self._port, places), *(self._absent(each) for each in watched if each.slot not in listed)]

    def _list(self) -> list[_Place]:
        """Nothing here asks a card."""
        places = []
        for name in list_folder(self._ports):
            card = f"{self._ports}/{name}/device"
            address = read_link(card) or ""
            # Virtual and scalable functions come and go with pods.
            if os.path.lexists(f"{card}/physfn") or ".sf." in address:
                continue
            numbers = list_folder(f"{self._ports}/{name}/ports")
            for number in numbers if len(numbers) <= _MOST_PORTS else ["1"]:
                words = one_line(f"{name}/{number}", 100)
                component = Component(kind=KIND, name=words, pci=address if _PCI.fullmatch(address) else None)
                places.append(_Place(component, f"{self._ports}/{name}/ports/{number}", card))
        return places

    def _read_all(self, places: list[_Place], with_errors: bool) -> None:
        routed = self._routed_interfaces()
        for place in places:
            self._try(f"state {place.folder}", partial(self._state, place, routed))
        for place in places:
            self._try(f"counters {place.folder}", partial(self._counters, place, with_errors))

    def _try(self, key: str, read: Callable[[], Fields]) -> None:
        if key not in self._busy:
            self._busy.add(key)
            try:
                self._results[key] = read()
            finally:
                self._busy.discard(key)

    def _routed_interfaces(self) -> set[str]:
        """The one with the preferred default route, and those below it in a bond, a bridge or a VLAN."""
        table = read_bytes(self._root / "proc/1/net/route") or read_bytes(self._root / "proc/net/route") or b""
        routes = [(int(metric), name) for name, metric in _DEFAULT_ROUTE.findall(table.decode(errors="replace"))]
        found, names = set(), [min(routes)[1]] if routes else []
        while names:
            found.add(name := names.pop())
            lower = (each for each in list_folder(f"{self._root}/sys/class/net/{name}") if each.startswith("lower_"))
            names += {each.removeprefix("lower_") for each in lower} - found
        return found

    def _state(self, place: _Place, routed: set[str]) -> Fields:
        layer, interface = read_text(f"{place.folder}/link_layer"), self._interface(place)
        fields: Fields = {"link_layer": layer and one_line(layer, 20)}
        link, slot = self._link(place, interface), place.component.slot
        if layer == "Ethernet":
            if interface in routed:
                self._management.add(slot)
            elif routed and link["working"]:
                self._management.discard(slot)
            # The folder stays, empty, while a pod has the interface.
            in_pod = os.access(f"{place.card}/net", os.F_OK) and not list_folder(f"{place.card}/net")
            fields |= {"lent": in_pod, "management": slot in self._management}
        else:
            if slot not in self._nvswitch:
                # From HGX B200 on, a bridge on the GPUs' board manages the NVSwitches, and shows as InfiniBand ports.
                self._nvswitch[slot] = b"SW_MNG" in (read_bytes(f"{place.card}/vpd", 1024) or b"")
            fields["management"] = self._nvswitch[slot]
        if link["working"]:
            rate = re.match(r"\d{1,6}(\.\d)?(?= Gb)", read_text(f"{place.folder}/rate") or "")
            figures = {"rate": (rate and float(rate[0])) or None, "pcie_width": pci.link_width(place.card)}
            figures["gid"] = self._gid(place) if layer == "Ethernet" else None
            # A port that has just gone down gives a made-up rate.
            link = self._link(place, interface)
            fields |= figures if link["working"] else {}
        return fields | link

    def _link(self, place: _Place, interface: str | None) -> Fields:
        try:
            with io.FileIO(f"{place.folder}/state") as file:
                state = file.read(2)
        except OSError as error:
            return _down("no_answer") if error.errno in _BROKEN else {"working": None}
        if state in (b"2:", b"3:"):
            return _down("no_subnet_manager")
        if state == b"1:":
            return _down("disabled" if read_bytes(f"{place.folder}/phys_state", 2) == b"3:" else "no_link")
        # EFA's driver calls its port active whatever happens.
        is_efa = interface and read_link(f"{place.card}/driver") == "efa"
        if is_efa and read_number(f"{self._root}/sys/class/net/{interface}/carrier") == 0:
            return _down("no_link")
        return {"working": True if state in (b"4:", b"5:") else None}

    def _interface(self, place: _Place) -> str | None:
        """The port's own network interface. On a bond, that is the bond."""
        return read_text(f"{place.folder}/gid_attrs/ndevs/0") or next(iter(list_folder(f"{place.card}/net")), None)

    def _gid(self, place: _Place) -> int | None:
        """The best of its GIDs, leaving out those of pods' interfaces."""
        best = None
        for index in range(_GIDS):
            if (gid := read_text(f"{place.folder}/gids/{index}")) is None:
                continue
            best = best or NO_GID
            # An empty entry is all zeros, or only a link-local prefix.
            if not gid.removeprefix("fe80").strip("0:"):
                continue
            interface = read_text(f"{place.folder}/gid_attrs/ndevs/{index}")
            if not interface or os.path.lexists(f"{self._root}/sys/class/net/{interface}"):
                if not gid.startswith("fe80"):
                    return ROUTABLE_GID
                best = LOCAL_GID
        return best

    def _counters(self, place: _Place, with_errors: bool) -> Fields:
        # Not an interface's `carrier_down_count`: a driver raises that whenever it applies a new setting.
        fields: Fields = {"downs": read_number(f"{place.folder}/counters/link_downed")}
        if with_errors:
            paths = {kind: f"{place.folder}/counters/{name}" for kind, name in _ERRORS.items()}
            if read_text(f"{place.folder}/link_layer") == "Ethernet":
                paths["crc"] = f"{self._root}/sys/class/net/{self._interface(place)}/statistics/rx_crc_errors"
            fields["errors"] = {kind: count for kind, path in paths.items() if (count := read_number(path)) is not None}
        if self._with_traffic:
            fields["has_received"] = bool(read_number(f"{place.folder}/counters/port_rcv_data"))
        return fields

    def _port(self, place: _Place) -> Port:
        slot = place.component.slot
        fields = self._results.pop(f"state {place.folder}", {}) | self._results.pop(f"counters {place.folder}", {})
        if fields.get("lent"):
            self._seen.pop(slot, None)
        fields["flaps"] = self._flaps(slot, fields.get("working"), fields.pop("downs", None))
        fields["errors"] = self._errors[slot] = fields.get("errors") or self._errors.get(slot, {})
        return _described(place.component, fields)

    def _flaps(self, slot: str, working: bool | None, downs: int | None) -> int:
        """The counter shows a flap between two readings. The states show one where it is full, at 255, or missing."""
        last = self._seen.get(slot)
        if last is None:
            if working:
                self._seen[slot] = _Seen(True, downs, 0)
            return 0
        if working and last.working and downs is not None:
            last = _Seen(True, downs, last.flaps + (0 if last.downs is None else max(downs - last.downs, 0)))
        elif working and not last.working:
            last = _Seen(True, downs, last.flaps + 1)
        elif working is False:
            last = last._replace(working=False)
        self._seen[slot] = last
        return last.flaps

    def _absent(self, component: Component) -> Port:
        card = f"{self._root}/sys/bus/pci/devices/{component.pci}"
        # The first is there while the port is in a pod's network namespace; a bond shows only its first card's.
        is_elsewhere = component.pci and (
            list_folder(f"{card}/infiniband_verbs")
            or any(os.path.lexists(f"{card}/net/{each}/bonding_slave") for each in list_folder(f"{card}/net"))
            or pci.passes_through(read_link(f"{card}/driver"))
        )
        fields: Fields = {"lent": True} if is_elsewhere else {}
        if not is_elsewhere and os.access(self._root / "sys/bus", os.F_OK):
            fields = _down("card_lost")
        return _described(component, fields | {"flaps": self._flaps(component.slot, fields.get("working"), None)})


def _down(reason: Reason) -> Fields:
    return {"working": False, "reason": reason}


def _described(component: Component, fields: Fields) -> Port:
    port = Port(component=component, state="", **fields)
    if port.lent:
        port.working, port.reason, port.state = None, None, "in other use"
    elif port.reason:
        port.state = f"down: {REASONS[port.reason]}"
    elif port.working:
        figures = (port.rate and f"{port.rate:g} Gb/s", port.link_layer, port.pcie_width and f"PCIe x{port.pcie_width}")
        port.state = ", ".join(["up", *(str(each) for each in figures if each and each != "Unknown")])
    else:
        port.state = NO_ANSWER
    return port
