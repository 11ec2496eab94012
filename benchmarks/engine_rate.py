"""The engine with 100 rules, against a bare nats-py loop that only parses the same events."""

import json
import random
import signal
import statistics

import nats
from bench import Row, Stopwatch, bench
from ruamel.yaml import YAML

from gpu_watchdog.rules.loading import SHIPPED
from support.events import event

EVENTS, NODES, ROUNDS = 30_000, 1000, 3


def hundred_rules():
    """The shipped ones, and the rest on the types that the events have, so that none is idle."""
    rules = [rule for path in sorted(SHIPPED.glob("*.yaml")) for rule in YAML(typ="safe").load(path)["rules"]]
    tests = {
        "ecc.errors": 'kind == "corrected" && total > {n}000000 && gpu.sku.contains("H100")',
        "xid.logged": 'code == 1{n} && labels.rack == "r{n}"',
        "temperature.crossed": 'celsius > 1{n} && sensor == "memory"',
        "pcie.replays": "per_minute > {n}000 && gpu.index == 3",
    }
    for n in range(len(rules), 100):
        kind, when = list(tests.items())[n % len(tests)]
        rules.append({"name": f"own-{n}", "event": kind, "when": when.format(n=n), "actions": ["notify"]})
    return {"rules": rules}


def a_fleets_events(faulty_share):
    """Noise that rules must judge and pass over, and GPUs that get warm and cool again, which are incidents."""
    draw, warm = random.Random(1), []
    for _ in range(EVENTS):
        number = draw.randrange(NODES)
        where = {"node": f"gpu-{number}", "gpu": draw.randrange(8), "labels": {"rack": f"r{number // 16}"}}
        if draw.random() < faulty_share:
            if len(warm) > 50:
                yield event("temperature.recovered", **warm.pop(0), level="warning")
            else:
                warm.append(where)
                yield event("temperature.crossed", **where, level="warning")
            continue
        yield draw.choice(
            (
                lambda at: event("ecc.errors", **at, kind="corrected", per_minute=1),
                lambda at: event("xid.logged", **at, code=45, category="informational"),
                lambda at: event("pcie.replays", **at, delta=1, total=9, per_minute=1),
            )
        )(where)


async def compare(faulty_share):
    async with bench() as b:
        engine = await b.engine(hundred_rules(), lease="10m")
        client = await nats.connect(b.server.url)
        ours, bare = [], []
        for _ in range(ROUNDS):
            engine.process.send_signal(signal.SIGSTOP)
            first = (await b.bus.info()).last + 1
            for number, each in enumerate(a_fleets_events(faulty_share)):
                await client.publish(f"gpuwatchdog.events.{each.node}.{each.type}", each.model_dump_json().encode())
                if number % 1000 == 0:
                    await b.bus.info()
            while (last := (await b.bus.info()).last) < first + EVENTS - 1:
                pass
            bare.append(EVENTS / await read_and_parse(client, first))
            watch = Stopwatch()
            engine.process.send_signal(signal.SIGCONT)
            await b.stored_up_to(last)
            ours.append(EVENTS / watch.seconds)
            await b.settled()
        await client.close()
    return statistics.median(ours), statistics.median(bare)


async def read_and_parse(client, first):
    config = nats.js.api.ConsumerConfig(deliver_policy="by_start_sequence", opt_start_seq=first, ack_policy="none")
    reader = await client.jetstream().pull_subscribe("gpuwatchdog.>", config=config)
    watch, count = Stopwatch(), 0
    while count < EVENTS:
        for message in await reader.fetch(min(500, EVENTS - count)):
            count += bool(json.loads(message.data))
    seconds = watch.seconds
    await reader.unsubscribe()
    return seconds


async def measure():
    ours, bare = await compare(0.05)
    name = "Engine, 100 rules, 5% of events open or end an incident"
    yield Row(name, f"{ours:,.0f}/s", f"{bare:,.0f}/s", f"{ours / bare:.2f}", "at least 0.6", ours >= 0.6 * bare)
    ours, bare = await compare(1)
    name = "The same, if every event does"
    yield Row(name, f"{ours:,.0f}/s", f"{bare:,.0f}/s", f"{ours / bare:.2f}", "at least 0.25", ours >= 0.25 * bare)
