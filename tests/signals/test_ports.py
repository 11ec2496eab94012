"""RDMA ports, from the kernel's files to events."""

import errno
import io
import os
from datetime import UTC, datetime

import pytest

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.fleet.check import not_yet_judged, poll_once
from gpu_watchdog.fleet.health import judge
from gpu_watchdog.model.records import Report
from gpu_watchdog.probes import rdma
from support.host import write
from support.parts import eventually
from support.rdma import Fabric, RdmaCard, add_ports, route_default

DOWN = "port.down: port mlx5_1/1 is down: it has no link"
UP = "port.restored: port mlx5_1/1 is up again"
FLAPPED = "port.flapped: port mlx5_1/1 went down and came back"


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A loaded machine must not make a reading late."""
    monkeypatch.setattr(rdma, "_WAIT", 30)


async def watching(host, **agent):
    fabric = Fabric(host, **agent)
    assert await fabric.says() == []
    return fabric


def roce(host, count=2):
    return [RdmaCard(host, number, f"rdma{number}") for number in range(count)]


async def test_a_port_that_has_been_up_is_down_after_two_readings(host):
    card, fabric = add_ports(host)[1], await watching(host)
    card.down()
    assert await fabric.says(1) == []
    (event,) = await fabric.see(1)
    assert (event.type, event.data["reason"]) == ("port.down", "no_link")
    assert event.data["component"] == {"kind": "port", "name": "mlx5_1/1", "pci": card.pci}
    assert await fabric.says(20) == []
    card.up()
    assert await fabric.says() == [UP, FLAPPED]


@pytest.mark.parametrize(
    ("state", "physical", "reason"),
    [
        ("1: DOWN", "3: Disabled", "disabled"),
        ("1: DOWN", "6: LinkErrorRecovery", "no_link"),
        ("2: INIT", "5: LinkUp", "no_subnet_manager"),
        ("3: ARMED", "5: LinkUp", "no_subnet_manager"),
    ],
)
async def test_each_state_but_active_is_down(host, state, physical, reason):
    card, fabric = add_ports(host)[1], await watching(host)
    card.set(state=state, phys_state=physical)
    assert [event.data["reason"] for event in await fabric.see()] == [reason]


@pytest.mark.parametrize("lose", [RdmaCard.remove, RdmaCard.unregister])
async def test_a_card_that_goes_is_lost(host, lose):
    card, fabric = add_ports(host)[1], await watching(host)
    lose(card)
    assert await fabric.says(5) == ["port.down: port mlx5_1/1 is down: its card is gone"]


async def test_a_card_whose_firmware_has_stopped_is_down(host, monkeypatch):
    card, fabric, real = add_ports(host)[1], await watching(host), io.FileIO

    def failing(path, *args):
        if os.path.realpath(path).startswith(str(card.port)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(path, *args)

    monkeypatch.setattr(io, "FileIO", failing)
    assert await fabric.says(5) == ["port.down: port mlx5_1/1 is down: its card does not answer"]


@pytest.mark.parametrize("content", ["", "0: NOP", "up", b"\xff\xfe"])
async def test_a_state_that_says_nothing_raises_nothing_and_clears_nothing(host, content):
    card, fabric = add_ports(host)[1], await watching(host)
    card.set(state=content)
    assert await fabric.says(5) == []
    card.down()
    assert await fabric.says() == [DOWN]
    card.set(state=content)
    assert await fabric.says(5) == []
    assert f"port {card.pci}/1" not in fabric.watch.levels().data["components"]


@pytest.mark.parametrize("file", ["state", "counters/link_downed"])
async def test_a_card_that_hangs_hides_no_other_port(host, monkeypatch, file):
    cards, fabric = add_ports(host, 3), await watching(host)
    answer = cards[0].hang(file)
    try:
        with monkeypatch.context() as hurried:
            hurried.setattr(rdma, "_WAIT", 0.05)
            assert await fabric.says(1) == []
        await eventually(lambda: any(str(key).endswith("mlx5_0/ports/1") for key in set(fabric.source._busy)))
        cards[1].down()
        assert await fabric.says(4) == [DOWN]
    finally:
        answer()


async def test_a_port_that_was_never_up_raises_nothing(host):
    add_ports(host, 2)
    spare = RdmaCard(host, 2, up=False)
    fabric = await watching(host)
    assert fabric.watched == ["mlx5_0/1", "mlx5_1/1"]
    spare.count(symbol_error=9000)
    spare.flap()
    assert await fabric.says(20) == []
    spare.remove()
    assert await fabric.says(5) == []


async def test_an_upgrade_raises_nothing_for_what_was_already_so(host):
    """The release kept no history of ports."""
    down, slow, narrow, worn, *_ = add_ports(host)
    down.count(port_rcv_data=10**12, link_downed=3)
    down.down()
    slow.up(100)
    host.set(narrow.pci, {"current_link_width": 4})
    worn.count(link_downed=255, symbol_error=65535)
    assert await Fabric(host).says(100) == []


async def test_a_virtual_function_raises_nothing(host):
    parent, function = add_ports(host, 2)
    (function.card / "physfn").symlink_to(parent.card)
    fabric = await watching(host)
    assert [port.component.name for port in fabric.ports] == ["mlx5_0/1"]
    function.remove()
    assert await fabric.says(5) == []


async def test_the_card_with_the_default_route_raises_nothing_even_once_the_route_has_gone(host):
    management, _ = roce(host)
    route_default(host, "rdma0", "rdma1")
    fabric = await watching(host)
    assert fabric.watched == ["mlx5_1/1"]
    management.down()
    route_default(host)
    assert await fabric.says(5) == []
    management.up()
    management.flap()
    assert await fabric.says(5) == []


async def test_the_default_route_is_followed_through_a_vlan_and_a_bond(host):
    roce(host)
    write(host.root / "sys/class/net", {"bond0.100/lower_bond0": "", "bond0/lower_rdma0": ""})
    route_default(host, "bond0.100")
    assert (await watching(host)).watched == ["mlx5_1/1"]


async def test_a_slower_ethernet_card_is_not_of_the_fabric(host):
    add_ports(host, 2)
    storage = RdmaCard(host, 2, "eth2", rate=100)
    fabric = await watching(host)
    storage.down()
    assert await fabric.says(5) == []


async def test_a_slower_ethernet_card_does_not_join_when_the_fabric_is_down(host):
    cards = add_ports(host, 2)
    RdmaCard(host, 2, "eth2", rate=100)
    fabric = await watching(host)
    for card in cards:
        card.remove()
    assert len(await fabric.says(5)) == 2
    assert fabric.watched == ["mlx5_0/1", "mlx5_1/1"]


@pytest.mark.parametrize(
    "give", [RdmaCard.hide, lambda card: (card.unregister(), card.host.bind(card.pci, "vfio-pci"))]
)
async def test_a_card_that_is_given_to_a_pod_or_a_guest_is_not_lost(host, give):
    card, fabric = add_ports(host)[1], await watching(host, expected={"ports": 8})
    give(card)
    assert await fabric.says(5) == []


async def test_a_port_that_comes_back_dead_from_a_pod_is_down(host):
    card, fabric = add_ports(host)[1], await watching(host)
    card.hide()
    await fabric.see()
    card.down()
    card.show()
    assert await fabric.says(5) == [DOWN]


@pytest.mark.parametrize("lent_first", [False, True])
async def test_an_interface_that_a_pod_takes_and_gives_back_switched_off_raises_nothing(host, lent_first):
    card, fabric = roce(host)[1], Fabric(host, expected={"ports": 2})
    assert await fabric.says(0 if lent_first else 2) == []
    card.net.rename(away := host.root / "pod")
    card.down()
    assert await fabric.says(5) == []
    away.rename(card.net)
    assert await fabric.says(5) == []
    card.up()
    assert await fabric.says(5) == []
    card.down()
    assert [event.type for event in await fabric.see()] == ["port.down"]


async def test_a_lost_card_that_turns_up_in_a_guest_ends_its_fault(host):
    card, fabric = add_ports(host)[1], await watching(host)
    card.unregister()
    assert len(await fabric.see()) == 1
    host.bind(card.pci, "vfio-pci")
    assert await fabric.says(5) == ["port.restored: port mlx5_1/1 is no longer expected"]


async def test_a_faster_storage_card_does_not_displace_the_fabric(host):
    for number in range(8):
        RdmaCard(host, number, f"rdma{number}", rate=200)
    RdmaCard(host, 8, "eth8", rate=400)
    assert len((await watching(host)).watched) == 9


async def test_a_port_that_had_the_default_route_for_a_moment_is_watched_again(host):
    roce(host)
    route_default(host, "rdma1")
    fabric = await watching(host)
    route_default(host, "eth0", "rdma1")
    await fabric.see()
    assert fabric.watched == ["mlx5_0/1", "mlx5_1/1"]


async def test_the_bridge_that_manages_the_nvswitches_is_not_of_the_fabric(host):
    bridge, _ = add_ports(host, 2)
    write(bridge.card, {"vpd": b"\x82\x10\x00ConnectX-7 mezz VA\x20MLX:MN=MLNX:SMDL=SW_MNG:MODL=C7010Z"})
    assert (await watching(host)).watched == ["mlx5_1/1"]


async def test_a_port_is_known_by_its_address_when_its_name_changes(host):
    card, fabric = add_ports(host, 2)[1], await watching(host)
    card.remove()
    card = RdmaCard(host, 1, name="mlx5_7", up=False)
    fabric.reboot()
    assert await fabric.says(5) == ["port.down: port mlx5_7/1 is down: it has no link"]
    card.remove()
    RdmaCard(host, 1, name="ibp161s0")
    fabric.reboot()
    assert await fabric.says(5) == ["port.restored: port ibp161s0/1 is up again"]


async def test_links_may_train_after_a_boot(host):
    cards, fabric = add_ports(host, 3), await watching(host)
    fabric.reboot()
    cards[0].down()
    cards[1].down()
    cards[2].up(100)
    assert await fabric.says(20, booting=True) == []
    cards[0].up()
    cards[2].up()
    assert await fabric.says(booting=True) == []
    assert await fabric.says(5) == [DOWN]


async def test_a_restart_repeats_nothing_and_misses_nothing(host):
    card, fabric = add_ports(host)[1], await watching(host)
    card.down()
    fabric.restart()
    assert await fabric.says(5) == [DOWN]
    fabric.restart()
    assert await fabric.says(5) == []
    card.up()
    fabric.restart()
    assert await fabric.says(5) == [UP]


async def test_a_cable_that_is_moved_to_a_spare_port_ends_the_fault(host):
    card, spare = add_ports(host, 2)[1], RdmaCard(host, 2, up=False)
    fabric = await watching(host)
    card.down()
    assert await fabric.says() == [DOWN]
    spare.up()
    assert await fabric.says(5) == ["port.restored: port mlx5_1/1 is no longer expected"]
    assert fabric.watched == ["mlx5_0/1", "mlx5_2/1"]


async def test_a_slower_port_does_not_take_the_place_of_one_that_is_down(host):
    card, spare = add_ports(host, 2)[1], RdmaCard(host, 2, up=False)
    fabric = await watching(host)
    card.down()
    spare.up(100)
    assert await fabric.says(5) == [DOWN]


@pytest.mark.parametrize(
    ("harm", "cure", "words"),
    [
        (lambda card: card.up(200), RdmaCard.up, "runs at 200 Gb/s instead of 400"),
        (
            lambda card: card.host.set(card.pci, {"current_link_width": 8}),
            lambda card: card.host.restore(card.pci),
            "has a narrow PCIe link: x8 instead of x16",
        ),
        (
            lambda card: (card.gid(2, None), card.gid(3, None)),
            lambda card: card.gid(5, "0000:0000:0000:0000:0000:ffff:0a00:0009"),
            "has lost its RoCE GID",
        ),
    ],
)
async def test_a_port_below_what_it_had_is_degraded_across_reboots(host, harm, cure, words):
    card, fabric = roce(host)[1], await watching(host)
    harm(card)
    assert await fabric.says(5) == [f"port.degraded: port mlx5_1/1 {words}"]
    fabric.reboot()
    assert await fabric.says(5) == []
    cure(card)
    assert [event.type for event in await fabric.see(5)] == ["port.restored"]
    assert not fabric.watch.diff.state.conditions


async def test_the_gid_of_a_pod_is_not_the_ports_own(host):
    card = roce(host)[1]
    card.gid(2, None)
    card.gid(3, None)
    card.gid(4, "0000:0000:0000:0000:0000:ffff:0a00:0009", "net1")
    fabric = await watching(host)
    card.gid(4, None)
    assert await fabric.says(5) == []


async def test_a_new_mtu_or_ring_size_is_no_flap(host):
    """mlx5 takes the carrier away while it changes an interface's queues."""
    card, fabric = roce(host)[1], await watching(host)
    write(card.net, {"carrier_down_count": 3})
    assert await fabric.says(12) == []


