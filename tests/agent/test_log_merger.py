import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_watchdog.agent.log_merger import MAX_OCCURRENCES, NVML_HOLD, QUIET, REDUNDANT_FOR, LogMerger, LogState
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.conditions import follow
from gpu_watchdog.model.snapshot import Gpu
from support.host import parse, xid

A, B = Gpu(index=0, uuid="GPU-a", pci="0000:3b:00.0"), Gpu(index=1, uuid="GPU-b", pci="0000:3c:00.0")
ROOT_PORT, PORT_A = "0000:30:01.0", "0000:3a:00.0"
FATAL, NONFATAL = (f"NETIR {level} XC0 i0 Link 06 (0x004305c6)" for level in ("Fatal", "Nonfatal"))
SXID = "nvidia-nvswitch2: SXid (PCI:0000:c6:00.0): 20034,"
AMD = "amdgpu 0000:3b:00.0: amdgpu:"
BEGIN, SUCCEEDED = f"{AMD} GPU reset begin!", f"{AMD} GPU reset(1) succeeded!"
MODE1_FAILED = f"{AMD} GPU mode1 reset failed"
UNCORRECTED = f"{AMD} 1 uncorrectable hardware errors detected in umc block"
HEADER = "NVRM: GPU at PCI:0000:3b:00: GPU-a"
RESET_REQUIRED = "NVRM: nvCheckOkFailedNoLog: Check failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062)"
UVM_FATAL = "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover."
ASKS_FOR_REBOOT = xid(154, detail="GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")


def new_merger(state=None):
    merger = LogMerger("gpu-07", {"rack": "r12"}, state)
    merger.know([A, B], {A.pci: [ROOT_PORT, PORT_A], B.pci: [ROOT_PORT]})
    return merger


@pytest.fixture
def merger():
    return new_merger()


def log(merger, now, *lines):
    merger.add(filter(None, map(parse, lines)), now)
    return merger.flush(now)


def settle(merger):
    events = []
    while merger.due is not None:
        events += merger.flush(merger.due)
    return events


def brief(events):
    return [getattr(event, "level", None) or getattr(event, "code", event.type) for event in events]


def test_the_first_xid_goes_out_at_once_with_its_verdict(merger):
    (event,) = log(merger, 0, xid(31, pid=42, name="train"))
    assert (event.gpu, event.labels, event.first, event.count) == (A, {"rack": "r12"}, True, 1)
    assert (event.category, event.cordon, event.blame()) == ("application", "no", "application")
    assert describe(Event.of(event, 0)) == "GPU 0 logged Xid 31 (GPU page fault) in train (pid 42)"
    assert settle(merger) == []


def test_an_xid_at_an_unknown_address_is_still_published(merger):
    (event,) = log(merger, 0, xid(79, "0000:99:00.0"))
    assert (event.gpu, event.cordon, event.blame()) == (Gpu(pci="0000:99:00.0"), "yes", "hardware")


def test_800_000_repeats_give_a_handful_of_events_in_flat_memory(merger):
    batch, events, sizes = [parse(xid(13, pid=1000 + pid)) for pid in range(1000)], [], set()
    for step in range(800):
        merger.add(batch, step * 4.5)
        events += merger.flush(step * 4.5)
        sizes.add(len(merger.state.model_dump_json()))
    events += settle(merger)
    assert [event.first for event in events] == [True, False, False, False, False]
    assert sum(event.count for event in events) == events[-1].total == 800_000
    assert max(sizes) < 400


def test_many_kinds_stay_bounded_and_do_not_hide_a_grave_fault(merger):
    events = []
    for number in range(2000):
        events += log(merger, 0, xid(1000 + number, f"{number:04x}:01:00.0"))
    assert len(merger.state.occurrences) == len(events) == MAX_OCCURRENCES + 1
    assert [(event.code, event.gpu) for event in log(merger, 0, xid(79))] == [(79, A)]
    assert sum(event.count for event in events + settle(merger)) == 2000


