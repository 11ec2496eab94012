"""The benchmark's bookkeeping, on a made-up trace whose answers are plain."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.processes

SCRIPT = Path(__file__).parents[2] / "benchmarks/trace_replay.py"


def classed(part, description):
    return {"Level": "Software Failure" if part == "Tool" else "Hardware Failure", "Class": part, "Desc": description}


def replay(tmp_path, faults):
    """The lines printed. The script fails if the report disagrees with the direct computation."""
    records = [
        {"node_id": node, "event_time": day, "event_type": kind, "fault_type": classed(part, description)}
        for node, start, end, part, description in faults
        for day, kind in ((start, "fault_start"), (end, "fault_end"))
    ]
    (trace := tmp_path / "trace.json").write_text(json.dumps(records))
    argv = [sys.executable, SCRIPT, trace, "--nodes", "5", "--max-cordoned", "1"]
    output = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    return {" ".join(line.split()) for line in output.splitlines()}


def test_each_fault_is_counted_as_cordoned_or_given_a_reason(tmp_path):
    faults = [
        ("a", 1, 3, "GPU", "GPU Lost"),
        ("b", 2, 2.5, "GPU", "GPU PCI link width low"),
        ("b", 4, 5, "GPU", "nvidia-smi Timeout"),
        ("c", 4, 5, "GPU", "A new class"),
        ("d", 1, 6, "Fan", "Redundancy Lost"),
        ("d", 2, 2.0005, "NIC", "NIC Lost"),
        ("e", 1, 6, "Tool", "GPU Lost"),
    ]
    assert replay(tmp_path, faults) >= {
        "GPU GPU Lost 1 1 1 1 x after 0 s",
        "GPU GPU PCI link width low 1 1 0 1 x the budget was spent",
        "GPU nvidia-smi Timeout 1 1 1 1 x after 300 s",
        "GPU A new class 1 0 0 1 x no symptom that the agent can see",
        "Fan Redundancy Lost 1 1 0 1 x no spare fan: only redundancy-lost",
        "NIC NIC Lost 1 0 0 1 x the card is gone: no incident in its 43 s",
        "Total 6 4 2",
        "Failures with an incident: 66.7%",
        "Cordons of a node with no fault open: 0",
        "Node-hours out: 72, of which 0.2 with no fault open",
    }


def test_the_report_of_a_replay_agrees_with_arithmetic_on_the_trace(tmp_path):
    faults = [
        ("a", 1, 3, "GPU", "GPU DBE(Double Bit ECC) > Threshold"),
        ("a", 2, 3, "GPU", "GPU Lost"),
        ("b", 4, 7, "GPU", "GPU device unknow error"),
        ("c", 1, 2, "GPU", "GPU Temperature High"),
        ("c", 9, 10, "GPU", "GPU Temperature High"),
        ("d", 6, 7, "GPU", "GPU P2P Bandwidth Low"),
    ]
    # 8 GPUs for two days and 10 minutes, three days and 10 minutes, and a day less 2 minutes up to the trace's end.
    assert replay(tmp_path, faults) >= {"whole faults 4 4 yes", "whole gpu_hours_lost 1,154.40 1,154.40 yes"}


def test_so_does_that_of_ports_and_supplies(tmp_path):
    faults = [
        *(("a", day, day + 0.5, "Parameter Plane Cable", "Link Down") for day in (1, 3, 5)),
        ("b", 7, 8, "NIC", "NIC Lost"),
        ("c", 1, 2, "NIC", "NIC Link Speed low"),
        ("d", 1, 9, "Power Supply", "Power Supply Failure detected"),
    ]
    assert replay(tmp_path, faults) >= {"Total 6 6 4", "whole faults 4 4 yes", "Repeat offenders released by hand: 1"}