async def test_a_flap_between_two_readings_is_counted(host):
    card, fabric = RdmaCard(host, 1), await watching(host)
    card.flap()
    assert await fabric.says(5) == [FLAPPED]


async def test_a_flap_that_is_both_seen_and_counted_is_one(host):
    card, fabric = add_ports(host)[1], await watching(host)
    card.down()
    card.flap()
    assert await fabric.says(1) == []
    card.up()
    assert await fabric.says(30) == [FLAPPED]


async def test_a_full_counter_raises_nothing_and_hides_no_flap_that_is_seen(host):
    card = add_ports(host)[1]
    card.count(link_downed=255)
    fabric = await watching(host)
    assert await fabric.says(30) == []
    card.down()
    await fabric.see(1)
    card.up()
    assert await fabric.says() == [FLAPPED]


async def test_counters_that_are_cleared_raise_nothing(host):
    card = add_ports(host)[1]
    card.count(link_downed=7, symbol_error=500)
    fabric = await watching(host)
    card.count(link_downed=0, symbol_error=0)
    assert await fabric.says(12) == []
    card.count(symbol_error=120)
    (event,) = await fabric.see(12)
    assert (event.type, event.data["kind"], event.data["delta"]) == ("port.errors", "symbol", 120)


async def test_the_rate_of_errors_is_over_the_time_that_they_took(host):
    card, fabric, events = add_ports(host)[1], await watching(host), []
    for reading in range(1, 241):
        card.count(symbol_error=5 * reading)
        events += await fabric.see(1)
    assert [round(event.data["per_minute"], -1) for event in events[5:]] == [60] * len(events[5:])
    assert 19 <= len(events) <= 23


