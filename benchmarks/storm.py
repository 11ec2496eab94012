"""How long a cordon takes while another node floods the bus, against how long it takes in quiet."""

import asyncio
import multiprocessing
import socket
import statistics
import time

import nats
from bench import Row, bench

from support.events import event

SECONDS = 8
STORMS = [(0, 1), (5000, 1), (20_000, 1), (50_000, 1), (50_000, 1000)]
"""Events a second, and how many types they are spread over."""


def flood(port, rate, types, sent):
    """Unlike an agent, it waits for no acknowledgement."""
    body = event("xid.logged", "noisy", code=45).model_dump_json()
    kinds = ["xid.logged", *(f"made.up{number}" for number in range(1, types))]
    thousand = "".join(
        f"PUB gpuwatchdog.events.noisy.{kinds[n % types]} {len(body)}\r\n{body}\r\n" for n in range(1000)
    )
    with socket.create_connection(("127.0.0.1", port)) as server:
        server.sendall(b'CONNECT {"verbose": false}\r\n')
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < SECONDS:
            if sent.value < rate * elapsed:
                server.sendall(thousand.encode())
                sent.value += 1000
            else:
                time.sleep(0.005)


async def cordons_during(rate, types):
    async with bench() as b:
        await b.engine()
        client, sent = await nats.connect(b.server.url), multiprocessing.Value("i")
        cordons = await client.subscribe("gpuwatchdog.decisions.*.node.cordoned")
        storm = multiprocessing.Process(target=flood, args=(b.server.port, rate, types, sent))
        storm.start()

        async def cordon(second):
            await asyncio.sleep(second)
            node, started = f"n{second}", time.monotonic()
            body = event("device.lost", node).model_dump_json().encode()
            await client.publish(f"gpuwatchdog.events.{node}.device.lost", body)
            return started

        faults = asyncio.gather(*map(cordon, range(1, SECONDS)))
        ends = [await cordons.next_msg(180) and time.monotonic() for _ in range(1, SECONDS)]
        waits = [end - start for start, end in zip(await faults, ends, strict=True)]
        storm.join()
        await client.close()
    return sent.value // SECONDS, statistics.median(waits), max(waits)


async def measure():
    quiet = None
    for rate, types in STORMS:
        sent, median, worst = await cordons_during(rate, types)
        quiet = quiet or median
        name = f"`device.lost` to `node.cordoned` beside {sent:,} events/s" + f" of {types:,} types" * (types > 1)
        figures = f"{median * 1000:,.0f} ms (worst {worst * 1000:,.0f} ms)"
        yield Row(name, figures, f"{quiet * 1000:.0f} ms", f"{median / quiet:.1f}")