def test_a_repeat_after_a_quiet_minute_is_a_new_occurrence(merger):
    events = [event for now in (0, 1, 2 + QUIET) for event in log(merger, now, xid(94))]
    assert [(event.first, event.total) for event in events] == [(True, 1), (False, 2), (True, 1)]


def test_a_follow_up_names_its_own_process(merger):
    log(merger, 0, xid(31, pid=1))
    merger.add_xid(A.pci, 31, 5)
    log(merger, 5, xid(31, pid=2))
    assert [(event.pid, event.count) for event in settle(merger)] == [(2, 1)]


@pytest.mark.parametrize(
    ("event_type", "lines"),
    [
        ("xid.logged", [xid(79), "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."]),
        ("dropout.logged", ["NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."]),
        ("sxid.logged", [f"{SXID} Fatal, Link 41", f"{SXID} Severity 1 Engine instance 41", f"{SXID} Data {{0x1}}"]),
        (
            "init.failed",
            ["NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x25)", "NVRM: GPU 0000:3b:00.0: rm_init_adapter failed,"],
        ),
        (
            "ras.logged",
            [
                f"{AMD} uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
                f"{AMD} socket: 1, die: 2, 1 new uncorrectable hardware errors detected in umc block",
                f"{AMD} socket: 1, die: 2, 5 uncorrectable hardware errors detected in total in umc block",
            ],
        ),
        ("reset.logged", [BEGIN, f"{AMD} GPU reset succeeded, trying to resume"]),
        ("reset.logged", [MODE1_FAILED, f"{AMD} GPU reset(1) failed", f"{AMD} GPU reset end with ret = -62"]),
        ("dropout.logged", [f"{AMD} device lost from bus!", f"{AMD} GPU reset end with ret = -19"]),
        (
            "aer.logged",
            [
                f"pcieport {ROOT_PORT}: AER: Correctable error message received from {A.pci}",
                f"nvidia {A.pci}: PCIe Bus Error: severity=Correctable, type=Physical Layer",
            ],
        ),
    ],
)
def test_the_lines_of_one_fault_are_one_event(merger, event_type, lines):
    (event,) = [event for line in lines for event in log(merger, 0, line)] + settle(merger)
    assert (event.type, event.count) == (event_type, 1)
    assert event.summary().startswith("logged") and event.next_step()


def test_the_place_of_a_memory_error_is_no_second_occurrence(merger):
    assert [(event.code, event.first) for event in log(merger, 0, xid(48), xid(171))] == [(48, True), (171, False)]


@pytest.mark.parametrize("nvml_at", [-0.1, 5])
@pytest.mark.parametrize(("code", "detail"), [(48, "DBE"), (149, FATAL), (150, NONFATAL)])
def test_an_xid_from_nvml_and_the_log_is_one_event_with_the_text(merger, nvml_at, code, detail):
    events = []
    for now in sorted([0, nvml_at]):
        if now == nvml_at:
            merger.add_xid(A.pci, code, now)
            events += merger.flush(now)
        else:
            events += log(merger, now, xid(code, detail=detail, pid=42))
    (event,) = events + settle(merger)
    assert (event.count, event.pid, event.cordon) == (1, 42, "no" if detail == NONFATAL else "yes")


def test_an_xid_from_nvml_alone_goes_out_after_a_short_hold(merger):
    merger.add_xid(A.pci, 48, 0)
    assert merger.due == NVML_HOLD
    assert [(event.gpu, event.text, event.cordon) for event in merger.flush(NVML_HOLD)] == [(A, "", "yes")]
    assert log(merger, 1, xid(48)) + settle(merger) == []


def test_a_late_line_that_makes_an_xid_worse_is_published(merger):
    merger.add_xid(A.pci, 145, 0)
    events = merger.flush(NVML_HOLD) + log(merger, 1, xid(145, detail=FATAL))
    assert [(event.first, event.cordon) for event in events] == [(True, "no"), (True, "yes")]


def test_a_fatal_line_does_not_wait_behind_nonfatal_ones(merger):
    log(merger, 0, xid(149, detail=NONFATAL))
    assert [event.cordon for event in log(merger, 1, xid(149, detail=NONFATAL), xid(149, detail=FATAL))] == ["yes"]