async def test_an_efa_port_is_judged_by_its_carrier(host):
    card = RdmaCard(host, 1, "ens33", driver="efa")
    card.set(link_layer="Unknown")
    write(card.net, {"carrier": 1})
    fabric = await watching(host)
    write(card.net, {"carrier": 0})
    assert await fabric.says() == [DOWN]


async def test_expected_ports_names_the_one_that_was_never_seen_up(host):
    card = add_ports(host)[1]
    card.down()
    fabric = Fabric(host, expected={"ports": 8})
    assert await fabric.says(5) == [DOWN]
    card.up()
    assert await fabric.says(5) == [UP]


async def test_expected_ports_counts_when_it_cannot_name(host):
    add_ports(host, 7)
    fabric = Fabric(host, expected={"ports": 8})
    assert [event.data["found"] for event in await fabric.see(5)] == [7]
    RdmaCard(host, 7)
    assert [event.type for event in await fabric.see(5)] == ["port.restored"]
    assert not fabric.watch.diff.state.conditions


async def test_taking_expected_ports_back_ends_what_it_raised(host):
    add_ports(host)[1].down()
    fabric = Fabric(host, expected={"ports": 8})
    assert await fabric.says(5) == [DOWN]
    fabric.restart()
    assert await fabric.says(5) == ["port.restored: port mlx5_1/1 is no longer expected"]


