"""The captures benchmark's parts, on small made-up captures. A whole run takes minutes, so none is made here."""

import asyncio
import importlib
import json
import subprocess
import sys
import time
from contextlib import aclosing
from pathlib import Path

import pytest

from support.parts import eventually

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MIB = 2**20

TEXT = """
==============NVSMI LOG==============

Driver Version                    : 600.1 [Deprecated; use KMD Version instead]
KMD Version                       : 600.1

Attached GPUs                     : 1
GPU 00000008:0A:00.0
    Product Name                  : NVIDIA X1
    MIG Mode
        Current                   : Disabled
    GPU UUID                      : GPU-00000000-0000-0000-0000-000000000000
    GPU Recovery Action           : None
    PCI
        Device Id                 : 0x123410DE
        GPU Link Info
            PCIe Generation
                Max               : 5
            Link Width
                Max               : 16x
                Current           : 16x
        Replays Since Reset       : 7
    Performance State             : P8
    Clocks Event Reasons
        Idle                      : Active
        HW Slowdown               : Not Active
            HW Thermal Slowdown   : Not Active
    FB Memory Usage
        Total                     : 1000 MiB
        Used                      : 3 MiB
    Compute Mode                  : Default
    Utilization
        GPU                       : 0 %
    ECC Errors
        Volatile
            SRAM Uncorrectable    : 0
            DRAM Correctable      : N/A
        Aggregate
            SRAM Correctable      : 2
            DRAM Correctable      : 3
    Remapped Rows                 : N/A
    Temperature
        GPU Current Temp          : 30 C
        GPU T.Limit Temp          : 55 C
        GPU Shutdown T.Limit Temp : -7 C
        GPU Slowdown T.Limit Temp : -3 C
        Memory Current Temp       : N/A
    GPU Power Readings
        Average Power Draw        : N/A
        Instantaneous Power Draw  : 69.62 W
        Current Power Limit       : 700.00 W
    Clocks
        SM                        : 345 MHz
    Max Clocks
        SM                        : 1980 MHz
    Fabric
        State                     : Completed
        Status                    : Success
        Health
            Bandwidth             : Full
            Route Unhealthy       : False
    Processes                     : None
"""
XML = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v13.dtd">
<nvidia_smi_log><driver_version>600.1</driver_version><attached_gpus>1</attached_gpus>
<gpu id="00000008:0A:00.0">
<product_name>NVIDIA X1</product_name><mig_mode><current_mig>Disabled</current_mig></mig_mode>
<uuid>GPU-00000000-0000-0000-0000-000000000000</uuid><gpu_recovery_action>None</gpu_recovery_action>
<pci><pci_device_id>123410DE</pci_device_id><replay_counter>7</replay_counter><pci_gpu_link_info><link_widths>
<max_link_width>16x</max_link_width><current_link_width>16x</current_link_width></link_widths></pci_gpu_link_info></pci>
<performance_state>P8</performance_state>
<clocks_event_reasons><clocks_event_reason_gpu_idle>Active</clocks_event_reason_gpu_idle></clocks_event_reasons>
<fb_memory_usage><total>1000 MiB</total><used>3 MiB</used></fb_memory_usage>
<compute_mode>Default</compute_mode><utilization><gpu_util>0 %</gpu_util></utilization>
<ecc_errors><volatile><sram_uncorrectable>0</sram_uncorrectable><dram_correctable>N/A</dram_correctable></volatile>
<aggregate><sram_correctable>2</sram_correctable><dram_correctable>3</dram_correctable></aggregate></ecc_errors>
<remapped_rows>N/A</remapped_rows>
<temperature><gpu_temp>30 C</gpu_temp><gpu_temp_tlimit>55 C</gpu_temp_tlimit><memory_temp>N/A</memory_temp>
<gpu_temp_max_tlimit_threshold>-7 C</gpu_temp_max_tlimit_threshold>
<gpu_temp_slow_tlimit_threshold>-3 C</gpu_temp_slow_tlimit_threshold></temperature>
<gpu_power_readings><average_power_draw>69.62 W</average_power_draw><instant_power_draw>71.00 W</instant_power_draw>
<current_power_limit>700.00 W</current_power_limit></gpu_power_readings>
<clocks><sm_clock>345 MHz</sm_clock></clocks><max_clocks><sm_clock>1980 MHz</sm_clock></max_clocks>
<fabric><state>Completed</state><status>Success</status>
<health><bandwidth>Full</bandwidth><route_unhealthy>False</route_unhealthy></health></fabric>
<processes></processes>
</gpu>
</nvidia_smi_log>
"""
PCI = "0008:0a:00.0"
VALUES = {"name": "NVIDIA X1", "pci": PCI, "uuid": "GPU-00000000-0000-0000-0000-000000000000", "mig": 0, "recovery": 0}
VALUES |= {"width": 16, "max_width": 16, "replays": 7, "pstate": 8, "reasons": 1, "compute_mode": 0, "utilization": 0}
VALUES |= {"memory": 1000 * MIB, "used": 3 * MIB, "uncorrected": 0, "lifetime_corrected": 5}
VALUES |= {"celsius": 30, "margin": 55, "limits": (None,) * 4, "t_limits": (-7, -3, None, None)}
VALUES |= {"fabric_state": 3, "fabric_status": 0, "fabric_mask": 0x22}
VALUES |= {"mhz": 345, "max_clock.1": 1980, "milliwatts": 69_620, "max_milliwatts": 700_000}

MIG = """\
        Current                   : Enabled
    MIG Device
        GPU Instance ID           : 2
        Compute Instance ID       : 1
        Shared FB Memory Usage
            Total                 : 400 MiB
            Used                  : 1 MiB
