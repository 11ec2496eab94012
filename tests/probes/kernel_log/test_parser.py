import json
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_watchdog.model.events.logged import Category, Cordon, Recovery
from gpu_watchdog.probes.kernel_log.parser import Parser
from gpu_watchdog.probes.kernel_log.records import Record
from gpu_watchdog.probes.kernel_log.verdicts import table, verdict_on
from support.host import parse, xid

VECTORS = [json.loads(line) for line in Path(__file__).with_name("kernel-lines.jsonl").read_text().splitlines()]
LINES = [vector["line"] for vector in VECTORS]
FAULT = xid(79, detail="GPU has fallen off the bus.")
LINK = "XC0 i0 Link 06 (0x004305c6 0x00000000)"
AMD = "amdgpu 0000:66:00.0: amdgpu:"
TAIL = "NVRM: fallen off the bus and is not responding to commands."


@pytest.mark.parametrize("vector", VECTORS, ids=range(len(VECTORS)))
def test_each_vector_is_read_as_expected(vector):
    record = parse(vector["line"])
    assert {name: getattr(record, name, None) for name in vector["expect"]} == vector["expect"]


@pytest.mark.parametrize(
    "prefix",
    [
        "<4>[  12.000001] ",
        "kern  :warn  : [  12.000001] ",
        "kern  :err   : 2025-10-07T10:17:15,145363-04:00 ",
        "[   12.000001] gpu-07 kernel: ",
        "2025-08-19T21:06:44+0000 gpu-07.example.org kernel: ",
        "Mar 04 02:17:55.123456 gpu-07 kernel: ",
        "Mar  4 02:17:55 gpu-07 kern.warn kernel: [   12.000001][ T2871] ",
        "april 24 16:22:15 n1 kernel: ",
        "Thu 2025-04-24 16:22:15 WITA n1 kernel: ",
        "4月 24 16:22:15 n1 kernel: ",
        " 4月 24 16:22:15 n1 kernel: [   12.000001] ",
        "24. Apr 16:22:15 n1 kernel: ",
        "févr. 24 16:22:15 n1 kernel: ",
        "f\ufffdvr. 24 16:22:15 n1 kernel: ",
        "апр  4 16:22:15 n1 kernel: ",
        "أبريل 24 16:22:15 n1 kernel: ",
        "Thg 4 24 16:22:15 n1 kernel: ",
        "huhti 24 16.22.15 n1 kernel: ",
        "2025年4月24日 16時22分15秒 n1 kernel: ",
        "2025년 04월 24일 (목) 오후 04시 22분 15초 n1 kernel: ",
        "Thu 2025-04-24 16:22:15 CEST n1 kernel: ",
        "Thu Apr 24 16:22:15 UTC 2025 n1 kernel: ",
        "04/24/2025 4:22:15 PM n1 kernel: ",
        "16:22:15 24.04.2025 n1 kernel: ",
        "24/Apr/2025:16:22:15 +0200 n1 kernel: ",
        "20250424T162215Z n1 kernel: ",
        "1745511735.123456 n1 kernel: ",
        "1745511735 kernel: ",
        "2025-04-24 16:22:15,123 ",
        "[2025-04-24 16:22:15] n1 kernel: ",
        "<4>1 2025-04-24T16:22:15.123456+02:00 n1 kernel - - - ",
        "<4>1 2025-04-24T16:22:15Z n1 kernel - - -  [   12.000001] ",
        '<4>1 2025-04-24T16:22:15Z n1 kernel - - [meta sequenceId="7"] \ufeff',
        "[Do Apr 24 16:22:15 2025] ",
        "[木  4月 24 16:22:15 2025] ",
        "[lun. févr. 24 16:22:15 2025] ",
        "[Apr24 16:22] ",
        "[   12.000001 <    0.000412>] ",
        "[   12.000001 <    0.000412>] n1 kernel: ",
        "\ufeffApr 24 16:22:15 n1 kernel: ",
    ],
)
@pytest.mark.parametrize("end", ["", "\r"])
def test_other_common_prefixes_are_understood(prefix, end):
    assert parse(prefix + FAULT + end).text == FAULT
    if "kernel" in prefix:
        for tag in ("mallory", "mallory[12]", "mallory: kernel", "mallory kernel", "a: 1:00:00 n1 kernel"):
            # With no host in the line, the first of two words reads as one.
            if "n1" in prefix or "gpu-07" in prefix or tag != "mallory kernel":
                assert parse(prefix.replace("kernel", tag) + FAULT) is None


