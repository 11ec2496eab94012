"""Runs the demo in isolation, prints what happens, and cleans up."""

import asyncio
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pydantic import ValidationError
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from gpu_watchdog.agent.service import Agent
from gpu_watchdog.bus.jetstream import JetStreamBus
from gpu_watchdog.bus.port import Bus, BusError, open_bus
from gpu_watchdog.config.bus import BusSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.demo.busy import BusyFleet
from gpu_watchdog.demo.script import SCENES, Fleet, simulated_fleet
from gpu_watchdog.engine.service import Engine
from gpu_watchdog.model.actions import Notification
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.text import one_line
from gpu_watchdog.probes.port import SimulatedProbe
from gpu_watchdog.receivers.render import word
from gpu_watchdog.rules.loading import SHIPPED
from gpu_watchdog.store.history import read_events
from gpu_watchdog.store.state_store import read_state

_COLOURS = {
    "node.cordoned": "bold red",
    "node.released": "bold green",
    "incident.opened": "yellow",
    "incident.resolved": "green",
}
_ROUTINE = ("agent.started", "agent.stopped", "notification.sent")


class Narrator:
    def __init__(self, quiet: bool = False) -> None:
        """If `quiet` it prints captions alone, so that the page's address stays on the screen."""
        self.seen: Counter[str] = Counter()
        self._console = Console(highlight=False)
        self._details = Console(highlight=False, quiet=quiet)
        self._started = time.monotonic()

    def caption(self, text: str) -> None:
        self._console.print(Text(f"\n{text}", "bold"), soft_wrap=True)

    async def follow(self, bus: Bus) -> None:
        async with aclosing(read_events(bus, follow=True)) as events:
            async for event in events:
                self.seen[event.type] += 1
                if event.type not in _ROUTINE:
                    self._line(event.node, event.type, describe(event))

    async def send(self, batch: Sequence[Notification], *, to: str | None, thread: str | None) -> None:
        # The decisions that led here are still on their way through the bus, and should be printed first.
        await asyncio.sleep(0.1)
        message = word(batch)
        self._line("", "notification", message.title)
        self._details.print(Padding(Text("\n".join(message.paragraphs), "dim"), (0, 0, 0, 8), expand=False))

    async def edit(self, notification: Notification, thread: str) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        pass

    def _line(self, node: str, kind: str, words: str) -> None:
        stamp = f"{time.monotonic() - self._started:5.1f}s  {one_line(node):<12}"
        self._details.print(Text.assemble(stamp, (f"{kind:<22}", _COLOURS.get(kind, "cyan")), words), soft_wrap=True)


class _Pace(NamedTuple):
    wait: str
    interval: str
    heartbeat: str
    max_cordoned: int


_BRISK, _STEADY = _Pace("1s", "100ms", "200ms", 2), _Pace("5s", "1s", "5s", 5)


def bus_for_demo(url: str | None, configured: BusSettings | None) -> BusSettings:
    credentials = configured.model_dump(exclude={"url", "prefix", "retention", "replicas"}) if configured else {}
    prefix = f"gpuwatchdog-demo-{secrets.token_hex(4)}"
    try:
        return BusSettings.model_validate(credentials | {"url": url, "prefix": prefix})
    except ValidationError:
        raise ConfigError("--bus must look like nats://host:4222") from None


def copy_shipped_rules(folder: Path, wait: str) -> None:
    """With every `for` cut to `wait`, and every `within` to ten minutes."""
    folder.mkdir()
    for path in SHIPPED.glob("*.yaml"):
        text = re.sub(r"\bwithin: \w+", "within: 10m", path.read_text())
        (folder / path.name).write_text(re.sub(r"\bfor: \w+", f"for: {wait}", text))


async def play(bus_settings: BusSettings) -> None:
    fleet, narrator = simulated_fleet(), Narrator()
    async with _running(bus_settings, fleet, {}, narrator, _BRISK, mends=True) as bus:
        await _until(lambda: narrator.seen["sku.seen"] >= len(fleet))
        for caption, node, index, change, ends_with in SCENES:
            await asyncio.sleep(0.5)
            narrator.caption(caption)
            narrator.seen.clear()
            change(fleet[node][index])
            await _until(lambda: narrator.seen[ends_with] > 0)  # noqa: B023
            while (await read_state(bus))[0].notices:
                await asyncio.sleep(0.1)
    narrator.caption("That was a simulation, and no scheduler was touched. To watch this machine: gpu-watchdog run")


async def play_on(bus_settings: BusSettings, url: str, serve: Callable[[Bus], Awaitable[None]]) -> None:
    """Play a larger fleet until cancelled, while `serve` shows it at `url`."""
    fleet, narrator = BusyFleet(), Narrator(quiet=True)
    async with _running(bus_settings, fleet.gpus, fleet.labels, narrator, _STEADY) as bus:
        await _until(lambda: narrator.seen["sku.seen"] >= len(fleet.gpus), seconds=60)
        narrator.caption(f"Open {url} to watch {len(fleet.gpus)} nodes. It plays until you press Ctrl-C.")
        async with asyncio.TaskGroup() as group:
            group.create_task(fleet.live())
            await serve(bus)


async def _until(happened: Callable[[], bool], seconds: int = 20) -> None:
    for _ in range(seconds * 50):
        if happened():
            return
        await asyncio.sleep(0.02)
    raise BusError(f"the demo stalled: an event did not come within {seconds} s")


@asynccontextmanager
async def _running(
    bus_settings: BusSettings,
    fleet: Fleet,
    labels: Mapping[str, dict[str, str]],
    narrator: Narrator,
    pace: _Pace,
    mends: bool = False,
) -> AsyncIterator[Bus]:
    place = f"NATS, on the subjects {bus_settings.prefix}.>" if bus_settings.url else "the embedded bus"
    narrator.caption(
        f"SIMULATED GPUs, with the real agent, engine and shipped rules (waits cut to {pace.wait}), on {place}"
    )
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="gpu-watchdog-demo-")))
        copy_shipped_rules(folder / "rules", pace.wait)
        # The narrator takes this receiver's place, so its URL is never used.
        receivers = {"screen": {"kind": "webhook", "url": "http://unused.invalid", "group_interval": "200ms"}}
        engine = {"rules": folder / "rules", "max_cordoned": pace.max_cordoned, "receivers": receivers}
        engine |= {"remediation": {"steps": ["reset_gpu"]}} if mends else {}
        settings = Settings.model_validate({"state_dir": folder, "bus": bus_settings, "engine": engine})
        bus = open_bus(settings)
        stack.push_async_callback(bus.close)
        await bus.prepare()
        if isinstance(bus, JetStreamBus):
            stack.push_async_callback(bus.destroy)
        work = [narrator.follow(bus), Engine(settings, bus, receivers={"screen": narrator}).run()]
        for node, gpus in fleet.items():
            agent: dict[str, object] = {"node": node, "interval": pace.interval, "heartbeat": pace.heartbeat}
            agent["labels"] = {**labels.get(node, {}), "simulated": "true"}
            # An agent that is given a probe resets only that, and has no way to nvidia-smi.
            agent["remedies"] = {"reset_gpu": {}}
            own = Settings.model_validate({"state_dir": folder / node, "agent": agent})
            work.append(Agent(own, bus, probe=SimulatedProbe(gpus)).run())
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in work]
            yield bus
            for task in tasks:
                task.cancel()
