"""The kernel's lines on RDMA cards and on the host's memory, which follow the source of Linux 6.12."""

import pytest

from gpu_watchdog.agent.log_merger import QUIET, XID_HOLD, LogMerger
from gpu_watchdog.fleet.check import judge_poll, poll_once
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.snapshot import Component, Gpu
from gpu_watchdog.probes.kernel_log.parser import Parser
from gpu_watchdog.rules.loading import SHIPPED, load_rules
from support.host import Host, xid
from support.machines import HOUR
from support.parts import ROOT, eventually
from support.rdma import RdmaCard, route_default

PORT = Component(kind="port", name="mlx5_0/1", pci="0000:a0:00.0")
GPU = "0000:3b:00.0"
CARD_FAILS = [
    "mlx5_core {}: poll_health:801:(pid 0): device's health compromised - reached miss count",
    "mlx5_core {}: poll_health:785:(pid 0): Fatal error 1 detected",
    "mlx5_core {}: wait_func:1186:(pid 912): MODIFY_CQ(0x403) timeout. Will cause a leak of a command resource",
    "mlx5_core {}: cb_timeout_handler:947:(pid 7): cmd[3]: CREATE_MKEY(0x200) Async, timeout. Will cause a leak of a "
    "command resource",
    "mlx5_core {}: mlx5_health_try_recover:338:(pid 7): health recovery flow aborted, PCI reads still not working",
    "mlx5_core {}: mlx5_fw_fatal_reporter_err_work:657:(pid 7): Driver is in error state. Unloading",
]
EFA_FAILS = "efa {} rdmap16s27: The device didn't send any completion for admin cmd REG_MR(7) status 0 (ctx 0x1f)"
TOO_HOT = "mlx5_core {}: port_module:254:(pid 0): Port module event[error]: module 0, Cable error, High Temperature"
DIMM = "CPU_SrcID#0_MC#1_Chan#0_DIMM#0"
EDAC = f"EDAC MC1: 1 UE memory read error on {DIMM} (channel:0 slot:0 page:0x1f2e3d offset:0x40 grain:32)"
RETIRED = "Memory failure: 0x1f2e3d: recovery action for dirty LRU page: Recovered"
SOURCES = [
    ["mce: [Hardware Error]: CPU 3: Machine Check Exception: 7 Bank 1: bd80000000100134"],
    ["mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 13: ac000000001000c0"],
    ["mce: Uncorrected hardware memory error in user-access at 1f2e3d040"],
    ["mce: Kernel accessed poison in user space at 1f2e3d040"],
    ["[Hardware Error]: CPU:0 (19:1:1) MC17_STATUS[-|-|MiscV|AddrV|-|-|SyndV|UECC|Deferred|-|-]: 0x9c2030000000011b"],
    [
        "{4}[Hardware Error]: event severity: recoverable",
        "{4}[Hardware Error]:  Error 0, type: recoverable",
        "{4}[Hardware Error]:  fru_text: A1",
        "{4}[Hardware Error]:   section_type: memory error",
    ],
    [EDAC],
    [RETIRED],
]
ONE_ERROR = [line for lines in SOURCES for line in lines]


def add(merger, now, lines):
    merger.add(filter(None, map(Parser().feed, lines)), now)


def events_of(lines, sku="NVIDIA H100 80GB HBM3", at_once=False):
    merger = LogMerger("n1", {}, ports=lambda: [PORT])
    merger.know([Gpu(pci=GPU, sku=sku)])
    add(merger, 0, [line.replace("{}", PORT.pci) for line in lines])
    return merger.drain() if at_once else merger.flush(0) + merger.flush(XID_HOLD) + merger.flush(HOUR)


@pytest.mark.parametrize("lines", [*([line] for line in CARD_FAILS), CARD_FAILS, [EFA_FAILS], [TOO_HOT]])
def test_a_cards_failure_is_one_event_about_its_port(lines):
    (event,) = events_of(lines)
    assert (event.type, event.component, event.gpu) == ("port.logged", PORT, None)
    assert event.level == ("cable" if lines == [TOO_HOT] else "card")


def test_the_alarming_lines_of_a_watched_card_raise_nothing():
    assert events_of((ROOT / "tests/probes/kernel_log/harmless-lines.txt").read_text().splitlines()) == []