@pytest.mark.parametrize(
    ("source", "gpus"), [(A.pci, [A]), ("0000:3b:00.1", [A]), (PORT_A, [A]), (ROOT_PORT, [None]), ("0000:05:00.0", [])]
)
def test_pcie_errors_count_only_on_the_path_of_a_gpu(merger, source, gpus):
    events = log(merger, 0, f"pcieport {source}: PCIe Bus Error: severity=Uncorrected (Fatal), type=x")
    assert [event.gpu for event in events] == gpus


def test_draining_sends_what_is_left_and_forgets(merger):
    log(merger, 0, xid(79))
    log(merger, 1, xid(79))
    assert [(event.first, event.count) for event in merger.drain()] == [(False, 1)]
    assert [event.first for event in log(merger, 2, xid(79))] == [True]


def test_a_contained_error_is_known_until_its_occurrence_ends(merger):
    log(merger, 0, xid(94), xid(95, B.pci))
    assert merger.contained() == [A.pci]
    settle(merger)
    assert merger.contained() == []


def test_only_the_reset_gpu_sends_what_it_owes_before_the_reset(merger):
    log(merger, 0, xid(48), xid(48, B.pci))
    log(merger, 1, xid(48), xid(48, B.pci))
    assert [(event.gpu, event.first, event.count) for event in merger.before_reset([A.pci])] == [(A, False, 1)]
    assert [(event.gpu, event.first) for event in log(merger, 2, xid(48)) + settle(merger)] == [(A, True), (B, False)]


def test_an_xid_after_a_header_is_no_repeat(merger):
    log(merger, 0, xid(48))
    assert [event.first for event in log(merger, 1, HEADER, xid(48))] == [True]


def test_a_fatal_xid_after_a_header_is_said_again_once_the_reset_is_noticed(merger):
    log(merger, 0, xid(48), HEADER, xid(119), xid(13), xid(119, B.pci))
    assert [(event.code, event.first, event.count) for event in merger.after_poll([A.pci, B.pci])] == [(119, False, 0)]
    assert merger.after_poll([A.pci]) == []


def test_a_poll_without_a_reset_settles_that_the_xid_came_before_any_later_one(merger):
    log(merger, 0, HEADER, xid(119))
    assert merger.after_poll([]) == merger.after_poll([A.pci]) == []


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([BEGIN, SUCCEEDED], ["begun", "device.reset"]),
        ([SUCCEEDED], ["begun", "device.reset"]),
        ([UNCORRECTED, BEGIN, SUCCEEDED], ["uncorrected", "begun", "device.reset"]),
        ([BEGIN, UNCORRECTED, SUCCEEDED], ["begun", "uncorrected", "device.reset"]),
        ([BEGIN, SUCCEEDED, UNCORRECTED], ["begun", "device.reset", "uncorrected"]),
        ([UNCORRECTED, SUCCEEDED, UNCORRECTED], ["uncorrected", "begun", "device.reset", "uncorrected"]),
        ([BEGIN, MODE1_FAILED, SUCCEEDED], ["begun", "failed"]),
        ([MODE1_FAILED, SUCCEEDED, BEGIN, MODE1_FAILED, SUCCEEDED], ["failed"]),
        ([MODE1_FAILED, BEGIN, SUCCEEDED], ["failed", "device.reset"]),
        ([BEGIN, f"{AMD} Guilty job already signaled, skipping HW reset", SUCCEEDED], ["begun"]),
    ],
)
def test_only_a_whole_amd_reset_counts_and_it_keeps_its_place_in_the_log(lines, expected, at_once):
    merger, events = new_merger(), []
    for batch in [lines] if at_once else [[line] for line in lines]:
        events += log(merger, 0, *batch)
        merger = new_merger(LogState.model_validate_json(merger.state.model_dump_json()))
    assert brief(events + settle(merger)) == expected
    assert all(event.gpu == A for event in events)


def test_the_count_that_an_amd_gpu_owes_comes_before_its_reset(merger):
    log(merger, 0, UNCORRECTED, BEGIN)
    assert brief(log(merger, 1, UNCORRECTED, SUCCEEDED) + settle(merger)) == ["uncorrected", "device.reset"]


