"""RDMA ports (InfiniBand, RoCE and EFA), against what each has shown. One that has never been up raises nothing."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from gpu_watchdog.model.events.base import Blame, EventData, Levels, Priority, Sign
from gpu_watchdog.model.snapshot import ComponentReading, Owner
from gpu_watchdog.model.text import plural
from gpu_watchdog.signals.base import ErrorCount, Metric, PartPoll, Signal, TopicPoll
from gpu_watchdog.signals.sharing import MAX_OWNERS

KIND = "port"
NO_ANSWER = "no answer"
SHORTFALL = "port/count"
NO_GID, LOCAL_GID, ROUTABLE_GID = range(3)
_READINGS = 2
"""In a row, to raise a condition."""

Reason = Literal["no_link", "disabled", "no_subnet_manager", "no_answer", "card_lost", "missing"]
Figure = Literal["rate", "pcie_width", "gid"]
PortError = Literal["symbol", "recovery", "receive", "integrity", "overrun", "crc"]

REASONS: dict[Reason, str] = {
    "no_link": "it has no link",
    "disabled": "it is disabled, or has no link",
    "no_subnet_manager": "no subnet manager has made it active",
    "no_answer": "its card does not answer",
    "card_lost": "its card is gone",
}
_CABLE = "Check the cable, its transceivers and the switch's port."
_CARD = "Reboot the node. If the card is still missing, reseat or replace it."
_ADVICE: dict[Reason, str] = {
    "no_subnet_manager": "Check the subnet manager, with sminfo.",
    "no_answer": _CARD,
    "card_lost": _CARD,
    "missing": "See the ports with gpu-watchdog check, and compare them with agent.expected.ports.",
}


class Port(ComponentReading):
    reason: Reason | None = Field(None, description="Why it is down")
    link_layer: str | None = None
    rate: float | None = Field(None, description="In Gb/s")
    pcie_width: int | None = None
    gid: int | None = Field(None, description="Of a RoCE port: 0 for none, 1 if only link-local, 2 if routable")
    flaps: int = Field(0, description="How often it has gone down and come back since the agent started")
    errors: dict[PortError, int] = Field(default_factory=dict)
    has_received: bool = Field(False, description="It has had traffic. Read only for one poll with no history")
    management: bool = Field(False, description="It has the default route, or manages the NVSwitches")
    lent: bool = Field(False, description="It belongs to a pod, a guest or a bond")


class PortDown(EventData):
    """An RDMA port that has been up is down or gone, or a node has fewer than `agent.expected.ports` says."""

    type = "port.down"
    cleared_by = ("port.restored",)
    priority = Priority.VITAL
    reason: Reason
    expected: int | None = Field(None, description="Set instead of `component` when it is not known which is absent")
    found: int | None = None

    def summary(self) -> str:
        if self.expected is not None:
            return f"has {self.found} of its {self.expected} RDMA ports up"
        return f"is down: {REASONS.get(self.reason, self.reason)}"

    def next_step(self) -> str:
        return _ADVICE.get(self.reason, _CABLE)

    def sign(self) -> Sign:
        return Sign(KIND, "symptom", "reboot" if self.next_step() == _CARD else "inspect")

    def may_be_shared(self) -> bool:
        return self.reason in ("no_link", "disabled", "no_subnet_manager")

    def blame(self) -> Blame:
        return "network"

    def disproved_by(self, levels: Levels) -> bool:
        return sum(each.startswith(f"{KIND} ") for each in levels.components or ()) >= (self.expected or 0)


class PortDegraded(EventData):
    """An RDMA port is up, but has a lower rate or fewer PCIe lanes than it has had, or has lost its RoCE GID."""

    type = "port.degraded"
    cleared_by = ("port.restored",)
    shows = Sign("degraded port", "symptom", "inspect")
    kind: Figure
    value: int | float = Field(description="Gb/s, or lanes; for a GID, 1 if a link-local one is left, and otherwise 0")
    usual: int | float = Field(description="The highest that it has been")

    def summary(self) -> str:
        if self.kind == "rate":
            return f"runs at {self.value:g} Gb/s instead of {self.usual:g}"
        if self.kind == "pcie_width":
            return f"has a narrow PCIe link: x{self.value:g} instead of x{self.usual:g}"
        return "has lost its RoCE GID"

    def next_step(self) -> str:
        return {
            "pcie_width": "Reboot the node. If the link stays narrow, reseat the network card and its riser.",
            "gid": "Check the IP address of the port's network interface.",
        }.get(self.kind, _CABLE)

    def blame(self) -> Blame:
        return "network" if self.kind == "gid" else "slowness"


class PortRestored(EventData):
    """An RDMA port is up again or no longer degraded, or the node no longer needs it."""

    type = "port.restored"
    ends_when = "the port works as it did"
    kind: Figure | None = Field(None, description="Set if it ends `port.degraded`")
    retired: bool = Field(False, description="It is replaced or lent, or `agent.expected.ports` accepts it")

    def summary(self) -> str:
        if self.retired:
            return "is no longer expected"
        if not self.component:
            return "has all its RDMA ports up"
        words = {"rate": "its usual rate", "pcie_width": "its usual PCIe width", "gid": "its RoCE GID"}
        return f"has {words[self.kind]} again" if self.kind else "is up again"


class PortFlapped(ErrorCount):
    """An RDMA port went down and came back."""

    type = "port.flapped"
    shows = Sign(KIND, "symptom", "inspect")
    advises = _CABLE

    def summary(self) -> str:
        return "went down and came back" + (f" {self.delta:,} times" if self.delta > 1 else "")

    def may_be_shared(self) -> bool:
        return True

    def blame(self) -> Blame:
        return "network"


class PortErrors(ErrorCount):
    """An RDMA port counted new errors on its link."""

    type = "port.errors"
    shows = Sign("port errors", "symptom")
    priority = Priority.ROUTINE
    advises = "If the rate stays high, clean or replace the cable and its transceivers."
    kind: PortError

    def summary(self) -> str:
        return f"had {plural(self.delta, f'{self.kind} error')} ({self.total:,} in all)"


def ports(poll: TopicPoll) -> Iterator[EventData]:
    parts, expected = poll.topic.parts, poll.settings.expected.ports
    is_new = expected != poll.topic.expected
    for known in list(parts.values()) if is_new and expected == 0 else ():
        yield from _retire(poll, poll.watch(known.component))
    fabric = _of_the_fabric(poll)
    up = [port for port in fabric if port.working]
    # The operator has just accepted that no more than these are up.
    accepted = is_new and expected in (0, len(up))
    for port in poll.readings:
        part = parts.get(slot := port.component.slot)
        is_ours = any(port is each for each in fabric)
        if part and not is_ours and not _open(poll.watch(port.component)):
            del parts[slot]
        elif port.lent:
            yield from _lend(poll.watch(port.component)) if is_ours else ()
        elif part and port.working is False and (accepted or _is_replaced(part.best, up)):
            yield from _retire(poll, poll.watch(port.component))
        elif part and not part.best and not port.working and is_new:
            # Only the former setting called for it.
            yield from _retire(poll, poll.watch(port.component))
        elif part and "lent" in part.best and port.reason == "disabled":
            pass  # A pod gives an interface back switched off.
        elif part or (is_ours and port.working):
            yield from _judge(poll.watch(port.component), port, up)
    if accepted or not poll.snapshot.booting:
        poll.topic.expected = expected
        yield from _never_seen_up(poll, fabric, up)


def _of_the_fabric(poll: TopicPoll) -> list[Port]:
    """The fabric has the rate that carries the most in all. A slower Ethernet port is for management or storage."""
    ours, carried = [], Counter[float]()
    for port in (port for port in poll.readings if not port.management):
        part = poll.topic.parts.get(port.component.slot)
        rate = max(port.rate or 0, part.best.get("rate", 0) if part else 0)
        ours.append((port, rate))
        carried[rate] += 1
    usual = max(carried, key=lambda rate: (rate * carried[rate], rate), default=0)
    return [port for port, rate in ours if port.link_layer != "Ethernet" or not 0 < rate < usual]


def _lend(poll: PartPoll) -> Iterator[EventData]:
    """It still counts as the node's, but cannot be judged."""
    poll.slot.best["lent"] = 1
    poll.slot.doubts.clear()
    yield from (PortRestored(**poll.about(key), retired=True) for key in _open(poll))


