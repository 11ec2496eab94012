"""A configuration for real commands, and ways to feed and watch their bus."""

import pytest

from gpu_watchdog.bus.port import BusError, publish
from gpu_watchdog.store.history import read_events
from gpu_watchdog.store.state_store import read_state
from support.events import event
from support.parts import eventually

LOST = "- {name: lost, event: device.lost, severity: critical, actions: [cordon, notify]}\n"


class Fleet:
    def __init__(self, folder, config, cli, connect, slack):
        self.rules = folder / "rules.yaml"
        self.use_rules(LOST)
        receivers = {"ops": {"kind": "slack", "webhook_url": slack.webhook_url}}
        self.config = config | {"engine": {"rules": str(self.rules), "max_cordoned": "100%", "receivers": receivers}}
        self.cli = cli
        self.bus = connect(config)

    def use_rules(self, text):
        self.rules.write_text(f"rules:\n{text}")

    async def start_engine(self, says="leading", **settings):
        self.config["engine"] |= settings
        engine = self.cli.start("engine", config=self.config)
        await eventually(lambda: f'"{says}"' in engine.log or engine.process.poll() is not None, timeout=90)
        assert engine.process.poll() is None, engine.log
        return engine

    async def send(self, *args, **fields):
        await publish(self.bus, given := event(*args, **fields))
        return given

    async def events(self, kind):
        try:
            return [each.data async for each in read_events(self.bus) if each.type == kind]
        except BusError:
            return []

    async def wait_for(self, kind, count=1, timeout=30):
        async def enough():
            found = await self.events(kind)
            return len(found) >= count and found

        return await eventually(enough, timeout)

    async def state(self):
        return (await read_state(self.bus))[0]

    def shown(self):
        return [(row["node"], row["cordon"]) for row in self.cli.json("status", config=self.config)]

    def start_agent(self, nvml, state_dir="state", **agent):
        config = self.config | {"state_dir": str(self.rules.with_name(state_dir))}
        agent = nvml.agent_config | {"node": "n1", "heartbeat": "200ms"} | agent
        return self.cli.start("agent", config=config | {"agent": agent}, env=nvml.env)

    def run(self, *args):
        return self.cli.run(*args, config=self.config)


@pytest.fixture
def fleet(tmp_path, nats_server, cli, connect, slack):
    return Fleet(tmp_path, {"state_dir": str(tmp_path / "state"), "bus": {"url": nats_server.url}}, cli, connect, slack)


@pytest.fixture
def any_fleet(tmp_path, bus_config, cli, connect, slack):
    """Once on each kind of bus."""
    return Fleet(tmp_path, bus_config, cli, connect, slack)