async def test_setting_expected_ports_accepts_fewer_ports_and_zero_slower_ones_too(host):
    cards, fabric = add_ports(host), await watching(host)
    cards[1].down()
    cards[2].up(200)
    assert len(await fabric.says(5)) == 2
    fabric.restart(expected={"ports": 7})
    assert await fabric.says(5) == ["port.restored: port mlx5_1/1 is no longer expected"]
    fabric.restart(expected={"ports": 0})
    assert await fabric.says(5) == ["port.restored: port mlx5_2/1 is no longer expected"]
    assert not fabric.watch.diff.state.conditions
    cards[3].down()
    assert [event.type for event in await fabric.see(5)] == ["port.down"]


async def test_one_poll_with_no_history_knows_a_dead_port_by_its_traffic(host, tmp_path):
    dead, _unused, *_ = cards = add_ports(host, 4)
    dead.count(port_rcv_data=10**9)
    for card in cards[:2]:
        card.down()
    agent = {"host_root": host.root, "kernel_log": host.kernel_log, "expected_gpus": 0}
    _, events = await poll_once(Settings(state_dir=tmp_path, agent=agent))
    assert [event.component.name for event in events if event.type == "port.down"] == ["mlx5_0/1"]


async def test_one_poll_gets_past_a_card_that_hangs(host, tmp_path):
    hung, dead, _ = add_ports(host, 3)
    dead.count(port_rcv_data=10**9)
    dead.down()
    answer = hung.hang("state")
    agent = {"host_root": host.root, "kernel_log": host.kernel_log, "expected_gpus": 0}
    try:
        ports = await rdma.Rdma(Settings(state_dir=tmp_path, agent=agent), once=True).read([])
    finally:
        answer()
    assert [port.working for port in ports] == [None, False, True]
    findings = not_yet_judged(Report(node="n", time=datetime.now(UTC), components=ports[:1]), judge(None, known=True))
    assert [each.message for each in findings] == ["port mlx5_0/1 does not answer"]
