"""How long a question about a small fleet takes, as a whole process: at first, and after a long history of others."""

import asyncio
import statistics
import sys
from datetime import UTC, datetime

import nats
from bench import Row, bench, seconds_of
from scale import Simulator, a_real_report

from gpu_watchdog.bus.port import publish
from support.events import event
from support.parts import eventually

NODES, OTHERS, EVENTS, ROUNDS = 10, 1000, 100_000, 15


def medians(*commands):
    """They take turns, so that each has the same share of the machine's slow moments."""
    rounds = [[seconds_of(command) for command in commands] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


async def small_fleet(b, report, history):
    """One node has a lost GPU. Returns the questions. The others' events come between its first and its last."""
    await b.bus.prepare()
    fleet = Simulator(client := await nats.connect(b.server.url), NODES, report)
    b.stack.push_async_callback(client.close)
    await fleet.start()
    b.stack.callback(asyncio.create_task(fleet.run()).cancel)
    engine = await b.engine()
    noise = (event("xid.logged", f"other-{n % OTHERS}", code=45, category="informational") for n in range(history))
    await fleet.send((f"gpuwatchdog.events.{each.node}.xid.logged", each.model_dump_json().encode()) for each in noise)
    await b.settled()
    await b.stored_up_to((await b.bus.info()).last)
    since, node = datetime.now(UTC).isoformat(), fleet.nodes[0]
    await publish(b.bus, event("device.lost", node))
    await eventually(lambda: "node.cordoned" in engine.log)
    return {
        "status": b.command("status"),
        "explain": b.command("explain", node),
        "events --since": b.command("events", "--since", since),
        "events --node --since": b.command("events", "--node", node, "--since", "1h"),
    }


async def measure():
    report = await a_real_report()
    async with bench() as one, bench() as other:
        after, without = await small_fleet(other, report, EVENTS), await small_fleet(one, report, 0)
        names, bare = ("status", "explain"), [sys.executable, "-c", "import nats, pydantic"]
        floor, *times = await asyncio.to_thread(medians, bare, *(without[name] for name in names))
        for name, ours in zip(names, times, strict=True):
            figures = f"{ours:.2f} s", f"{floor:.2f} s", f"{ours / floor:.1f}"
            yield Row(f"`{name}` on {NODES} nodes", *figures, "at most 2", ours <= 2 * floor)
        for name in list(after)[1:]:
            ours, floor = await asyncio.to_thread(medians, after[name], without[name])
            figures = f"{ours:.2f} s", f"{floor:.2f} s", f"{ours / floor:.1f}"
            yield Row(f"`{name}` after {EVENTS:,} events of other nodes", *figures, "at most 1.5", ours <= 1.5 * floor)
