"""The whole ladder under the shipped rules: real daemons, NATS, Kubernetes and Slurm, and a fake driver.

The tests play the machine: they end a job's process once the scheduler has ended the job, and stop and start the agent
when something has asked for a reboot.
"""

import asyncio
import json
import pwd
import signal
from pathlib import Path

import pytest

from gpu_watchdog.rules.loading import shipped_rules
from support.kubernetes import GpuOperator
from support.parts import eventually


class Lone:
    """A machine with no scheduler."""

    config, reboots = None, 0

    def start_job(self, name):
        return name, "/user.slice"

    def runs(self, job):
        return True

    def play(self):
        pass

    def boot(self):
        pass


class OnKubernetes(Lone):
    def __init__(self, kube):
        kube.add_nodes("n1")
        self.kube, self.config, self.out, self.operator = kube, kube.config, kube.unschedulable, GpuOperator(kube, "n1")

    def start_job(self, name):
        uid = self.kube.add_pod(name, "n1", annotations={"gpu-watchdog/owner": "nobody"})
        return name, f"/kubepods/burstable/pod{uid}/0123abcd"

    def runs(self, job):
        return job in self.kube.pods()

    def play(self):
        self.kube.finish_evictions()
        self.operator.sync()


class OnSlurm(Lone):
    def __init__(self, slurm, folder):
        self.slurm, self.config, self.out, self._folder = slurm, slurm.config | {"requeue": True}, slurm.drained, folder

    reboots = property(lambda self: self.slurm.reboots("n1"))

    def start_job(self, name):
        """It fails once a file of its name appears."""
        job = self.slurm.submit(
            "n1", name=name, command=f"until [ -e {self._folder / name} ]; do sleep .1; done; exit 1"
        )
        return job, f"/system.slice/slurmstepd.scope/job_{job}/step_batch/user/task_0"

    def runs(self, job):
        return self.slurm.job_state(job) == "RUNNING" and not self.slurm.restarts(job)

    def kill(self, name, job):
        (self._folder / name).touch()
        self.slurm.daemons.wait_until(lambda: self.slurm.job_state(job) == "FAILED")
        (self._folder / name).unlink()

    def boot(self):
        self.slurm.register("n1", booted=True)


class Site:
    def __init__(self, fleet, nvml, cuda, slack, pagerduty, cluster, folder):
        self.fleet, self.nvml, self.cuda, self.cluster, self.jobs = fleet, nvml, cuda, cluster, {}
        self.gpus = [nvml.add(), nvml.add()]
        cuda.follow(nvml)
        self.asked, self.boots, self.after_boot = folder / "asked", 0, lambda: None
        self.asked.touch()
        waits = [{"name": each.spec.name, "until": {"for": "1s"}} for each in shipped_rules() if each.policy.probation]
        fleet.rules.write_text(json.dumps({"rules": waits}))
        bot = {"kind": "slack", "token": slack.token, "api_url": slack.api_url, "group_interval": "1s"}
        pager = {"kind": "pagerduty", "routing_key": pagerduty.routing_key, "api_url": pagerduty.url}
        fleet.config["engine"] = {
            "extra_rules": str(fleet.rules),
            "scheduler": cluster.config,
            "receivers": {"ops": bot | {"channel": "ops"}, "pager": pager | {"min_severity": "critical"}},
            "owners": {"via": bot, "addresses": {"nobody": "U1"}},
            "commands": {"power-cycle": {"argv": self._asks("power-cycle")}},
            "remediation": {"steps": ["reset_gpu", "reboot", {"run": "power-cycle"}]},
        }

    def _asks(self, what):
        return ["sh", "-c", f"echo {what} >> {self.asked}"]

    def start_job(self, name, gpu):
        job, cgroup = self.cluster.start_job(name)
        self.nvml.process(pid := 100 + gpu, cgroup=cgroup, uid=pwd.getpwnam("nobody").pw_uid)
        self.gpus[gpu].set(pids=[pid])
        self.jobs[gpu] = job
        return job

    def end_process(self, gpu):
        self.gpus[gpu].set(pids=[])
        self.nvml.end_process(100 + gpu)
        del self.jobs[gpu]

    async def start(self, **engine):
        self.engine = await self.fleet.start_engine(**engine)
        self._start_agent()
        await self.fleet.wait_for("agent.started")

    def _start_agent(self):
        remedies = {"reset_gpu": {}, "reboot": {"argv": self._asks("reboot")}}
        agent = self.nvml.agent_config | {"node": "n1", "heartbeat": "200ms", "remedies": remedies}
        self.agent = self.fleet.cli.start("agent", config=self.fleet.config | {"agent": agent}, env=self.cuda.env)

    def _play(self):
        self.cluster.play()
        for gpu in [gpu for gpu, job in self.jobs.items() if not self.cluster.runs(job)]:
            self.end_process(gpu)
        if len(self.asked.read_text().split()) + self.cluster.reboots > self.boots:
            self.boots += 1
            self.agent.stop()
            for gpu in self.gpus:
                gpu.recover()
            self.nvml.reboot()
            self.cluster.boot()
            self.after_boot()
            self._start_agent()

    async def until(self, kind):
        async def happened():
            await asyncio.to_thread(self._play)
            return await self.fleet.events(kind)

        return await eventually(happened, timeout=180)

    async def steps(self, kind="started"):
        return [data["step"] for data in await self.fleet.events(f"remediation.{kind}")]