@pytest.mark.parametrize(
    "line",
    [
        f"12,7,100,-;{FAULT}",
        f"8,7,100,-;4,8,100,-;{FAULT}",
        f"4,7,100,-;kernel: {FAULT}",
        f"6,7,100,-;a.out[9]: segfault at 0 in x\\x0a{FAULT}",
        f"6,7,100,-;eth0: up\n {FAULT}",
        f"Mar  4 02:17:55 gpu-07 mallory[12]: {FAULT}",
        f"Mar  4 02:17:55 gpu-07 mallory: kernel: {FAULT}",
        f"Mar  4 02:17:55 mallory: kernel: {FAULT}",
        f"Mar  4 02:17:55 gpu-07 kernel[12]: {FAULT}",
        f"Mar  4 02:17:55 gpu-07 {FAULT}",
        f"Mar  4 02:17:55 gpu-07 mallory: {TAIL}",
        f"Mar  4 02:17:55 gpu-07 kernel: a.out[9]: segfault at 0 in x#012{FAULT}",
        f"[  12.000001] Out of memory: Killed process 9 ({FAULT})",
        f"               {FAULT}",
        f"                             Mar  4 02:17:55 gpu-07 kernel: {FAULT}",
        f"april 24 16:22:15 UTC {FAULT}",
        f"1745511735.123456 10.20.30.40 {FAULT}",
        f"<12>april 24 16:22:15 n1 kernel: {FAULT}",
        f"april 24 16:22:15 n1 user.notice kernel: {FAULT}",
        f"user  :warn  : [Do Apr 24 16:22:15 2025] {FAULT}",
        f"<12>1 2025-04-24T16:22:15Z n1 kernel - - - {FAULT}",
        f"<4>1 2025-04-24T16:22:15Z n1 kernel 12 - - {FAULT}",
        f"<4>1 2025-04-24T16:22:15Z n1 mallory - - - kernel: {FAULT}",
        f"[Do Apr 24 16:22:15 2025] a.out[9]: 16:22:15 n1 kernel: {FAULT}",
        f"{AMD} Process information: process GPU reset(1) succeeded! pid 9",
        f"{AMD} [gfxhub] page fault (for process device lost from bus! pid 9)",
    ],
)
def test_nothing_else_can_pose_as_the_driver(line):
    assert parse(line) is None


@pytest.mark.parametrize(
    ("code", "name", "detail"),
    [
        (145, "a, Fatal XC0 i0", f"RLW_SRC_TRACK Nonfatal {LINK}"),
        (149, "a, Nonfatal XC0", f"NETIR Fatal {LINK}"),
        (154, "a,  to 0x2 (", "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"),
        (94, "a, D-RST: Yes", "Contained: SM (0x1). RST: No, D-RST: No"),
        (13, "a, pid=1, ", "Graphics Exception"),
        (13, "): 79, ", "Graphics Exception"),
    ],
)
def test_a_process_name_cannot_change_the_verdict(code, name, detail):
    record, honest = (parse(xid(code, detail=detail, pid=7, name=each)) for each in (name, "python3"))
    assert (record.code, record.pid, verdict_on(record)) == (code, 7, verdict_on(honest))


