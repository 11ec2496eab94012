"""`rules backtest` and `report` over a month of 1,000 nodes, against a week of the same fleet.

The history is made up. A backtest reads it from a file, since NATS would date every event today.
"""

import json
import random
import time
import uuid

from bench import Row, Stopwatch, bench

from gpu_watchdog.store import fault_log
from support.events import event, pci
from support.fault_records import DAY, HOUR, failure, warning

NODES, MONTH, WEEK = 1000, 30, 7
LINEAR = 1.25
CANDIDATE = "rules: [{name: gpu-warm, for: 10m}, {name: gpu-lost, until: {for: 1h}}]"
# How often each happens to a node in a month.
EPISODES = {"job's Xid": 12, "corrected": 10, "replays": 5, "warm": 4, "restart": 1, "lost": 0.15, "uncorrected": 0.15}


def episodes(days, end):
    """Each with its time, its length in seconds, and the node and GPU."""
    draw = random.Random(days)
    for kind in draw.choices(list(EPISODES), EPISODES.values(), k=round(sum(EPISODES.values()) * NODES * days / MONTH)):
        number, length = draw.randrange(NODES), draw.uniform(60, HOUR)
        where = {"node": f"gpu-{number}", "gpu": draw.randrange(8), "labels": {"rack": f"r{number // 16}"}}
        yield kind, end - HOUR - draw.uniform(0, days * DAY), length, where


def events_of(kind, at, length, where):
    job = [{"pid": 4242, "process": "python", "user": "ada", "slurm_job": str(int(at))}]
    node = where | {"gpu": None}
    healthy = node | {"at": at + length, "conditions": [], "answering": [pci(gpu) for gpu in range(8)]}
    if kind == "job's Xid":
        yield event("xid.logged", **where, at=at, code=31, category="application", owners=job, text="MMU Fault " * 15)
    elif kind == "corrected":
        yield event("ecc.errors", **where, at=at, kind="corrected", per_minute=1)
    elif kind == "replays":
        yield event("pcie.replays", **where, at=at, delta=1, total=9, per_minute=1)
    elif kind == "warm":
        yield event("temperature.crossed", **where, at=at, level="warning", owners=job)
        yield event("temperature.recovered", **where, at=at + length, level="warning")
    elif kind == "restart":
        yield event("agent.stopped", **node, at=at + length - 5)
    elif kind == "lost":
        yield event("xid.logged", **where, at=at, code=79, category="hardware", cordon="yes", owners=job)
        yield event("device.lost", **where, at=at + 1, owners=job)
        yield event("node.rebooted", **node, at=at + length - 2)
        yield event("device.recovered", **where, at=at + length - 1)
    else:
        yield event("ecc.errors", **where, at=at, owners=job)
        yield event("device.reset", **where, at=at + length)
    if kind in ("restart", "lost"):
        yield event("agent.started", **healthy)


def write_events(path, days):
    events = sorted((each for one in episodes(days, time.time()) for each in events_of(*one)), key=lambda e: e.time)
    path.write_text("".join(f"{each.model_dump_json()}\n" for each in events))
    return len(events)


def faults(days, end):
    """Every episode of a GPU is a fault here, which is several times what the shipped rules make of them."""
    for kind, at, length, where in episodes(days, end):
        if kind != "restart":
            fault = failure if kind in ("lost", "uncorrected") else warning
            fields = {"kind": kind, "labels": where["labels"], "cards": [f"GPU-{where['node']}-{where['gpu']}"]}
            yield fault(at, at + length, where["node"], id=str(uuid.uuid4()), sku="H100", **fields)


def timed(b, *command):
    watch = Stopwatch()
    done = b.cli.run(*command, "--output", "json", config=b.config)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return watch.seconds, json.loads(done.stdout)


def row(name, unit, start, week, month):
    """Each run is its seconds and its count. Without the start-up, the time for each must not grow with the count."""
    growth = ((month[0] - start[0]) / (month[1] - start[1])) / ((week[0] - start[0]) / (week[1] - start[1]))
    ours, baseline = (f"{seconds:.1f} s for {count:,} {unit}" for seconds, count in (month, week))
    rate = f"{ours}: {month[1] / month[0]:,.0f}/s"
    return Row(name, rate, f"A week: {baseline}", f"{growth:.2f} for each", f"at most {LINEAR}", growth <= LINEAR)


async def backtest():
    async with bench() as b:
        (b.folder / "candidate.yaml").write_text(CANDIDATE)
        runs = []
        for days in (0.01, WEEK, MONTH):
            count = write_events(b.folder / "events.jsonl", days)
            seconds, rows = timed(b, "rules", "backtest", "--extra", "candidate.yaml", "--events", "events.jsonl")
            runs.append((seconds, count))
        assert rows[-1]["cordons"] > 200 and rows[-1]["incidents"] < rows[-1]["current_incidents"]
    return row("`rules backtest`, a month of 1,000 nodes, two sets of rules", "events", *runs)


async def report():
    """It also reads the period before, for the change."""
    async with bench() as b:
        await b.bus.prepare()
        now, runs = time.time(), []
        await fault_log.keep_since(b.bus, now - 2 * MONTH * DAY)
        await fault_log.append(b.bus, faults(2 * MONTH, now))
        for days in (0.01, WEEK, MONTH):
            seconds, found = min((timed(b, "report", "--since", f"{days}d") for _ in range(3)), key=lambda run: run[0])
            runs.append((seconds, sum(each["faults"] + each["warnings"] for each in (found, found["previous"]))))
    return row("`report`, a month of 1,000 nodes and the month before", "faults", *runs)


async def measure():
    yield await backtest()
    yield await report()