def _is_replaced(best: dict[str, float], up: list[Port]) -> bool:
    """Whether as many fast ports are up without it as ever were with it: a cable or a card has moved."""
    return "peers" in best and _as_fast(up, best.get("rate", 0)) >= best["peers"]


def _as_fast(up: list[Port], rate: float) -> int:
    return sum((port.rate or 0) >= rate for port in up)


def _open(poll: PartPoll) -> list[str]:
    return [key for key in poll.state.conditions if key.startswith(poll.key(""))]


def _retire(topic: TopicPoll, poll: PartPoll) -> Iterator[EventData]:
    yield from (PortRestored(**poll.about(key), retired=True) for key in _open(poll))
    del topic.topic.parts[poll.slot.component.slot]


def _judge(poll: PartPoll, port: Port, up: list[Port]) -> Iterator[EventData]:
    # Links train for minutes after a boot.
    training, key = poll.snapshot.booting, poll.key("down")
    if (port.working or (port.reason and not training)) and poll.flips(key, not port.working, _READINGS):
        if port.reason:
            yield PortDown(**poll.about(key), reason=port.reason, owners=_owners(poll))
        else:
            yield PortRestored(**poll.about(key))
    if (rise := poll.rise("flaps", port.flaps)) and not training:
        yield PortFlapped(**poll.about(), **rise, owners=_owners(poll))
    for kind, count in port.errors.items():
        if (rise := poll.rise(kind, count)) and port.working and not training:
            yield PortErrors(**poll.about(), **rise, kind=kind)
    if port.working:
        poll.slot.best.pop("lent", None)
        yield from _against_itself(poll, port)
        best = poll.slot.best
        best["peers"] = max(best.get("peers", 1), sum(not each.rate or each.rate >= best.get("rate", 0) for each in up))