@pytest.mark.parametrize("lines", [*SOURCES, ONE_ERROR])
def test_a_memory_error_is_one_event_whatever_reports_it(lines):
    (event,) = events_of(lines)
    assert (event.type, event.gpu, event.component, event.count) == ("mce.logged", None, None, 1)
    assert event.module == (DIMM if EDAC in lines else None)


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("sku", "line", "is_the_hosts"),
    [
        ("NVIDIA GH200 480GB", xid(48), False),
        ("NVIDIA GH200 480GB", xid(31), True),
        ("NVIDIA H100 80GB HBM3", xid(48), True),
        ("AMD Instinct MI300A", f"amdgpu {GPU}: amdgpu: 1 uncorrectable hardware errors detected in umc block", False),
        ("AMD Instinct MI300A", f"amdgpu {GPU}: amdgpu: 1 correctable hardware errors detected in umc block", True),
    ],
)
def test_an_error_in_a_gpus_memory_is_not_the_hosts(sku, line, is_the_hosts, order, at_once):
    types = [event.type for event in events_of([line, RETIRED][::order], sku, at_once)]
    assert (len(types), "mce.logged" in types) == (1 + is_the_hosts, is_the_hosts)


@pytest.mark.parametrize("words", ["already hardware poisoned", "recovery action for already poisoned page: Failed"])
def test_another_access_to_a_retired_page_is_no_new_error(words):
    again = f"Memory failure: 0x1f2e3d: {words}"
    assert events_of([*ONE_ERROR[:-1], again]) == []
    assert [event.type for event in events_of([*ONE_ERROR, again])] == ["mce.logged"]
    assert [event.type for event in events_of([EDAC.replace("0x1f2e3d", "0x9999"), again])] == ["mce.logged"]


def test_memory_errors_that_never_pause_count_once_a_minute():
    merger, events = LogMerger("n1", {}), []
    for second in range(3 * int(QUIET)):
        add(merger, second, [EDAC])
        events += merger.flush(second)
    assert sum(event.first for event in events) == 3


def add_cards(host):
    """One that is watched, and the addresses of three that are not."""
    watched, never_up, management = RdmaCard(host, 0), RdmaCard(host, 1, up=False), RdmaCard(host, 2, "eth0")
    route_default(host, "eth0")
    virtual = RdmaCard(host, 3)
    (virtual.card / "physfn").symlink_to(watched.card)
    return watched, [never_up.pci, management.pci, virtual.pci]


async def test_a_failed_card_and_its_port_going_down_are_one_fault(machine):
    machine.add()
    card, others = add_cards(machine.sysfs)
    await machine.start()
    await eventually(lambda: any(port.watched for port in machine.node._agent.components().get("ports", ())))
    for pci in (*others, card.pci):
        machine.nvml.log(CARD_FAILS[1].format(pci))
    await machine.node.until("port.logged")
    assert (await machine.after(10), machine.cordoned) == ({"port-driver-error"}, False)
    assert [each["component"]["pci"] for each in machine.said("port.logged")] == [card.pci]
    card.unregister()
    await machine.node.until("port.down")
    assert (await machine.after(300), machine.cordoned) == ({"port-driver-error", "port-down"}, True)
    (fault,) = machine.rig.state.faults.values()
    assert [each.rule for each in fault.symptoms] == ["port-driver-error", "port-down"]


async def test_a_memory_error_from_before_the_agent_started_counts_towards_no_cordon(machine):
    machine.add()
    await machine.start()
    await eventually(lambda: machine.node._agent._store.state.cursor)
    await machine.node.stop()
    for line in ONE_ERROR * 3:
        machine.nvml.log(line)
    await machine.start()
    assert describe((await machine.node.until("mce.logged"))[-1]).endswith("before the agent started")
    for line in ONE_ERROR:
        machine.nvml.log(line)
    await machine.node.until("mce.logged")
    await machine.after(60)
    assert [each["level"] for each in machine.said("mce.logged")] == ["earlier", "new"]
    assert ([each.rule for each in machine.rig.deliver()], machine.cordoned) == (["host-memory-error"], False)


async def test_check_warns_of_both_and_of_watched_ports_only(node):
    node.nvml.add()
    card, others = add_cards(Host(node.nvml.root))
    for line in (*(CARD_FAILS[1].format(pci) for pci in (*others, card.pci)), *ONE_ERROR * 3):
        node.nvml.log(line)
    settings = node.settings()
    findings, _ = judge_poll((await poll_once(settings))[1], settings.engine, load_rules([SHIPPED]), "gpu-01")
    assert sorted((each.status, each.message) for each in findings) == [
        ("warning", f"logged an uncorrected error in the host's memory ({DIMM}) 3 times"),
        ("warning", 'port mlx5_0/1 logged "Network card stopped working" at 0000:a0:00.0'),
    ]
