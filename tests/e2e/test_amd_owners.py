"""Whose job is on an AMD card, from the real agent and scheduler to `gpus` and the owner's message."""

import json

import pytest

from support.host import Host
from support.kfd import Kfd
from support.kubernetes import NODES
from support.parts import eventually

CARDS = [f"0000:{0x10 + number:02x}:00.0" for number in range(8)]


class AmdNode:
    def __init__(self, fleet, nvml, slack):
        self.fleet, self.nvml, self.slack, self.host = fleet, nvml, slack, Host(nvml.root)
        for pci in CARDS:
            self.host.add_amd(pci)

    def run(self, *jobs):
        """One process for each cgroup, on a card of its own, that has opened all the cards."""
        self.kfd = Kfd(self.host)
        for pci in CARDS:
            self.kfd.add_gpu(pci)
        for pid, (cgroup, card) in enumerate(jobs, 101):
            self.host.add_process(pid, cgroup=f"0::{cgroup}")
            self.kfd.open(pid)
            self.kfd.add_queue(pid, CARDS[card])

    async def start(self, scheduler, *people):
        via = {"kind": "slack", "token": self.slack.token, "api_url": self.slack.api_url}
        owners = {"via": via, "addresses": {name: f"U{number}" for number, name in enumerate(people, 1)}}
        await self.fleet.start_engine(rules=None, scheduler=scheduler, receivers={}, owners=owners)
        self.fleet.start_agent(self.nvml, kernel_log=str(self.host.kernel_log))
        await self.fleet.wait_for("agent.started")

    async def shows(self, users):
        def shown():
            rows = self.fleet.cli.json("gpus", config=self.fleet.config)
            return len(rows) == 8 and {n: row["users"] for n, row in enumerate(rows) if row["in_use"]} == users

        await eventually(shown, timeout=60)

    def fail(self, card):
        self.host.log(f"amdgpu {CARDS[card]}: amdgpu: 1 uncorrectable hardware errors detected in umc block")

    async def told(self, count):
        await self.fleet.wait_for("notification.sent", count, timeout=90)
        assert all("hardware failed" in message.text for message in self.slack.messages)
        return [(message.channel, json.dumps(message.body)) for message in self.slack.messages]


@pytest.fixture
def amd(fleet, fake_nvml, slack):
    return AmdNode(fleet, fake_nvml, slack)


def add_pods(kube, **gpus):
    status = {"capacity": {"amd.com/gpu": "8"}, "conditions": [{"type": "Ready", "status": "True"}]}
    kube.api("POST", NODES, {"metadata": {"name": "n1"}, "status": status})
    return [
        kube.add_pod(f"{name}-pod", "n1", annotations={"gpu-watchdog/owner": name}, limits={"amd.com/gpu": str(count)})
        for name, count in gpus.items()
    ]


async def test_kfd_tells_which_of_two_pods_is_on_the_card(amd, kube):
    first, second = (f"/kubepods/burstable/pod{uid}/0123abcd" for uid in add_pods(kube, ada=1, bo=1))
    amd.run((first, 5), (second, 2))
    await amd.start(kube.config, "ada", "bo")
    await amd.shows({5: ["default/ada-pod"], 2: ["default/bo-pod"]})
    amd.fail(2)
    ((to, text),) = await amd.told(1)
    assert (to, "bo-pod" in text, "ada-pod" in text) == ("U2", True, False)


async def test_without_kfd_the_pod_that_has_all_the_cards_is_told(amd, kube):
    add_pods(kube, ada=8)
    await amd.start(kube.config, "ada")
    await amd.shows({number: ["default/ada-pod"] for number in range(8)})
    amd.host.drop(CARDS[3])
    ((to, text),) = await amd.told(1)
    assert (to, "ada-pod" in text) == ("U1", True)


async def test_without_kfd_slurm_says_whose_each_card_is_and_a_job_hears_once(amd, slurm):
    first = slurm.submit("n1", user="nobody", name="first-job", gpus=2)
    second = slurm.submit("n1", user="daemon", name="second-job")
    await amd.start(slurm.config, "nobody", "daemon")
    await amd.shows({0: [f"nobody (job {first})"], 1: [f"nobody (job {first})"], 2: [f"daemon (job {second})"]})
    amd.fail(0)
    await amd.told(1)
    for card in (1, 7, 2):
        amd.fail(card)
    told = [(to, "first-job" in text, "second-job" in text) for to, text in await amd.told(2)]
    assert told == [("U1", True, False), ("U2", False, True)]