def _against_itself(poll: PartPoll, port: Port) -> Iterator[EventData]:
    figures: dict[Figure, float | None] = {"rate": port.rate, "pcie_width": port.pcie_width, "gid": port.gid}
    for kind, value in figures.items():
        if value is None:
            continue
        usual = poll.slot.best[kind] = max(poll.slot.best.get(kind, 0), value)
        key, is_low = poll.key(kind), value < usual
        if not (is_low and poll.snapshot.booting) and poll.flips(key, is_low, _READINGS):
            if is_low:
                yield PortDegraded(**poll.about(key), kind=kind, value=value, usual=usual, owners=_owners(poll))
            else:
                yield PortRestored(**poll.about(key), kind=kind)


def _never_seen_up(poll: TopicPoll, fabric: list[Port], up: list[Port]) -> Iterator[EventData]:
    """Ports that should be up by `agent.expected.ports`, or by their counters if there is no history to go by."""
    parts, node, expected = poll.topic.parts, poll.settings.node, poll.settings.expected.ports or 0
    others = [port for port in fabric if port.component.slot not in parts]
    layers = {port.link_layer for port in up}
    down = [port for port in others if port.working is False and (port.link_layer in layers or not up)]
    unread = sum(port.working is None for port in others)
    if len(down) != expected - len(parts) - unread:
        down = [port for port in down if port.has_received and expected == 0]
    for port in down:
        yield from _judge(poll.watch(port.component), port, up)
    if SHORTFALL not in poll.state.conditions:
        if len(parts) + unread < expected:
            yield PortDown(node=node, condition=SHORTFALL, reason="missing", expected=expected, found=len(up))
    elif sum(bool(port.working or port.lent) for port in fabric) >= expected:
        yield PortRestored(node=node, condition=SHORTFALL)


def _owners(poll: PartPoll) -> list[Owner]:
    """Any job on the node may use the port."""
    return list({owner.pid: owner for slot in poll.state.slots.values() for owner in slot.owners}.values())[:MAX_OWNERS]


SIGNAL = Signal(
    components=ports,
    metrics=[
        Metric("port_up", "1 if the RDMA port is up.", lambda port: port.working),
        Metric("port_rate_bytes_per_second", "The link's rate.", lambda port: port.rate and port.rate * 1e9 / 8),
        Metric("port_pcie_lanes", "The present width of its card's PCIe link.", lambda port: port.pcie_width),
        Metric("port_flaps_total", "Times that it went down and came back.", lambda port: port.flaps),
        Metric("port_errors_total", "Errors on its link.", lambda port: port.errors.items(), ("error",)),
    ],
    gauges=(),
)
