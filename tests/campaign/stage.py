"""The fleet under test: its bus, scheduler, engines and nodes, each client behind a link of its own."""

import json

from campaign import schedulers
from campaign.buses import Embedded, NatsCluster
from campaign.machine import Node
from campaign.processes import Daemon
from campaign.record import STEPS
from support.kubernetes import Cluster

RULES = """rules:
  - {name: lost, event: device.lost, severity: critical, actions: [cordon, notify], until: {for: 1s}}
  - {name: hot, event: temperature.crossed, when: level == "critical", actions: [drain, notify]}
  - {name: xid, event: xid.logged, actions: [notify], message: "mark-{{ code }}"}
"""
_WORN = "  - {name: worn, event: repair.pending, actions: [cordon, notify], remedy: reset_gpu, until: {for: 1s}}\n"
# The shipped rule waits for longer than a rest may take.
_STORAGE = "  - {name: storage-failed, event: storage.failed, actions: [notify], until: {event: storage.recovered}}\n"


class Stage:
    def __init__(self, folder, plan, record, cluster, slack, libraries):
        self.plan, self.record, self.slack, self._folder = plan, record, slack, folder
        self._libraries, self._engine = libraries, None
        record.secrets.append(slack.webhook_url.rpartition("/")[2])
        kind = schedulers.Kubernetes if isinstance(cluster, Cluster) else schedulers.Slurm
        self.scheduler = kind(cluster, folder, record)
        names = [f"n{number + 1}" for number in range(plan.nodes)]
        self.nodes = [Node(name, self._home(name), record, plan, libraries) for name in names]
        if plan.embedded:
            self.bus, self.engines = Embedded(self.nodes[0].folder / "state", record), []
        else:
            self.bus, names = NatsCluster(self._home, record), ("engine-0", "engine-1")
            self.engines = [Daemon(name, self._home(name), record, "engine", plan.window) for name in names]
        self.daemons = [*self.engines, *self.nodes]

    async def start(self, release_env=None):
        """With a `release_env`, the daemons run that release's code until they are upgraded."""
        self._engine = await self._engine_settings()
        for daemon in self.engines:
            daemon.configure(bus=await self.bus.section(daemon.link), engine=self._engine)
        for number, node in enumerate(self.nodes):
            await self._install(node, number)
        await self.bus.start()
        for daemon in self.daemons:
            daemon.code = release_env or {}
            await daemon.start()
        for node in self.nodes:
            await node.looked()

    async def grow(self):
        """Returns a node that neither the scheduler nor the bus has seen before, once its agent is watching."""
        name = f"n{len(self.nodes) + 1}"
        self.daemons.append(node := Node(name, self._home(name), self.record, self.plan, self._libraries))
        await self._install(node, len(self.nodes))
        await node.start()
        await node.looked()
        self.nodes.append(node)
        return node

    async def _install(self, node, number):
        agent = node.nvml.agent_config | {"interval": "250ms", "heartbeat": "1s"}
        if self.plan.mends:
            agent["remedies"] = {"reset_gpu": {}, "reboot": {"argv": ["sh", "-c", f"echo reboot >> {node.asked}"]}}
        node.configure(bus=await self.bus.section(node.link, number), engine=self._engine, agent=agent)
        await self.join(node)

    async def join(self, node):
        """Under the node's present name."""
        config = json.loads((node.folder / "config.yaml").read_text())
        node.configure(**config | {"agent": config["agent"] | {"node": node.name}})
        (link := self._folder / f"asked-of-{node.name}").unlink(missing_ok=True)
        link.symlink_to(node.asked)
        await self.scheduler.add(node)

    async def stop(self):
        for daemon in self.daemons:
            await daemon.kill()
            await daemon.link.close()
        for node in self.nodes:
            node.nvml.close()
        await self.bus.close()
        await self.scheduler.close()

    async def _engine_settings(self):
        (rules := self._folder / "rules.yaml").write_text(
            RULES + _WORN * self.plan.mends + _STORAGE * self.plan.embedded
        )
        settings = {
            "rules": str(rules),
            "max_cordoned": self.record.budget,
            "scheduler": await self.scheduler.settings(),
            "receivers": {"ops": {"kind": "slack", "webhook_url": self.slack.webhook_url, "group_interval": "1s"}},
            "lease": "3s",
            "reconcile_interval": "2s",
            "silent_after": "5s",
        }
        if self.plan.node_labels:
            settings["scheduler"]["node_labels"] = self.plan.node_labels
        if self.plan.mends:
            cycle = f'echo {STEPS[2]} >> "{self._folder}/asked-of-$GPU_WATCHDOG_NODE"'
            limits = {"drain_timeout": "60s", "reboot_timeout": "60s", "max_per_day": 100, "stop_after": 100}
            settings["commands"] = {STEPS[2]: {"argv": ["sh", "-c", cycle]}}
            settings["remediation"] = {
                "steps": [*STEPS[:2], {"run": STEPS[2]}],
                "at_once": self.record.at_once,
            } | limits
        return settings

    def _home(self, name):
        (self._folder / name).mkdir()
        return self._folder / name
