"""Every incident ends: after the cure that its message advises, and whatever happened, after a reboot to health."""

import random
import re

import pytest

from gpu_watchdog.agent.log_merger import QUIET
from gpu_watchdog.engine.core.status_text import how_it_ends
from gpu_watchdog.model.events.catalog import typed
from gpu_watchdog.rules.loading import SHIPPED, load_rules
from support.machines import HOUR
from support.rdma import RdmaCard

AMD = "amdgpu 0000:c1:00.0: amdgpu:"
UVM = "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover."
CONTAINED = "Contained: SM (0x1). RST: No, D-RST: No"


def logs(*lines):
    return lambda machine, gpu: [machine.nvml.log(line.format(pci=gpu.pci)) for line in lines]


def sets(**values):
    return lambda machine, gpu: gpu.set(**values)


def xid(code, **options):
    return lambda machine, gpu: gpu.xid(code, nvml=False, **options)


def action(number):
    return xid(154, detail=f"GPU recovery action changed from 0x0 (None) to {number:#x} (Some Action)")


def unload(machine, gpu):
    machine.nvml.fail(9)
    for device in (gpu.pci, "0000:c1:00.0"):
        machine.sysfs.bind(device, None)


# For each rule, faults that it cordons for. Each happens as often as the rule counts.
FAULTS = {
    "check-critical": [lambda machine, gpu: (machine.nvml.root / "broken").touch()],
    "gpu-lost": [lambda machine, gpu: gpu.lose(), sets(error=16)],
    "gpu-needs-recovery": [sets(recovery=1), sets(recovery=2), sets(recovery=6)],
    "driver-stops-jobs": [lambda machine, gpu: machine.nvml.hang(), lambda machine, gpu: machine.nvml.fail(18)],
    "driver-gone": [unload],
    "fatal-xid": [xid(48), xid(79), xid(54)],
    "xid-asks-for-recovery": [action(1), action(2)],
    "repeated-xid": [xid(94, detail=CONTAINED)],
    "fatal-sxid": [logs("nvidia-nvswitch0: SXid (PCI:0000:85:00.0): 99999, Fatal, Link 3 egress")],
    "gpu-fell-off-the-bus": [logs("NVRM: GPU {pci}: GPU has fallen off the bus.")],
    "amd-uncorrected-error": [logs(f"{AMD} 1 uncorrectable hardware errors detected in umc block")],
    "amd-deferred-errors": [logs(f"{AMD} 1 deferred hardware errors detected in umc block")],
    "driver-asks-for-reboot": [logs(UVM)],
    "amd-reset-failed": [logs(f"{AMD} GPU reset(2) failed")],
    "pcie-fatal-error": [logs("nvidia {pci}: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer")],
    "repeated-host-memory-errors": [logs("EDAC MC0: 1 UE memory read error on DIMM_A1 (channel:0 slot:0 page:0x1f)")],
    "pcie-narrow": [sets(width=8, utilization=100)],
    "nvlink-down": [sets(links=[0] + [1] * 17)],
    "fabric-failed": [sets(fabric_status=999)],
    "fabric-never-joined": [sets(fabric_state=2)],
    "uncorrected-ecc": [lambda machine, gpu: gpu.ecc(uncorrected=1)],
    "repeated-contained-ecc": [lambda machine, gpu: (gpu.xid(94, detail=CONTAINED), gpu.ecc(uncorrected=1))],
    "memory-repair-failed": [sets(rows_failed=1)],
    "gpu-too-hot": [sets(celsius=91)],
    "port-down": [lambda machine, gpu: machine.port.down(), lambda machine, gpu: machine.port.remove()],
    "port-flapping": [lambda machine, gpu: machine.port.flap()],
}
RULES = {rule.spec.name: rule for rule in load_rules([SHIPPED]) if rule.policy.cordon}


async def reboot(machine, gpu):
    def meanwhile():
        machine.sysfs.bind("0000:c1:00.0", "amdgpu")
        if not machine.port.card.exists():
            machine.port = RdmaCard(machine.sysfs, 0)

    await machine.reboot(meanwhile)


async def reset(machine, gpu):
    if gpu:
        await machine.reset(gpu)
    else:
        machine.nvml.log(f"{AMD} GPU reset begin!")
        machine.nvml.log(f"{AMD} GPU reset(1) succeeded!")


async def replace(machine, gpu):
    await machine.reboot(gpu.replace)


async def load_driver(machine, gpu):
    machine.sysfs.bind("0000:c1:00.0", "amdgpu")
    machine.sysfs.bind(machine.nvml.gpus[0].pci, "nvidia")
    machine.nvml.fail(None)
    await machine.node.until("driver.recovered")


async def cool(machine, gpu):
    gpu.set(celsius=40)


async def restart_fabric_manager(machine, gpu):
    gpu.set(fabric_state=3, fabric_status=0)


async def fix_what_the_check_says(machine, gpu):
    (machine.nvml.root / "broken").unlink()
    await machine.node.until("check.passed")


async def replace_cable(machine, gpu):
    machine.port.up()
    await machine.after(2 * HOUR)


CURES = {
    r"check the cable": replace_cable,
    r"reboot the node|or reboot": reboot,
    r"reset the gpu": reset,
    r"^replace the gpu": replace,
    r"reload the module|and load it": load_driver,
    r"fans, airflow": cool,
    r"fabric manager's log, and restart it": restart_fabric_manager,
    r"run the check.s command": fix_what_the_check_says,
}


def test_every_rule_that_cordons_has_a_fault_here():
    assert RULES.keys() == {*FAULTS, "repeat-offender"}


