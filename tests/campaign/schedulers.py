"""Kubernetes and Slurm as the campaign needs them: behind a link, watched, and with an administrator and jobs."""

import asyncio
import fcntl
import json
import re
import ssl
import time
from contextlib import asynccontextmanager
from itertools import count

import httpx2

from campaign.proxy import Link
from campaign.record import Flip
from support.kubernetes import NODES

_PODS = "/api/v1/namespaces/default/pods"


class Kubernetes:
    def __init__(self, kube, folder, record):
        self.link, self._kube, self._folder, self._record = Link(), kube, folder, record
        trust = ssl.create_default_context(cafile=kube.ca_file)
        self._http = httpx2.AsyncClient(
            base_url=kube.url, headers=kube.http.headers, verify=trust, trust_env=False, timeout=None
        )
        self._numbers = count()
        record.secrets.append(kube.token)

    async def settings(self):
        server = f"https://127.0.0.1:{await self.link.to(self._kube.port)}"
        cluster = {"server": server, "certificate-authority": str(self._kube.ca_file)}
        kubeconfig = self._kube.write_kubeconfig(self._folder / "kubeconfig", {"token": self._kube.token}, cluster)
        return {"kind": "kubernetes", "kubeconfig": str(kubeconfig)}

    async def close(self):
        await self.link.close()
        await self._http.aclose()

    async def add(self, node):
        gpus = {"nvidia.com/gpu": str(len(node.nvml.gpus))}
        status = {"capacity": gpus, "allocatable": gpus, "conditions": [{"type": "Ready", "status": "True"}]}
        # The server records who set a field only on an object that had one from the start, as a kubelet's has.
        metadata = {"name": node.name, "labels": {"kubernetes.io/os": "linux", "pool": f"of-{node.name}"}}
        (await self._http.post(NODES, json={"metadata": metadata, "status": status})).raise_for_status()

    async def remove(self, node):
        (await self._http.delete(f"{NODES}/{node.name}")).raise_for_status()
        # As the controller does that collects the pods of deleted nodes.
        await self._http.delete(_PODS, params={"fieldSelector": f"spec.nodeName={node.name}", "gracePeriodSeconds": 0})

    async def watch(self):
        """A watch shows every state that the nodes were ever in, however briefly."""
        version, out = (await self._http.get(NODES)).json()["metadata"]["resourceVersion"], set()
        while True:
            async with self._http.stream("GET", NODES, params={"watch": "1", "resourceVersion": version}) as watch:
                async for line in watch.aiter_lines():
                    news = json.loads(line)
                    name, version = (news["object"]["metadata"][key] for key in ("name", "resourceVersion"))
                    if is_gone := news["type"] == "DELETED":
                        self._record.admin_writes.add(version)
                    if (news["object"]["spec"].get("unschedulable", False) and not is_gone) != (name in out):
                        out ^= {name}
                        self._record.flips.append(Flip(name, name in out, version, time.time()))

    async def out(self):
        return await asyncio.to_thread(self._kube.unschedulable)

    async def set_out(self, name, wanted, anyones=False):
        """As the administrator. Returns whether that was a change. He lifts only his own cordon, unless `anyones`."""
        path = f"{NODES}/{name}"
        while (found := await self._http.get(path)).status_code != 404:
            node = found.json()
            is_his = any(each["manager"] == "kubectl" for each in node["metadata"]["managedFields"])
            if node["spec"].get("unschedulable", False) == wanted or not (wanted or anyones or is_his):
                break
            patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}}
            patch["spec"] = {"unschedulable": wanted or None}
            headers = {"Content-Type": "application/strategic-merge-patch+json"}
            answer = await self._http.patch(path, json=patch, headers=headers, params={"fieldManager": "kubectl"})
            if answer.status_code not in (404, 409):
                self._record.admin_writes.add(answer.raise_for_status().json()["metadata"]["resourceVersion"])
                return True
        return False

    async def job_on(self, node):
        """The control group of the node's job, if one runs. It plays the kubelet, and the owner who submits another."""
        on_node = {"fieldSelector": f"spec.nodeName={node.name}"}
        for pod in (each["metadata"] for each in (await self._http.get(_PODS, params=on_node)).json()["items"]):
            if "deletionTimestamp" not in pod:
                return f"/kubepods/burstable/pod{pod['uid']}/0123abcd"
            await self._end(pod["name"])
            return None
        if await self._takes_jobs(name := node.name):
            await asyncio.to_thread(self._kube.add_pod, pod := f"job-{next(self._numbers)}", name)
            # A real scheduler would not have bound it.
            if not await self._takes_jobs(name):
                await self._end(pod)
        return None

    def reboots(self, node):
        return 0

    async def booted(self, node):
        pass

    async def _takes_jobs(self, name):
        found = await self._http.get(f"{NODES}/{name}")
        return found.is_success and not found.json()["spec"].get("unschedulable")

    async def _end(self, pod):
        await self._http.delete(f"{_PODS}/{pod}", params={"gracePeriodSeconds": 0})