@pytest.fixture
def site(request, fleet, fake_nvml, cuda, slack, pagerduty, tmp_path):
    server = request.param and request.getfixturevalue(request.param)
    make = {"kube": OnKubernetes, "slurm": lambda slurm: OnSlurm(slurm, Path(slurm.folder)), None: lambda _: Lone()}
    return Site(fleet, fake_nvml, cuda, slack, pagerduty, make[request.param](server), tmp_path)


def on(*clusters):
    return pytest.mark.parametrize("site", clusters, indirect=True)


def to(slack, channel):
    return [message for message in slack.messages if message.channel == channel]


def double_bit_error(gpu):
    gpu.xid(48)
    gpu.ecc(uncorrected=1)
    gpu.set(rows_pending=1, recovery=4)


@on("kube", "slurm")
async def test_a_double_bit_error_ends_in_one_reset_and_the_other_gpus_job_goes_on(site, slack, pagerduty):
    victim, neighbour = site.start_job("victim", 0), site.start_job("neighbour", 1)
    await site.start()
    double_bit_error(gpu := site.gpus[0])
    await site.until("node.released")
    assert (site.nvml.smi.resets, site.boots, await site.steps("completed")) == ([[gpu.uuid]], 0, ["reset_gpu"])
    assert (site.cluster.runs(victim), site.cluster.runs(neighbour), site.cluster.out()) == (False, True, set())
    assert (set(site.cuda.contexts), gpu.values["persistence"]) == ({gpu.pci}, 1)
    await eventually(lambda: any("The step to reset GPU 0 worked" in each.text for each in to(slack, "ops")[-1:]))
    assert ([each.thread_ts for each in to(slack, "ops")].count(None), pagerduty.pages) == (1, [])


@on("kube")
@pytest.mark.parametrize("ending", ["crash", "wipe"])
async def test_the_operators_programs_are_away_for_the_reset_and_always_come_back(site, ending):
    operator = site.cluster.operator
    site.nvml.smi.hangs = True
    await site.start(lease="3s", reconcile_interval="1s")
    double_bit_error(site.gpus[0])
    await eventually(lambda: operator.sync() or site.nvml.smi.resets, timeout=90)
    assert operator.CLIENTS.isdisjoint(operator.pods("n1"))
    site.engine.stop(signal.SIGKILL)
    if ending == "wipe":
        await site.fleet.bus.destroy()
    site.nvml.smi.hangs = False
    await site.fleet.start_engine()
    await eventually(lambda: set(operator.labels("n1").values()) == {"true"}, timeout=90)
    if ending == "crash":
        await site.until("node.released")
        assert len(site.nvml.smi.resets) == 1