"""
PROCESSES = """\
    Processes
        GPU instance ID           : N/A
        Compute instance ID       : N/A
        Process ID                : 10
            Type                  : C+G
            Name                  : /usr/bin/a-compositor-with-a-long-name --flag
        GPU instance ID           : 2
        Compute instance ID       : 1
        Process ID                : 11
            Type                  : C
            Name                  : ./train
"""
LISTS = """\
# nvidia-smi -L
GPU 0: NVIDIA X1 (UUID: GPU-0)
  MIG 1c.3g.4gb  Device  0: (UUID: MIG-0)
# nvidia-smi nvlink -s
GPU 0: NVIDIA X1 (UUID: GPU-0)
\t Link 0: 25 GB/s
\t Link 1: <inactive>
"""
SPLIT = TEXT.replace("        Current                   : Disabled\n", MIG)
BUSY = SPLIT.replace("    Processes                     : None\n", PROCESSES)


@pytest.fixture
def captures(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("captures")


@pytest.fixture
def read(captures, tmp_path):
    def read(content):
        (folder := tmp_path / "captures").mkdir(exist_ok=True)
        (folder / "node").write_bytes(content if isinstance(content, bytes) else content.encode())
        for name in ("LICENSE", "README.md", ".hidden"):
            (folder / name).write_text("Not a capture.")
        (capture,) = captures.read_folder(folder)
        return capture

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("text", [TEXT, XML], ids=["text", "xml"])
def test_both_formats_give_the_same_readings_and_leave_out_what_is_not_available(read, text, newline, encoding):
    capture = read(text.replace("\n", newline).encode(encoding))
    assert [(card.values, card.device_id) for card in capture.idle] == [(VALUES, 0x1234)]
    assert capture.driver == "600.1"


def test_a_second_report_is_the_load_and_other_commands_add_links_and_mig_profiles(read):
    capture = read(f"{LISTS}# idle{SPLIT}# load{BUSY}# csv\nname, uuid\n")
    (idle,), (load,) = capture.idle, capture.load
    assert capture.own_load and load.has_job and not idle.has_job
    assert load.values["links"] == [1, 0]
    assert [(each.ids, each.profile, each.memory) for each in load.instances] == [((2, 1), "1c.3g.4gb", 400 * MIB)]
    assert [(each.pid, each.kind, each.name, each.instance) for each in load.processes] == [
        (10, "C+G", "a-compositor-wi", None),
        (11, "C", "train", (2, 1)),
    ]


def test_a_supplied_load_keeps_the_limits_and_invents_no_reading(read, captures):
    capture = read(XML.replace("<gpu_util>0 %", "<gpu_util>N/A"))
    (idle,), (load,) = capture.idle, capture.load
    assert load.has_job and not capture.own_load
    assert load.values.keys() == idle.values.keys() and "utilization" not in load.values
    assert (load.values["celsius"], load.values["reasons"]) == (45, 0x4)
    assert (load.values["mhz"], load.values["milliwatts"]) == (1980, 700_000)
    assert captures.thresholds(load.values) == {"core": {"warning": 83, "critical": 88}}


def test_equal_uuids_are_made_distinct(read):
    second = TEXT[TEXT.index("GPU 00000008") :].replace("00000008:0A", "00000009:0A")
    cards = read(TEXT.replace(": 1\n", ": 2\n") + second).idle
    assert len({card.values["uuid"] for card in cards}) == 2


def test_absolute_limits_give_the_documented_thresholds(captures):
    values = {"celsius": 40, "memory_celsius": 40, "limits": (99, 96, 94, 88)}
    assert captures.thresholds(values) == {
        "core": {"warning": 88, "critical": 96},
        "memory": {"warning": 89, "critical": 94},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not the output of `nvidia-smi -q`"),
        (bytes(range(256)), "not the output of `nvidia-smi -q`"),
        ("<html></html>", "not the output of `nvidia-smi -q`"),
        (XML[:900], "the XML is cut short or damaged"),
        (TEXT[:900], "GPU 0 lacks its address, name or processes"),
        (TEXT.replace(": 1\n", ": 2\n"), "it lists 1 of 2 attached GPUs"),
        (TEXT * 3, "it holds 3 reports"),
        (TEXT + TEXT.replace("0A:00", "0B:00"), "its two reports list different GPUs"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_is_named_with_its_problem(read, captures, content, message):
    with pytest.raises(captures.CaptureError, match=f"node: {message}"):
        read(content)


@pytest.mark.parametrize("text", [LISTS + BUSY, XML], ids=["text", "xml"])
def test_a_file_cut_anywhere_is_read_or_refused(read, captures, text):
    for length in range(0, len(text), 11):
        try:
            assert read(text[:length]).idle[0].values["celsius"] == 30
        except captures.CaptureError:
            assert length < len(text) - 1


@pytest.mark.parametrize(("name", "message"), [("", "no captures"), ("absent", "not a folder")])
@pytest.mark.processes
def test_the_command_refuses_a_folder_without_captures(tmp_path, name, message):
    done = subprocess.run([sys.executable, BENCHMARKS / "captures.py", tmp_path / name], capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


async def test_the_real_agent_reports_a_captures_readings(read, captures, tmp_path, nvml_libraries, cli, connect):
    machine = captures.Machine(capture := read(LISTS + BUSY), tmp_path / "machine", nvml_libraries)
    config = {"state_dir": str(tmp_path / "state"), "agent": machine.nvml.agent_config}
    await (bus := connect(config)).prepare()
    cli.start("agent", config=config, env=machine.nvml.env)

    async def latest():
        record = await bus.get("reports", "gpu-01")
        return record and (report := json.loads(record.value))["gpus"] and report

    async def too_hot():
        return f"temperature/{PCI}/core/critical" in json.dumps((await latest())["conditions"])

    report = await eventually(latest)
    assert not captures.wrong_in_report(capture.idle, report)
    assert (11, "train") in [(owner["pid"], owner["process"]) for owner in report["gpus"][0]["owners"]]
    report["thresholds"][PCI]["core"]["critical"] += 1
    report["gpus"][0]["ecc"]["corrected"] = 0
    assert [problem.split()[1] for problem in captures.wrong_in_report(capture.idle, report)] == [
        "corrected:",
        "thresholds:",
    ]
    machine.overheat()
    await eventually(too_hot)
    machine.nvml.close()


def test_a_wrong_row_of_gpus_is_noticed(read, captures):
    cards = read(XML).idle
    row = {"pci": PCI, "sku": "NVIDIA X1", "health": "healthy", "state": "free"}
    row |= {"memory_bytes": 1000 * MIB, "memory_left_bytes": 1000 * MIB}
    assert not captures.wrong_in_rows(cards, [row])
    for change in ({"sku": "X2"}, {"health": "degraded"}, {"state": "in use"}, {"memory_left_bytes": 1001 * MIB}):
        assert captures.wrong_in_rows(cards, [row | change])
    assert captures.wrong_in_rows(cards, [row, row | {"pci": None}])


async def test_the_clock_moves_the_times_of_what_the_bus_stores_afterwards(captures, nats_server, connect, tmp_path):
    clock = await captures.FleetClock(tmp_path, nats_server.port).start()
    bus = connect({"bus": {"url": clock.url}})
    await bus.prepare()
    for name in ("before", "after"):
        await bus.append("events.n.a.b", name.encode(), name)
        for bucket in ("engine", "reports"):
            await bus.put(bucket, name, name.encode())
        await asyncio.sleep(0.01)
        clock.advance(3600)
    async with aclosing(bus.read()) as batches:
        entries = []
        while len(entries) < 2:
            entries += (await anext(batches)).entries
    found = [(entry.payload, entry.time) for entry in entries]
    for bucket in ("engine", "reports"):
        found += [((record := await bus.get(bucket, name)).value, record.time) for name in ("before", "after")]
    await bus.close()
    await clock.close()
    assert [(value, round((at - time.time()) / 3600)) for value, at in found] == [(b"before", 0), (b"after", 1)] * 3
