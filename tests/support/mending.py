"""A `Rig` with remediation on, and nodes whose agents answer only when a test says so."""

import itertools

import pytest

from gpu_watchdog.engine.workers.node_requests import requests_of
from support.core import Rig
from support.events import event
from support.people import CHAT

KUBERNETES = {"kind": "kubernetes"}
STEPS = ["reset_gpu", "reboot", {"run": "cycle"}]


class Mending(Rig):
    def __init__(self, folder, rules=None, remediation=(), **settings):
        self.calls, self.blocked, self._boots, self._sequences = [], {}, {}, {}
        """`blocked` has the outcome, as a function of the task, for the kinds of call that do not just succeed."""
        defaults = {"scheduler": KUBERNETES, "commands": {"cycle": {"argv": ["true"]}}, "receivers": {"ops": CHAT}}
        super().__init__(folder, rules, **defaults | settings, remediation={"steps": STEPS} | dict(remediation))

    def boot(self, node):
        self._boots[node], self._sequences[node] = 1, itertools.count(1)

    def join(self, node="n1", remedies=("reset_gpu", "reboot", "run *")):
        self.boot(node)
        self.send("agent.started", node, remedies=list(remedies))

    def read(self, kind, /, node="n1", gpu=0, **fields):
        given = event(kind, node, gpu, **{"at": self.now} | fields)
        if node in self._boots and given.source.startswith("/nodes/"):
            given.agentid, given.bootid = f"agent-{node}", f"boot-{self._boots[node]}"
            given.agentseq = next(self._sequences[node])
        self.step(given)
        return given

    def tell(self, events):
        for kind, node, gpu, fields in events:
            self.read(kind, node, gpu, **fields)
        self.settle()

    def task(self, node="n1", inspect=False):
        """A call that is blocked is made once in each `settle`."""
        task = super().task(node, inspect)
        return None if task and (task.node, task.kind) in self._tried else task

    def settle(self, inspect=False):
        self._tried = set()
        super().settle(inspect)

    def perform(self, task):
        self.calls.append(task)
        if task.kind in self.blocked:
            self._tried.add((task.node, task.kind))
            return self.blocked[task.kind](task)
        return super().perform(task)

    def called(self, kind):
        return [task for task in self.calls if task.kind == kind]

    def asked(self, node="n1"):
        """The request for each kind of task that the node has now."""
        tasks = requests_of(self.state.nodes[node]).all_tasks()
        return {task.kind: (request, task) for request, task in tasks.items()}

    def answer(self, kind, status="passed", node="n1", **fields):
        self.send("task.completed", node, None, task=kind, request=self.asked(node)[kind][0], status=status, **fields)

    def reach(self, kind, node="n1"):
        """Lets the rung begin, on a node with no process in the way."""
        self.wait(5)
        self.answer("idle", node=node)
        assert kind is None or list(self.asked(node)) == [kind]

    def reset(self, *gpus, node="n1"):
        """The agent resets them, and the poll after it shows that they are well."""
        request = self.asked(node)["reset_gpu"][0]
        for gpu in gpus:
            self.read("device.reset", node, gpu)
            self.read("repair.completed", node, gpu, kind="row_remap")
            self.read("recovery.completed", node, gpu, action="drain_and_reset")
        self.send("task.completed", node, None, task="reset_gpu", request=request, status="passed")

    def reboot(self, node="n1", cured=True):
        conditions = self.state.nodes[node].conditions.values()
        remedies, left = self.state.nodes[node].remedies, [each for each in conditions if each.source != "/engine"]
        self.send("agent.stopped", node)
        self._boots[node] += 1
        self.send("node.rebooted", node)
        listed = [{"condition": e.condition or e.id, "type": e.type, "since": e.time, "data": e.data} for e in left]
        slots = [each.slot for each in left if each.slot] * cured
        self.send("agent.started", node, remedies=remedies, conditions=[] if cured else listed, answering=slots)

    def story(self, node="n1"):
        """The ladder's decisions, such as `started reset_gpu`."""
        own = (each for each in self.decisions if each.type.startswith("remediation.") and each.node == node)
        words = ((each.type.partition(".")[2], each.data) for each in own)
        return [
            f"{'called off' if data.get('called_off') else verb} {data['step']}" if verb != "exhausted" else verb
            for verb, data in words
        ]


@pytest.fixture
def mending(tmp_path):
    def make(rules=None, nodes=("n1",), **settings):
        rig = Mending(tmp_path, rules, **settings)
        for node in nodes:
            rig.join(node)
        return rig

    return make
