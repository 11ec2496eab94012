from gpu_watchdog.model.snapshot import EccCounts, Temperature
from gpu_watchdog.probes.amdgpu import read_amdgpu
from gpu_watchdog.probes.pci import scan
from support.host import AMD

GPU = "0000:c5:00.0"


def read(host):
    return read_amdgpu(*scan(host.root))


def test_a_healthy_card_gives_every_reading(host):
    host.add_amd(GPU, unique_id="7a3b42f6b8d10e6a")
    host.set(GPU, {"ras/umc_err_count": "ue: 1\nce: 7\nde: 2", "hwmon/hwmon4/temp2_input": 61_500})
    host.set(GPU, {"current_link_width": 8, "pcie_replay_count": 3, "vbios_version": "113-M3000100-102"})
    reading = read(host)
    assert (reading.gpu.uuid, reading.gpu.sku, reading.lost) == ("7a3b42f6b8d10e6a", "AMD Instinct MI300X", None)
    assert (reading.memory_bytes, reading.utilization_percent, reading.resource) == (192 * 2**30, 0, "amd.com/gpu")
    assert (reading.pcie_width, reading.pcie_max_width, reading.pcie_replays) == (8, 16, 3)
    assert reading.vbios_version == "113-M3000100-102"
    assert (reading.ecc.corrected, reading.ecc.uncorrected) == (7, 1)
    assert reading.temperatures == {
        "core": Temperature(celsius=61.5, slowdown=100, shutdown=110),
        "memory": Temperature(celsius=40, slowdown=105, shutdown=115),
    }


def test_what_a_card_lacks_is_unknown(host):
    host.add_device(GPU, AMD, 0x67DF, 0x0300, driver="amdgpu")
    host.set(GPU, {"unique_id": "0" * 16, "hwmon/hwmon0/temp1_input": 45_000, "hwmon/hwmon0/temp1_crit": 0})
    reading = read(host)
    assert (reading.gpu.uuid, reading.gpu.sku, reading.memory_bytes) == (None, "AMD 1002:67df", None)
    assert (reading.temperatures, reading.ecc) == ({"core": Temperature(celsius=45)}, EccCounts())


def test_an_mi300a_has_no_memory_of_its_own_so_its_use_is_unknown(host):
    host.add_amd(GPU)
    host.set(GPU, {"device": "0x74a0", "mem_info_vram_total": 0, "mem_info_vram_used": 0})
    reading = read(host)
    assert (reading.memory_bytes, reading.memory_used_bytes, reading.utilization_percent) == (None, None, 0)


def test_a_card_in_reset_is_unknown_and_not_lost(host):
    sensor = host.add_amd(GPU) / "hwmon/hwmon4/temp2_input"
    host.set(GPU, {"ras/umc_err_count": "Query currently inaccessible", "hwmon/hwmon4/temp3_input": 511_000})
    sensor.unlink()
    sensor.mkdir()  # It opens, and fails on read.
    reading = read(host)
    assert (reading.lost, reading.ecc, reading.temperatures) == (None, EccCounts(), {})


def test_a_card_off_the_bus_is_lost_and_not_asked(host):
    host.add_amd(GPU)
    host.drop(GPU)
    reading = read(host)
    assert reading.lost and reading.temperatures == {}


def test_the_clock_and_power_come_from_whichever_files_the_card_has(host):
    host.add_amd(GPU)
    host.set(GPU, {"hwmon/hwmon4/freq1_input": 2_100_000_000, "hwmon/hwmon4/power1_input": 701_250_000})
    assert (read(host).clock_mhz, read(host).power_watts) == (2100, 701)
    host.set(GPU, {"hwmon/hwmon4/freq1_input": 0, "hwmon/hwmon4/power1_average": 540_000_000})
    assert (read(host).clock_mhz, read(host).power_watts) == (None, 540)


def test_a_suspended_card_is_not_asked(host):
    host.add_amd(GPU)
    host.set(GPU, {"power/runtime_status": "suspended"})
    reading = read(host)
    assert (reading.lost, reading.clock_mhz, reading.power_watts, reading.temperatures) == (None, None, None, {})