async def suffer(machine, rule, fault):
    """Returns the match that holds the node."""
    await machine.after(polls=15 if rule.startswith("port") else 0)
    for _ in range(RULES[rule].policy.at_least):
        # The next one is a fault of its own, and no repeat.
        state = machine.node._agent._store.state
        for occurrence in state.log.occurrences.values():
            occurrence.last_seen -= QUIET
        for counter in (counter for slot in state.node.slots.values() for counter in slot.counters.values()):
            counter.spent_until = 0
        fault(machine, machine.nvml.gpus[0])
        if rule == "repeated-host-memory-errors":
            await machine.node.until("mce.logged")  # The agent holds it back for longer than the polls below take.
        while not any(match.policy.rule == rule for match in machine.matches):
            await machine.after(polls=0)
        await machine.after(60, polls=0 if rule.startswith("driver") else 10)
    assert rule in await machine.after(HOUR, polls=0)
    assert machine.cordoned
    return next(match for match in machine.matches if match.policy.rule == rule)


@pytest.mark.parametrize(("rule", "fault"), [(rule, fault) for rule, faults in FAULTS.items() for fault in faults])
async def test_each_cure_that_a_message_advises_returns_the_node(machine, make_rig, rule, fault):
    (gpu,) = machine.add()
    machine.sysfs.add_amd("0000:c1:00.0")
    machine.port = RdmaCard(machine.sysfs, 0)
    check = {"argv": ["sh", "-c", f"[ ! -e {machine.nvml.root}/broken ] || exit 2"], "interval": "1s"}
    await machine.start(timeout="2s", checks={"site": check} if rule == "check-critical" else {})
    match = await suffer(machine, rule, fault)
    advice = typed(match.event).next_step()
    cures = [cure for words, cure in CURES.items() if re.search(words, advice.lower())]
    assert cures, f"no cure in: {advice}"
    for number, cure in enumerate(cures):
        if number:
            # A new engine, to which the node is no repeat offender.
            machine.rig = make_rig()
            await suffer(machine, rule, fault)
        await cure(machine, gpu if match.event.slot == gpu.pci else None)
        assert (await machine.after(HOUR), machine.cordoned) == (set(), False), f"after {cure.__name__}"


async def test_a_repeat_offender_returns_with_the_command_that_its_message_names(machine):
    (gpu,) = machine.add()
    await machine.start()
    for _ in range(3):
        gpu.lose()
        await machine.after()
        gpu.recover()
        await machine.after(HOUR)
    (match,) = machine.matches
    assert how_it_ends([match], machine.rig.now).endswith("gpu-watchdog release gpu-01")
    machine.rig.send("release.requested", "gpu-01", by="operator")
    assert (await machine.after(), machine.cordoned) == (set(), False)


def mishaps(machine, gpu, pick):
    """One source at a time, so that NVML, sysfs and the log show a fault in any order, or disagree."""
    sysfs, nvml = machine.sysfs, machine.nvml
    on_bus = [
        lambda: sysfs.drop(gpu.pci),
        lambda: sysfs.drop(gpu.pci),
        lambda: sysfs.restore(gpu.pci),
        lambda: sysfs.remove(gpu.pci),
        lambda: sysfs.bind(gpu.pci, pick([None, "nvidia", "vfio-pci"])),
    ]
    return [
        *(on_bus if sysfs.device(gpu.pci).exists() else []),
        *[lambda: gpu.lose(pick(["calls", "handle", "unknown", "count"]))] * 4,
        gpu.recover,
        gpu.reset,
        gpu.replace,
        lambda: gpu.xid(pick([48, 74, 79, 94, 95, 119]), logged=pick([True, False]), nvml=pick([True, False])),
        lambda: action(pick([0, 1, 2, 3, 4]))(machine, gpu),
        lambda: nvml.log(f"NVRM: GPU {gpu.pci}: GPU has fallen off the bus."),
        lambda: gpu.ecc(uncorrected=1),
        lambda: gpu.set(celsius=pick([40, 87, 95]), recovery=pick([0, 1, 2, 3]), rows_pending=pick([0, 1])),
        lambda: gpu.set(width=pick([4, 16]), utilization=pick([0, 100]), links=[pick([0, 1]) for _ in range(18)]),
        lambda: gpu.set(fabric_state=pick([1, 2, 3]), fabric_status=pick([0, 999])),
        lambda: nvml.fail(pick([None, None, 4, 9, 18, 999])),
    ]


@pytest.mark.parametrize("seed", range(12))
async def test_whatever_has_happened_a_reboot_to_full_health_leaves_nothing_open(machine, seed):
    pick, gpus = random.Random(seed).choice, machine.add(4)
    # The first mishaps come before the agent has ever seen the machine.
    for _ in range(pick(range(3))):
        pick(mishaps(machine, pick(gpus), pick))()
    await machine.start(**pick([{}, {"expected_gpus": 4}]))
    for _ in range(20):
        pick(mishaps(machine, pick(gpus[:2]), pick))()
        await machine.after(polls=pick([0, 0, 2, 6, 15]))
        if not pick(range(12)):
            await machine.node.stop()
            await machine.start()
    await machine.after(HOUR)
    assert machine.rig.decided("incident.opened")
    await machine.reboot()
    assert (await machine.after(HOUR, polls=40), machine.matches, machine.cordoned) == (set(), [], False)
    assert machine.rig.state.nodes["gpu-01"].conditions == {}
    assert (await machine.node.report()).conditions == []