@on("kube", "slurm")
async def test_xid_79_ends_in_a_reboot_and_the_return(site, slack):
    victim, neighbour = site.start_job("victim", 0), site.start_job("neighbour", 1)
    await site.start()
    if is_slurm := isinstance(site.cluster, OnSlurm):
        site.cluster.kill("victim", victim)
    site.gpus[0].xid(79)
    site.gpus[0].lose()
    await site.until("node.released")
    assert (site.boots, site.cluster.reboots, site.nvml.smi.resets) == (1, is_slurm, [])
    assert (await site.steps(), await site.steps("completed"), site.cluster.out()) == (["reboot"], ["reboot"], set())
    assert set(site.cuda.contexts) == {gpu.pci for gpu in site.gpus}
    [told] = to(slack, "U1")
    assert ("are requeued" in told.text, "restart from" in told.text) == (is_slurm, not is_slurm)
    if is_slurm:
        assert [site.cluster.slurm.restarts(job) for job in (victim, neighbour)] == [1, 1]
        assert not site.cluster.slurm.flags("n1") & {"DOWN", "DRAIN"}


@on("kube", "slurm")
async def test_a_fault_that_survives_every_rung_ends_with_a_person_once(site, slack, pagerduty):
    await site.start()
    site.nvml.smi.cures = False
    site.cuda.script(gpu := site.gpus[0], stuck_at=70_000)
    double_bit_error(gpu)
    await site.until("remediation.exhausted")

    # A stop between sending a message and recording that would repeat it.
    async def all_recorded():
        return not (await site.fleet.state()).notices

    await eventually(all_recorded)
    site.engine.stop()
    await site.fleet.start_engine()
    steps = ["reset_gpu", "reboot", "run power-cycle"]
    assert (await site.steps(), await site.steps("failed"), site.boots) == (steps, steps, 2)
    [message] = [each for each in to(slack, "ops") if "Needs a person" in each.text]
    assert all(
        words in message.text for words in ("reset GPU 0 failed", "run power-cycle failed", gpu.values["serial"])
    )
    assert (message.body["reply_broadcast"], len(pagerduty.pages), site.cluster.out()) == (True, 1, {"n1"})
    assert len(await site.fleet.events("remediation.exhausted")) == 1
    assert site.fleet.run("release", "n1").returncode == 0
    await eventually(lambda: site.cluster.out() == set() and site.cluster.play() is None)


@on(None)
async def test_with_no_scheduler_it_waits_for_the_process_and_kills_none(site):
    site.start_job("victim", 0)
    await site.start()
    double_bit_error(site.gpus[0])
    await site.until("task.completed")
    await eventually(lambda: "(pid 100) of nobody" in site.fleet.run("explain", "n1").stdout)
    assert site.nvml.smi.resets == []
    site.end_process(0)
    await site.until("node.released")
    assert await site.steps("completed") == ["reset_gpu"]


@on("slurm")
async def test_a_person_has_a_healthy_node_rebooted(site):
    await site.start()
    await eventually(lambda: site.fleet.run("remediate", "n1").returncode == 0)
    await site.until("node.released")
    assert (site.cluster.reboots, await site.steps("completed"), site.cluster.out()) == (1, ["reboot"], set())


@on("kube")
async def test_a_device_plugin_that_is_away_for_a_reset_is_no_wrong_count_of_gpus(site):
    def advertise(count):
        gpus = {"nvidia.com/gpu": count}
        site.cluster.kube.api("PATCH", "/api/v1/nodes/n1/status", {"status": {"capacity": gpus, "allocatable": gpus}})

    advertise("2")
    await site.start(reconcile_interval="100ms")
    double_bit_error(site.gpus[0])
    await eventually(lambda: site.cluster.operator.labels("n1")["device-plugin"] != "true", timeout=90)
    advertise("0")
    await asyncio.sleep(6)
    assert await site.fleet.events("census.disagreed") == []
    site.fleet.run("hold", "n1")
    await site.fleet.wait_for("census.disagreed")