def test_linked_gpus_were_not_reset_if_the_one_that_began_was_not(merger):
    merger.know([gpu.model_copy(update={"vendor": "amd"}) for gpu in (A, B)])
    other = SUCCEEDED.replace(A.pci, B.pci)
    skipped = log(merger, 0, BEGIN, f"{AMD} Guilty job already signaled, skipping HW reset", SUCCEEDED, other)
    assert "device.reset" not in brief(skipped)
    assert brief(log(merger, 100, BEGIN, SUCCEEDED, other)).count("device.reset") == 2


def test_a_reboot_forgets_a_failed_reset_and_a_fatal_xid(merger):
    log(merger, 0, MODE1_FAILED, xid(79))
    merger.drain()
    assert brief(log(merger, 1, BEGIN, RESET_REQUIRED) + settle(merger)) == ["begun", "needed"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([RESET_REQUIRED], ["needed"]),
        ([xid(13), RESET_REQUIRED], [13, "needed"]),
        ([xid(119), RESET_REQUIRED], [119]),
        ([RESET_REQUIRED, xid(119)], [119]),
        ([xid(79), RESET_REQUIRED, UVM_FATAL], [79]),
        ([UVM_FATAL, ASKS_FOR_REBOOT], [154]),
        ([xid(119), UVM_FATAL], [119, "reboot_needed"]),
    ],
)
def test_a_request_for_recovery_is_dropped_if_an_xid_says_as_much(merger, lines, expected):
    events = [event for line in lines for event in log(merger, 0, line)]
    assert brief(events + settle(merger)) == expected
    merger = new_merger()
    merger.add(map(parse, lines), 0)
    assert brief(merger.drain()) == expected


def test_a_request_for_a_reset_is_news_again_after_a_reset_or_an_hour(merger):
    assert brief(log(merger, 0, xid(119)) + log(merger, 600, RESET_REQUIRED) + settle(merger)) == [119]
    assert brief(log(merger, REDUNDANT_FOR, RESET_REQUIRED) + settle(merger)) == ["needed"]
    log(merger, 5000, xid(119))
    merger.before_reset([A.pci])
    assert brief(log(merger, 5001, RESET_REQUIRED) + settle(merger)) == ["needed"]


def test_the_state_of_the_first_release_still_loads():
    record = '["amdgpu_reset","0000:3b:00.0",null,null,null,"begun","line","GPU reset begin!"]'
    fields = '"last_seen":0,"next_event":10,"reports":{"line":2},"sent":1,"events":1'
    stored = f'{{"occurrences":{{"amdgpu_reset/0000:3b:00.0/None/begun":{{"record":{record},{fields}}}}}}}'
    assert brief(log(new_merger(LogState.model_validate_json(stored)), 1, SUCCEEDED)) == ["begun", "device.reset"]


def test_a_clock_set_back_holds_nothing_up(merger):
    log(merger, 1e9, xid(79))
    assert len(log(merger, 0, xid(79))) == 1


def test_an_unreadable_log_is_one_condition(merger):
    conditions, types = {}, []
    for problem in (None, "denied", "denied", None, None):
        for event in merger.readability(problem, conditions):
            follow(conditions, Event.of(event, 0))
            types.append(event.type)
    assert (types, conditions) == (["log.unreadable", "log.readable"], {})


@given(st.lists(st.tuples(st.sampled_from([0, 0.1, 7, 59, 61]), st.sampled_from([13, 79]), st.booleans()), max_size=40))
def test_counts_sum_to_the_total_through_restarts(steps):
    merger, now, events = new_merger(), 0, []
    for wait, code, also_nvml in steps:
        now += wait
        if also_nvml:
            merger.add_xid(A.pci, code, now)
        events += log(merger, now, xid(code))
        merger = new_merger(LogState.model_validate_json(merger.state.model_dump_json()))
    counted = [event.code for event in events + settle(merger) for _ in range(event.count)]
    assert sorted(counted) == sorted(code for _, code, _ in steps)
