"""The checker passes a faultless record, and catches a violation of each kind that is planted in it."""

import copy
from datetime import UTC, datetime

import pytest

from campaign.checker import check, untested
from campaign.record import JUMP, Act, Change, Flip, Job, Loss, Record, Rest, Stored

START = 1_800_000_000


def stored(name, kind, at, node="n1", **data):
    source = "/engine" if kind.split(".")[0] in ("incident", "notification", "node") else f"/nodes/{node}"
    stamp = datetime.fromtimestamp(START + at, UTC).isoformat()
    return Stored(
        {"id": name, "type": kind, "source": source, "time": stamp, "data": {"node": node} | data}, START + at
    )


def handled(cause, rule, at):
    about = {"incident": f"of {cause}", "rule": rule, "cause": cause}
    return [
        stored(f"opened {cause}", "incident.opened", at, **about),
        stored(f"told {cause}", "notification.sent", at, **about, status="opened"),
    ]


@pytest.fixture
def record():
    """On n1: two Xids, heat that passes, and a GPU that stays lost. An administrator has n2 out for a while."""
    return Record(
        budget=1,
        changes=[
            Change("n1", "xid", START + 1, code=1000),
            Change("n1", "xid", START + 3, code=1001),
            Change("n1", "hot", START + 5),
            Change("n1", "lost", START + 7),
            Change("n1", "hot", START + 9, faulty=False),
        ],
        stream=[
            stored("x0", "xid.logged", 2, code=1000),
            *handled("x0", "xid", 2),
            stored("x1", "xid.logged", 4, code=1001),
            *handled("x1", "xid", 4),
            stored("hot", "temperature.crossed", 6, level="critical"),
            *handled("hot", "hot", 6),
            stored("cordoned", "node.cordoned", 6),
            stored("lost", "device.lost", 8),
            *handled("lost", "lost", 8),
            stored("cool", "temperature.recovered", 10, level="critical"),
            stored("resolved hot", "incident.resolved", 10, incident="of hot", rule="hot", cause="hot"),
        ],
        flips=[Flip("n2", True, "1", START + 1), Flip("n1", True, "2", START + 6), Flip("n2", False, "3", START + 9)],
        admin_writes={"1", "3"},
        slack=["Warning: xid on n1\nmark-1000", "Warning: xid on n1\nmark-1001", "Critical: lost", "Critical: hot"],
        terms=1,
        rest=Rest({("n1", "lost")}, [], {"n1"}),
    )


def find(record, name):
    return next(each for each in record.stream if each.event["id"] == name)


def drop(record, *names):
    record.stream = [each for each in record.stream if each.event["id"] not in names]


def again(record, name, new_name):
    twin = copy.deepcopy(find(record, name))
    twin.event["id"] = new_name
    record.stream.insert(record.stream.index(find(record, name)) + 1, twin)


def swap(record, first, second):
    a, b = (record.stream.index(find(record, name)) for name in (first, second))
    record.stream[a], record.stream[b] = record.stream[b], record.stream[a]


def overspend(record):
    """For no time at all, which only a watch would see."""
    record.changes.append(Change("n3", "lost", START + 7))
    record.flips += [Flip("n3", True, "4", START + 11), Flip("n3", False, "5", START + 11)]


def override(record, at=11):
    record.flips.append(Flip("n1", False, "4", START + at))
    record.admin_writes.add("4")
    record.overrulings.append(("n1", START + at))
    record.rest.out.clear()


def override_as_cure(record):
    override(record)
    record.rest.incidents.clear()


def act(at, step="reset_gpu", node="n1", **more):
    return Act(node, step, START + at, **more)


def mend_two_at_once(record):
    record.stream += [stored(node, "remediation.started", 11, node) for node in ("n1", "n2")]


def leave_undrained(record):
    record.changes.append(Change("n1", "hot", START + 11))
    record.stream += [
        stored("hot again", "temperature.crossed", 12, level="critical"),
        *handled("hot again", "hot", 12),
    ]
    record.rest.incidents.add(("n1", "hot"))
    record.jobs.append(Job("n1", START))


def leave_unmended(record):
    record.changes.append(Change("n1", "worn", START + 11))
    record.stream += [stored("worn", "repair.pending", 12), *handled("worn", "worn", 12)]
    record.slack.append("Warning: worn")
    record.rest.incidents.add(("n1", "worn"))


def resolve_and_reopen(record):
    """At rest all is as it should be."""
    record.stream += [
        stored("resolved lost", "incident.resolved", 11, incident="of lost", rule="lost", cause="lost"),
        stored("restated", "agent.restated", 12),
        *handled("restated", "lost", 12),
    ]
    record.slack.append("Critical: lost")


def release_for_a_while(record, at):
    record.flips += [Flip("n1", False, "4", START + at), Flip("n1", True, "5", START + at + 1)]


def leak(record):
    record.secrets.append("hooksecret")
    record.stream.append(stored("failed", "action.failed", 11, error="POST /hooksecret: 500"))