def test_a_message_split_over_three_lines_keeps_its_address():
    parser = Parser()
    head, middle = "NVRM: The NVIDIA GPU 0000:2a:00.0", "NVRM: (PCI ID: 10de:2330) installed in this system has"
    records = [parser.feed(f"Mar  4 02:17:55 gpu-07 kernel: {line}") for line in (head, middle, TAIL, TAIL)]
    assert [record and (record.pci, verdict_on(record).cordon) for record in records] == [
        None,
        None,
        ("0000:2a:00.0", "yes"),
        (None, "no"),
    ]


@pytest.mark.parametrize(
    ("line", "recovery", "cordon"),
    [
        (xid(13), "restart_app", "no"),
        (xid(31), "restart_app", "no"),
        (xid(43), "none", "no"),
        (FAULT, "reboot_node", "yes"),
        (xid(203), "investigate", "no"),
        (xid(94, detail="Contained: SM (0x1). RST: No, D-RST: No"), "restart_app", "on_repeat"),
        (xid(94, detail="Contained: SM (0x1). RST: No, D-RST: Yes"), "reset_gpu", "yes"),
        (xid(144, detail=f"SAW_MVB  Fatal   {LINK}"), "reset_gpu", "yes"),
        (xid(150, detail=f"MSE_DEGRADED Nonfatal {LINK}"), "investigate", "no"),
        (xid(154, detail="GPU recovery action changed from 0x2 (Reboot) to 0x0 (None)"), "none", "no"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x1 (Reset)"), "reset_gpu", "yes"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)"), "reboot_node", "yes"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)"), "investigate", "no"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)"), "reset_gpu", "yes"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x5 (Recover IMEX)"), "investigate", "no"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x6 (Bus Reset)"), "reboot_node", "yes"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x7 (System Reboot)"), "reboot_node", "yes"),
        (xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x8 (Unknown)"), "investigate", "no"),
        (xid(64), "reset_gpu", "yes"),
        (xid(92), "investigate", "no"),
        (xid(156), "reset_gpu", "no"),
        ("nvidia-nvswitch0: SXid (PCI:0000:85:00.0): 12020, Fatal, egress", "reboot_node", "yes"),
        ("nvidia-nvswitch0: SXid (PCI:0000:85:00.0): 99999, Fatal, new", "reset_gpu", "yes"),
        ("nvidia-nvswitch0: SXid (PCI:0000:85:00.0): 12028, Non-fatal, PRIV", "investigate", "no"),
        ("amdgpu 0000:66:00.0: amdgpu: GPU reset(2) failed", "reboot_node", "yes"),
        ("amdgpu 0000:66:00.0: amdgpu: GPU reset begin!", "restart_app", "no"),
        ("amdgpu 0000:66:00.0: amdgpu: 1 uncorrectable hardware errors detected in umc block", "reset_gpu", "yes"),
        ("amdgpu 0000:66:00.0: amdgpu: 1 correctable hardware errors detected in umc block", "none", "no"),
        ("pcieport 0000:40:01.1: AER: Uncorrected (Fatal) error received: 0000:41:00.0", "reboot_node", "yes"),
        ("nvidia 0000:41:00.0: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=x", "investigate", "no"),
    ],
)
def test_the_verdict_follows_the_table_and_the_text(line, recovery, cordon):
    verdict = verdict_on(parse(line))
    assert (verdict.recovery, verdict.cordon) == (recovery, cordon)


