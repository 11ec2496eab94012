"""Whatever happens, the engine loses nothing, needs evidence, undoes only its own work and keeps to the budget."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gpu_watchdog.engine.core.inputs import Done, Failed, Tick
from support.core import Rig

RULES = """
- {name: lost, event: device.lost, severity: critical, actions: [cordon, notify], until: {for: 1m}}
- {name: ecc, event: ecc.errors, actions: [cordon, notify], until: {event: node.rebooted}}
"""
BUDGET = 2
NODES = ["n1", "n2", "n3", "n4"]
nodes, gpus = st.sampled_from(NODES), st.integers(0, 1)


class Fleet(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        with tempfile.TemporaryDirectory() as folder:
            self.rig = Rig(Path(folder), RULES, max_cordoned=str(BUDGET))
        self.faults = {node: set() for node in NODES}
        self.excused = set()
        """Nodes that a person has put back, or released, since they were last healthy."""
        self.marks = {}
        self.last_sent = {}
        self.in_flight = {}

    def send(self, kind, node, gpu=0, **fields):
        self.last_sent[node] = self.rig.read(kind, node, gpu, **fields)

    @rule(node=nodes, gpu=gpus, kind=st.sampled_from(["device.lost", "ecc.errors"]))
    def fault(self, node, gpu, kind):
        if (kind, gpu) not in self.faults[node]:
            self.faults[node].add((kind, gpu))
            self.send(kind, node, gpu)
            matches = self.rig.state.nodes[node].matches
            assert any(
                c.stage == "active" and (c.event.type, c.event.data["gpu"]["index"]) == (kind, gpu) for c in matches
            )

    @rule(node=nodes, gpu=gpus)
    def recover(self, node, gpu):
        self.faults[node].discard(("device.lost", gpu))
        self.send("device.recovered", node, gpu)

    @rule(node=nodes)
    def reboot(self, node):
        self.faults[node] = {fault for fault in self.faults[node] if fault[0] != "ecc.errors"}
        self.send("node.rebooted", node)

    @precondition(lambda self: self.last_sent)
    @rule(data=st.data())
    def redeliver(self, data):
        self.rig.step(Tick())
        before = dict(self.rig.stored)
        self.rig.step(self.last_sent[data.draw(st.sampled_from(sorted(self.last_sent)))])
        assert self.rig.stored == before

    @rule(node=nodes)
    def admin_cordons(self, node):
        if self.rig.cluster.get(node) != "ours":
            self.rig.cluster[node] = "foreign"

    @rule(node=nodes)
    def admin_uncordons(self, node):
        if self.rig.cluster.pop(node, None) and node in self.marks:
            self.rig.cluster[node] = "lifted"
            self.excused.add(node)

    @rule(node=nodes)
    def admin_releases(self, node):
        self.excused.add(node)
        self.send("release.requested", node, by="operator")

    @rule(node=nodes, inspect=st.booleans(), fate=st.sampled_from(["done", "done", "slow", "refused", "unanswered"]))
    def call_scheduler(self, node, inspect, fate):
        self.rig.step(Tick())
        if outcome := self.in_flight.pop(node, None):
            self.rig.step(outcome)
        elif task := self.rig.task(node, inspect):
            outcome = None if fate == "refused" else self.perform(task)
            if fate == "slow":
                self.in_flight[node] = outcome
            else:
                self.rig.step(outcome if fate == "done" else Failed(task, "no answer", permanent=False))

    def perform(self, task):
        """As Kubernetes behaves: our mark stays on a node that a person uncordons."""
        cluster, node = self.rig.cluster, task.node
        if task.kind == "cordon":
            assert any(match.in_incident for match in self.rig.state.nodes[node].matches)
            if cluster.get(node) == "lifted" and self.marks[node] != task.cordon:
                del cluster[node]
            if cluster.get(node) in (None, "ours"):
                cluster[node], self.marks[node] = "ours", task.cordon
        if task.kind == "release":
            if cluster.get(node) == "ours" and node not in self.excused and self.rig.state.nodes[node].cordon.announced:
                assert not self.faults[node], "released without evidence"
            self.marks.pop(node, None)
            if cluster.get(node) != "foreign":
                cluster.pop(node, None)
        return Done(task, cluster.get(node, "free"))

    @rule(seconds=st.sampled_from([1, 61]), watching=st.booleans())
    def time_passes(self, seconds, watching):
        self.rig.settle = lambda: None
        self.rig.wait(seconds, watching)

    @rule()
    def engine_crashes(self):
        self.in_flight.clear()
        self.rig.restart()

    @invariant()
    def the_budget_holds(self):
        assert len(self.rig.cordoned) <= BUDGET

    @invariant()
    def every_fault_has_its_incident(self):
        for node in set(NODES) - self.excused:
            matches = self.rig.state.nodes[node].matches if node in self.rig.state.nodes else []
            active = {(c.event.type, c.event.data["gpu"]["index"]) for c in matches if c.stage == "active"}
            assert active == self.faults[node]

    def come_to_rest(self):
        for _ in range(4):
            self.time_passes(61, watching=True)
            for node in NODES:
                for inspect in (False, True, False, False, False):
                    self.call_scheduler(node, inspect, "done")

    def teardown(self):
        foreign = {node for node, standing in self.rig.cluster.items() if standing == "foreign"}
        self.come_to_rest()
        faulty = {node for node in NODES if self.faults[node]} - foreign
        assert self.rig.cordoned <= faulty
        assert len(self.rig.cordoned) == BUDGET or faulty - self.excused <= self.rig.cordoned
        for node in NODES:
            self.reboot(node)
            self.recover(node, 0)
            self.recover(node, 1)
        self.come_to_rest()
        assert self.rig.cluster == dict.fromkeys(foreign, "foreign")
        news = self.rig.deliver()
        opened, resolved = (
            [each.incident for each in news if each.status == status] for status in ("opened", "resolved")
        )
        assert (
            sorted(opened)
            == sorted(resolved)
            == sorted(data["incident"] for data in self.rig.decided("incident.opened"))
        )


TestFleet = Fleet.TestCase
TestFleet.settings = settings(max_examples=settings().max_examples * 3 // 2, stateful_step_count=60)