PLANTED = {
    "an Xid has no event": ("lost", lambda record: drop(record, "x0")),
    "a recovery has no event": ("lost", lambda record: drop(record, "cool")),
    "an Xid has no incident": ("lost", lambda record: drop(record, "opened x1")),
    "a fault has no incident": ("lost", lambda record: drop(record, "opened lost")),
    "nobody is told": ("lost", lambda record: drop(record, "told hot")),
    "Slack never heard": ("lost", lambda record: record.slack.pop(0)),
    "two Xids change places": ("order", lambda record: swap(record, "x0", "x1")),
    "events of two GPUs change places": ("order", lambda record: swap(record, "hot", "lost")),
    "one fault gives two events": ("repeated", lambda record: again(record, "lost", "twin")),
    "one event opens two incidents": ("repeated", lambda record: again(record, "opened x0", "twin")),
    "an incident is told twice": ("repeated", lambda record: again(record, "told x0", "twin")),
    "a node is cordoned twice": ("repeated", lambda record: again(record, "cordoned", "twin")),
    "a message repeats within one term": ("repeated", lambda record: record.slack.append(record.slack[0])),
    "a healthy node is cordoned": ("repeated", lambda record: record.flips.append(Flip("n4", True, "4", START))),
    "an event tells of nothing": ("invented", lambda record: record.stream.append(stored("e", "device.lost", 9, "n2"))),
    "the administrator's cordon is lifted": ("foreign", lambda record: record.admin_writes.remove("3")),
    "the budget is passed": ("budget", overspend),
    "a faulty node is in service": ("unsettled", lambda record: record.flips.append(Flip("n1", False, "4", START))),
    "an override ends the incident": ("unsettled", override_as_cure),
    "an override covers a later fault": ("unsettled", lambda record: override(record, at=6.5)),
    "an open condition does not come back": ("unsettled", lambda record: record.rest.incidents.clear()),
    "an incident outlives its fault": ("unsettled", lambda record: record.rest.incidents.add(("n1", "hot"))),
    "a job on a healthy node is ended": ("unsafe", lambda record: record.jobs.append(Job("n2", START, START + 5))),
    "a job is ended before the cordon": ("unsafe", lambda record: record.jobs.append(Job("n1", START, START + 3))),
    "a step comes before the cordon": ("unsafe", lambda record: record.acts.append(act(5))),
    "a step comes under another's cordon": ("unsafe", lambda record: record.acts.append(act(5, node="n2"))),
    "a step meets a job": ("unsafe", lambda record: record.acts.append(act(8, had_job=True))),
    "a step comes twice": ("repeated", lambda record: record.acts.extend([act(7), act(8)])),
    "too many nodes are mended at once": ("budget", mend_two_at_once),
    "a job outlasts a drain": ("unsettled", leave_undrained),
    "a worn GPU is neither mended nor given up": ("unsettled", leave_unmended),
    "the scheduler has a node out unseen": ("unsettled", lambda record: record.rest.out.add("n3")),
    "work is left over": ("unsettled", lambda record: record.rest.unfinished.append("1 notices wait")),
    "the state cannot be read": ("unsettled", lambda record: setattr(record, "rest", None)),
    "a lasting fault is called resolved for a while": ("early", resolve_and_reopen),
    "a faulty node is put back for a while": ("early", lambda record: release_for_a_while(record, 60)),
    "an event has a secret": ("leak", leak),
    "a log has a secret": ("leak", lambda record: record.leaks.append("engine-0")),
    "a process ends by itself": ("crash", lambda record: record.crashes.append("engine-0 ended by itself")),
}


def kinds(record):
    return {violation.kind for violation in check(record)}


def test_a_faultless_record_passes(record):
    assert check(record) == []


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_violation_is_caught(record, name):
    kind, plant = PLANTED[name]
    plant(record)
    assert kind in kinds(record)


def test_an_event_that_is_stored_twice_and_has_one_effect_passes(record):
    record.stream.append(find(record, "x0"))
    assert check(record) == []


def test_a_drain_and_a_ladder_that_ends_with_a_person_pass(record):
    leave_unmended(record)
    record.jobs.append(Job("n1", START, START + 7))
    record.acts += [act(13), act(14, "reboot")]
    record.rest.given_up.add("n1")
    assert check(record) == []


def test_an_overridden_node_may_stay_in_service(record):
    override(record)
    assert check(record) == []


@pytest.mark.parametrize("is_wiped", [True, False])
def test_an_override_holds_until_the_engines_state_is_lost(record, is_wiped):
    record.changes = [each for each in record.changes if each.series != "hot"]
    record.stream = [each for each in record.stream if each.event["id"].split()[-1] not in ("hot", "cool")]
    record.flips[1].time = START + 8
    override(record)
    record.losses += [Loss("bus", START + 12, START + 13)] * is_wiped
    record.flips.append(Flip("n1", True, "5", START + 14))
    record.rest.out.add("n1")
    assert kinds(record) == (set() if is_wiped else {"repeated"})


def test_a_release_may_cross_a_new_fault(record):
    release_for_a_while(record, 11)
    assert check(record) == []


def test_a_deleted_node_may_retire_with_its_fault(record):
    resolve_and_reopen(record)
    record.deletions.append(("n1", START + 10))
    assert check(record) == []


def test_a_run_with_no_cordon_or_no_remedy_does_not_vouch_for_them(record):
    assert (untested(record, mends=False), untested(record, mends=True)) == ([], ["remedy"])
    record.admin_writes.add("2")
    assert untested(record, mends=False) == ["cordon"]


def test_a_wrong_clock_is_no_disorder(record):
    find(record, "hot").event["time"] = datetime.fromtimestamp(START + 6 - JUMP, UTC).isoformat()
    assert check(record) == []


@pytest.mark.parametrize(
    ("loss", "excused"),
    [
        (Loss("agent", START + 1.5, START + 1.6, "n1"), True),
        (Loss("stream", START + 1.5, START + 1.6), True),
        (Loss("agent", START + 1.5, START + 1.6, "n2"), False),
        (Loss("stream", START, START + 0.5), False),
        (Loss("stream", START + 5, START + 6), False),
    ],
)
def test_destroyed_storage_excuses_only_what_was_on_its_way_through_it(record, loss, excused):
    drop(record, "x0", "opened x0", "told x0")
    record.losses.append(loss)
    assert kinds(record) == (set() if excused else {"lost"})
