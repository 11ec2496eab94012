import pytest

from gpu_watchdog.model.snapshot import DriverProblem, Gpu, GpuReading, Owner, Snapshot
from gpu_watchdog.probes.selftest.slurm_job import job_gpus
from gpu_watchdog.probes.selftest.verdict import Finding, Measured, choose, compare, conclude
from support.host import write

BRIDGE = dict.fromkeys(range(12), True)


def reading(n, sku="H100", vendor="nvidia", **fields):
    gpu = Gpu(uuid=f"GPU-a{n}", index=n, pci=f"0000:{n}b:00.0", vendor=vendor, sku=sku)
    return GpuReading(gpu=gpu, **{"owners": []} | fields)


def chosen(*gpus, names=(), **snapshot):
    idle, findings = choose(Snapshot(gpus=gpus, **snapshot), names, bool(names))
    return [each.gpu.index for each in idle], conclude(findings, [Measured(each, 1) for each in idle]).status


@pytest.mark.parametrize(
    "busy", [{"owners": [Owner(pid=1)]}, {"owners": None}, {"memory_used_bytes": 30 * 2**30}], ids=str
)
def test_a_busy_gpu_is_left_out_and_is_unknown_if_it_was_named_or_the_only_one(busy):
    gpus = reading(0, **busy), reading(1)
    assert chosen(*gpus) == ([1], "ok")
    assert chosen(*gpus, names=["GPU-a0", "GPU-a1"]) == ([1], "unknown")
    assert chosen(gpus[0], reading(1, sharing="mig")) == ([], "unknown")


def test_a_display_is_no_job():
    assert chosen(reading(0, owners=[Owner(pid=1, graphics=True)], memory_used_bytes=2**29)) == ([0], "ok")


@pytest.mark.parametrize("kind", [{"vendor": "amd", "owners": None}, {"sharing": "mig"}, {"sharing": "prohibited"}])
def test_a_gpu_that_cannot_be_tested_is_skipped(kind):
    assert chosen(reading(0, **kind)) == ([], "skipped")
    assert chosen(reading(0, **kind), reading(1)) == ([1], "ok")


def test_a_lost_gpu_is_critical_unless_others_were_asked_for():
    gpus = reading(0, lost="fell_off_bus"), reading(1)
    assert chosen(*gpus) == ([], "critical")
    assert chosen(gpus[1], nameless=["fell_off_bus"]) == ([], "critical")
    assert chosen(*gpus, names=["1"], nameless=["fell_off_bus"]) == ([1], "ok")


def test_no_driver_no_gpu_and_an_absent_gpu_are_unknown():
    assert chosen(reading(0), driver=DriverProblem(reason="hung")) == chosen() == ([], "unknown")
    assert chosen(reading(0), names=["0", "GPU-gone"]) == ([0], "unknown")


@pytest.mark.parametrize("name", ["1", "GPU-a1", "gpu-A1", "0000:1b:00.0", "00000000:1B:00.0", "1b:00.0"])
def test_a_gpu_has_several_names(name):
    assert chosen(reading(0), reading(1), names=[name]) == ([1], "ok")


def warned(gpus, untested=(), expected=None):
    machine = [each.reading for each in gpus] + list(untested)
    return [finding.gpus[0].index for finding in compare(gpus, machine, expected)]


def on_host(*links):
    """Each is a rate, a width and the slot's width."""
    return [Measured(reading(n), 1, rate, rate, {}, width, most) for n, (rate, width, most) in enumerate(links)]


def with_peers(readings, rate):
    return [
        Measured(
            each, 1, to_peers={peer.slot: rate(each.gpu.index, peer.gpu.index) for peer in readings if peer != each}
        )
        for each in readings
    ]


def test_healthy_machines_that_are_wired_unevenly_pass():
    assert not warned(on_host((55, 16, 16), (55, 16, 16), (12, 16, 16)))  # An older slot
    assert not warned(on_host((55, 16, 16), (55, 16, 16), (3, 4, 4)))  # A slot on the chipset
    assert not warned([*on_host((55, 16, 16), (55, 16, 16)), Measured(reading(2, "T4"), 1, 6, 6, {}, 8, 16)])
    across_sockets = with_peers([reading(n) for n in range(3)], lambda a, b: 1 if 2 in (a, b) else 25)
    assert not warned(across_sockets)

    def bridged(a, b):
        return 270 if a // 2 == b // 2 else 20

    pairs = [reading(n, nvlinks=BRIDGE) for n in range(4)]
    assert not warned(with_peers(pairs, bridged))
    assert not warned(with_peers([*pairs[:2], reading(2), reading(3)], lambda a, b: 270 if a + b == 1 else 20))
    assert not warned(with_peers(pairs[:3], bridged), untested=pairs[3:])


def test_an_outlier_is_named_and_its_siblings_are_not():
    assert warned(on_host((55, 16, 16), (3, 16, 16))) == [1, 1]  # In each direction
    assert warned(on_host((55, 16, 16), (27, 8, 16), (55, 16, 16))) == [1]
    assert warned(on_host((27, 8, 8)), expected=16) == [0]
    mesh = [reading(n, nvlinks=BRIDGE) for n in range(4)]
    assert warned(with_peers(mesh, lambda a, b: 20 if a == 2 else 90)) == [2]


def test_the_output_is_one_short_line_with_the_worst_news_first():
    findings = [Finding("warning", f"slow\n{n}" * 30, (reading(n).gpu,)) for n in range(8)]
    result = conclude([*findings, Finding("unknown", "hung"), Finding("critical", "wrong data")])
    assert result.output.startswith("wrong data; hung; GPU 0 (0000:0b:00.0): slow 0")
    assert (result.status, len(result.output), result.output.isprintable()) == ("critical", 500, True)


def test_slurms_numbers_count_only_where_they_can_mean_nothing_else(tmp_path):
    snapshot = Snapshot(gpus=[reading(n) for n in range(3)])
    for each, minor in zip(snapshot.gpus, (1, 0, 2), strict=True):
        text = f"Model: \t\t H100\nBus Location: \t {each.slot}\nDevice Minor: \t {minor}\nGPU Excluded:\t No"
        write(tmp_path / "proc/driver/nvidia/gpus" / each.slot, {"information": text})

    def found(**env):
        return job_gpus(env, snapshot, tmp_path)

    assert (found(SLURM_JOB_GPUS="2"), found(SLURM_JOB_GPUS="0,1")) == (["2"], ["0", "1"])
    assert (found(SLURM_JOB_GPUS="0").status, found().status) == ("unknown", "skipped")
    assert found(SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES="GPU-a1") == ["GPU-a1"]
    snapshot.gpus[0].sharing = "mig"
    assert found(SLURM_JOB_GPUS="2").status == "skipped"


def test_a_slot_with_a_known_past_is_judged_by_that_and_not_by_its_siblings():
    gpus = on_host((50, 16, 16), (50, 16, 16), (25, 8, 16))
    assert warned(gpus) == [2]
    gpus[2].widest = 8
    assert warned(gpus) == []
    gpus[2].widest = 16
    assert warned(gpus[2:]) == [2]