# The shared lock keeps the engines' calls apart from the administrator's.
_CLIENT = """#!/bin/sh
exec 9>>{calls}
flock --shared 9
echo "$PPID $* " >&9
exec {real} "$@"
"""
_STATE_SET = re.compile(r"update_node: node (\S+) state set to (\w+)")


class Slurm:
    """Slurm has no watch, but its controller logs each change that a client asks for."""

    def __init__(self, slurm, folder, record):
        self.link, self._slurm, self._folder, self._record = Link(), slurm, folder, record
        self._calls, self._log = folder / "slurm-calls", slurm.folder / "slurmctld.log"
        self._read_to, self._holders, self._versions = self._log.stat().st_size, {}, count()
        self._administering = asyncio.Lock()

    async def settings(self):
        conf = self._slurm.conf.read_text()
        port = re.search(r"SlurmctldPort=(\d+)", conf)
        (own := self._folder / "slurm.conf").write_text(
            conf.replace(port[0], f"SlurmctldPort={await self.link.to(int(port[1]))}")
        )
        self._calls.touch()
        for name in ("scontrol", "squeue"):
            (self._folder / name).write_text(_CLIENT.format(calls=self._calls, real=self._slurm.bin / name))
            (self._folder / name).chmod(0o755)
        return {"kind": "slurm", "scontrol": str(self._folder / "scontrol"), "slurm_conf": str(own), "requeue": True}

    async def close(self):
        await self.link.close()

    async def add(self, node):
        """Its nodes are in slurm.conf."""

    async def watch(self):
        while True:
            async with self._administering:
                self._follow("watchdog")
            await asyncio.sleep(0.02)

    async def out(self):
        return await asyncio.to_thread(self._slurm.drained)

    async def set_out(self, name, wanted, anyones=False):
        async with self._alone():
            holder = self._holders.get(name)
            if bool(holder) == wanted or not (wanted or anyones or holder == "admin"):
                return False
            change = ("state=drain", "reason=maintenance") if wanted else ("state=undrain",)
            await asyncio.to_thread(self._slurm.update, name, *change)
            with self._calls.open("a") as calls:
                calls.write(f"admin {name} \n")
            self._follow("admin")
            return True

    async def job_on(self, node):
        """Each node has one job, which waits for it whenever it has been requeued."""
        listed = await asyncio.to_thread(self._slurm.run, "squeue", "-h", f"--name=on-{node.name}", "-o%i %T %r")
        if not listed:
            options = f"--nodelist={node.name}", f"--job-name=on-{node.name}", "--gres=gpu:1", "--wrap=sleep 86400"
            await asyncio.to_thread(self._slurm.run, "sbatch", "--output=/dev/null", *options)
            return None
        job, state, reason = listed.split(maxsplit=2)
        if reason == "BeginTime":
            # Slurm holds a requeued job back for two minutes.
            await asyncio.to_thread(self._slurm.run, "scancel", job)
        return f"/system.slice/slurmstepd.scope/job_{job}/step_batch/user/task_0" if state == "RUNNING" else None

    def reboots(self, node):
        return self._slurm.reboots(node.name)

    async def booted(self, node):
        await asyncio.to_thread(self._slurm.register, node.name, booted=True)

    @asynccontextmanager
    async def _alone(self):
        with self._calls.open("a") as calls:
            await asyncio.to_thread(fcntl.flock, calls, fcntl.LOCK_EX)
            async with self._administering:
                self._follow("watchdog")
                yield

    def _follow(self, actor):
        with self._log.open("rb") as log:
            log.seek(self._read_to)
            lines = log.read().rpartition(b"\n")[0]
        self._read_to += len(lines)
        for name, state in _STATE_SET.findall(lines.decode(errors="replace")):
            holder, drains = self._holders.get(name), state.startswith("DRAIN")
            if actor == "watchdog" and self._is_overtaken(name):
                self._record.races.append((name, time.time()))
                if holder == "admin":
                    holder = self._flip(name, False, "admin")
            if drains and holder == "admin" and actor == "watchdog":
                holder = self._flip(name, False, actor)
            if drains != bool(holder):
                self._flip(name, drains, actor)

    def _flip(self, name, drains, actor):
        self._record.flips.append(Flip(name, drains, version := str(next(self._versions)), time.time()))
        if actor == "admin":
            self._record.admin_writes.add(version)
        self._holders[name] = actor if drains else None
        return self._holders[name]

    def _is_overtaken(self, name):
        """Whether the administrator wrote between an engine's read and its write. Slurm has no conditional update."""
        about = [line.split() for line in self._calls.read_text().splitlines() if re.search(rf"\b{name} ", line)]
        writes = [place for place, words in enumerate(about) if words[1] == "update"]
        reads = [place for place in range(writes[-1]) if about[place][0] == about[writes[-1]][0]] if writes else []
        return bool(reads) and any(words[0] == "admin" for words in about[reads[-1] :])