@pytest.mark.parametrize("tag", ["", "amdgpu: ", "[drm] *ERROR* ", "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* "])
@pytest.mark.parametrize(
    ("message", "kind", "cordon"),
    [
        ("device lost from bus!", "fallen_off_bus", "yes"),
        ("GPU mode1 reset failed", "amdgpu_reset", "yes"),
        ("ASIC reset failed with error, -121 for drm dev, 0000:66:00.0", "amdgpu_reset", "yes"),
        ("resume of IP block <psp> failed -62", "amdgpu_reset", "yes"),
        ("amdgpu_device_ip_resume failed (-62).", "amdgpu_reset", "yes"),
        ("GPU Recovery Failed: -19", "amdgpu_reset", "yes"),
        ("GPU reset begin!. Source:  3", "amdgpu_reset", "no"),
        ("This GPU is in BAD status.", "amdgpu_ras", "yes"),
        ("RAS records:130 exceed threshold:128, GPU will not be initialized. Replace this GPU", "amdgpu_ras", "yes"),
        ("Fatal error during GPU init", "init_failed", "on_repeat"),
        ("GPU recovery disabled.", "recovery_needed", "no"),
    ],
)
def test_amdgpu_is_understood_in_each_of_its_forms(tag, message, kind, cordon):
    record = parse(f"amdgpu 0000:66:00.0: {tag}{message}")
    assert (record.kind, record.pci, verdict_on(record).cordon) == (kind, "0000:66:00.0", cordon)


@pytest.mark.parametrize("start", ["NVRM: someFunction_IMPL: ", "NVRM: GPU3 someFunction_GH100: ", "NVRM: "])
@pytest.mark.parametrize(
    ("message", "recovery", "cordon"),
    [
        ("Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from x", "reset_gpu", "no"),
        ("Check failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from x", "reset_gpu", "no"),
        ("uvm encountered global fatal error 0x60, requiring os reboot to recover.", "reboot_node", "yes"),
        ("Failed to update Rx Detect Link mask!", "reboot_node", "no"),
        ("Getting peer1's postRxDetLinkMask failed!", "reboot_node", "no"),
    ],
)
def test_what_nvidia_asks_for_without_an_xid(start, message, recovery, cordon):
    verdict = verdict_on(parse(start + message))
    assert (verdict.recovery, verdict.cordon) == (recovery, cordon)


def test_the_alarming_lines_of_healthy_machines_are_no_faults():
    assert [
        line for line in Path(__file__).with_name("harmless-lines.txt").read_text().splitlines() if parse(line)
    ] == []


def test_a_count_of_zero_is_no_error():
    assert parse("amdgpu 0000:66:00.0: amdgpu: 0 uncorrectable hardware errors detected in total in umc block") is None


def test_the_tables_hold_only_known_words_and_never_cordon_for_a_job():
    for row in [*table("xid").values(), *table("sxid").values()]:
        assert row.category in get_args(Category) and row.recovery in get_args(Recovery)
        assert row.cordon in (("no",) if row.category == "application" else get_args(Cordon))


@pytest.mark.parametrize("kind", ["xid", "sxid"])
def test_the_advice_for_a_code_that_can_cordon_names_a_cure(kind):
    for code in table(kind):
        verdict = verdict_on(Record(kind, "0000:3b:00.0", code))
        advice = verdict.advice.lower()
        if verdict.cordon != "no":
            assert "reboot the node" in advice and "needs no action" not in advice
            by_reset = kind == "xid" and verdict.recovery != "reboot_node"
            assert ("reset the gpu" in advice) == ("gpu-watchdog pause" in advice) == by_reset


_pieces = st.builds(
    lambda line, start, end: line[start:end], st.sampled_from(LINES), st.integers(0, 60), st.integers(0, 250)
)
_floods = st.builds(str.__mul__, st.sampled_from([*"9 [,:.a(\n", " to 0x", "Fatal ", "NVRM: ", "٣"]), st.just(100_000))


@pytest.mark.timeout(60)
@settings(max_examples=settings().max_examples * 10)
@given(st.sampled_from(LINES), st.integers(0, 200), st.lists(_pieces | _floods | st.text(max_size=10), max_size=3))
def test_no_line_crashes_or_stalls_the_parser(line, cut, inserted):
    if record := parse(line[:cut] + "".join(inserted) + line[cut:]):
        assert record.kind == "xid_header" or verdict_on(record).advice
        assert record.text.isprintable() and len(record.text) <= 400
        assert (record.process or "").isprintable()
