"""Runs the real agent, bus and engine, with the shipped rules, on the readings of real machines.

    python benchmarks/captures.py FOLDER

The folder holds the output of `nvidia-smi -q` or `-q -x` from healthy machines. Each must raise nothing, idle or under
load, and be cordoned and released for each fault that is laid over it. The exit status is 1 for a wrong result, and 2
if the run could not be made. See docs/design/real-data.md.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import pytest
from bench import bench
from fleet_clock import FleetClock
from smi_capture import MIB, CaptureError, read_folder, warmed

from gpu_watchdog.bus.port import BusError, publish
from support import nvml
from support.commands import Commands
from support.endpoint import Endpoint
from support.events import event
from support.host import Host
from support.kubernetes import NODES
from support.parts import eventually

# More than the agent's longest debounce (60 polls) and the shipped rules' longest wait (30 minutes).
POLLS, WAIT = 75, 3600
INTERVAL = "400ms"
XID_EVENTS, THERMAL_SLOWDOWNS = 0x8, 0x68
HEALTHY = ("idle", "load")
COMPARISONS = ("clock.lagging", "temperature.diverged")


def thresholds(values):
    """What docs/reference/agent.md promises for these readings. It shares no code with the agent."""

    def levels(slowdown=None, maximum=None, shutdown=None):
        critical = slowdown or maximum or (shutdown - 5 if shutdown else 100)
        return {"warning": min(critical - 5, maximum or critical), "critical": critical}

    shutdown, slowdown, memory_maximum, maximum = values["limits"]
    if not slowdown and values.get("margin", 0) > 0 and "celsius" in values:
        no_margin_at = values["celsius"] + values["margin"]
        shutdown, slowdown, _, maximum = (None if n is None else no_margin_at - n for n in values["t_limits"])
        maximum = maximum or no_margin_at
    found = {"core": levels(slowdown, maximum, shutdown)} if "celsius" in values else {}
    return found | ({"memory": levels(maximum=memory_maximum)} if values.get("memory_celsius") else {})


class CapturedGpu(nvml.FakeGpu):
    """It answers with a card's readings and nothing else: none of the made-up shapes' values."""

    energy = 10**12

    def show(self, card):
        self.card = card
        self.values = card.values | _process_lists(card.processes)
        # nvidia-smi -q prints neither, and the agent needs them to hear of an Xid and to notice a reset.
        self.values |= {"events": XID_EVENTS, "energy": self.energy}
        links = range(len(card.values.get("links", ())))
        self.values |= {f"field.{counter}.{link}": None for counter in (161, 162, 163) for link in links}
        if not links:
            self.values["field.91.0"] = None
        if card.values.get("mig"):
            self.values["mig_places"] = len(card.instances)

    def lines(self):
        yield from super().lines()
        for place, instance in enumerate(self.card.instances):
            name = f"{self.sku} MIG {instance.profile}" if instance.profile else self.sku
            values = {"name": name, "uuid": f"MIG-{self.uuid[4:-2]}{place:02x}"}
            values |= {"memory": instance.memory, "used": instance.used}
            values |= _process_lists([each for each in self.card.processes if each.instance == instance.ids])
            number = 100 * (self.number + 1) + place
            yield from (f"{number}.{key} {value}" for key, value in values.items() if value is not None)


def _process_lists(processes):
    kinds = {"pids": "C", "graphics_pids": "G", "mps_pids": "M"}
    return {key: [each.pid for each in processes if letter in each.kind] for key, letter in kinds.items()}


class Machine:
    """A capture as a fake driver, sysfs and proc. Faults are laid over its last GPU."""

    def __init__(self, capture, folder, libraries):
        folder.mkdir()
        self.capture, self.folder = capture, folder
        self.nvml = nvml.FakeNvml(folder, libraries)
        self.host = Host(self.nvml.root)
        for number, card in enumerate(capture.idle):
            self.nvml.gpus.append(CapturedGpu(self.nvml, number, {}))
            self.host.add_nvidia(card.values["pci"], device=card.device_id, kind=card.pci_class)
        self.gpu = self.nvml.gpus[-1]
        self.show(capture.idle)
        self.nvml.set(version=capture.driver)

    def show(self, cards):
        self.cards = cards
        for gpu, card in zip(self.nvml.gpus, cards, strict=True):
            gpu.show(card)
            # The kernel gives 0 for a width that it does not know.
            widths = {
                "current_link_width": card.values.get("width", 0),
                "max_link_width": card.values.get("max_width", 0),
            }
            config = b"\xde\x10" + card.device_id.to_bytes(2, "little") + bytes(60)
            self.host.set(gpu.pci, widths | {"config": config})
            for process in card.processes:
                self.host.add_process(process.pid, process.name)
        self.nvml.write()

    def overheat(self):
        """One degree past the critical temperature, with the clocks cut."""
        values = self.gpu.values
        degrees = thresholds(values)["core"]["critical"] + 1 - values["celsius"]
        slowed = {"reasons": values["reasons"] | THERMAL_SLOWDOWNS} if "reasons" in values else {}
        self.gpu.set(**warmed(values, degrees), **slowed)

    def ecc_error(self):
        """Only the counters and the pending repair show it, so that the verdict rests on what this card can report."""
        values = self.gpu.values
        counts = {key: values[key] + 1 for key in ("uncorrected", "lifetime_uncorrected") if key in values}
        self.gpu.set(**counts, **{key: 1 for key in ("rows_pending", "pages_pending") if key in values})

    def lose(self):
        self.nvml.log(
            f"NVRM: Xid (PCI:{self.gpu.pci[:-2]}): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
        )
        self.nvml.log(f"NVRM: GPU {self.gpu.pci}: GPU has fallen off the bus.")
        self.host.drop(self.gpu.pci)
        self.gpu.lose("handle")

    def restart(self, gpus):
        """These GPUs start afresh, as at a reset or reboot, and the machine is idle. Lifetime counts stay."""
        cards = list(self.capture.idle)
        for gpu in gpus:
            card = cards[gpu.number]
            fresh = {key: 0 for key in ("corrected", "uncorrected", "replays") if key in card.values}
            kept = {key: value for key, value in gpu.values.items() if key.startswith("lifetime_")}
            cards[gpu.number] = replace(card, values=card.values | fresh | kept)
            gpu.energy, gpu.handle_error = 1000, None
        self.show(cards)

    def resources(self):
        """What NVIDIA's device plugin would advertise, with the `mixed` strategy for MIG."""
        names = ["nvidia.com/gpu" for card in self.cards if not card.values.get("mig")]
        names += [f"nvidia.com/mig-{each.profile}" for card in self.cards for each in card.instances if each.profile]
        return {name: str(count) for name, count in Counter(names).items()}


# For each fault: the reading that a card needs to show it, how it is laid, and the event that must report it.
FAULTS = {
    "heat": ("celsius", Machine.overheat, "temperature.crossed"),
    "ecc": ("uncorrected", Machine.ecc_error, "ecc.errors"),
    "lost": ("pci", Machine.lose, "device.lost"),
}


def differences(what, expected, got):
    return [] if expected == got else [f"{what}: expected {expected}, got {got}"]


def wrong_in_report(cards, report):
    """Where an agent's report differs from the capture."""
    readings = {each["gpu"].get("pci"): each for each in report["gpus"]}
    wrong = differences("GPUs in the report", {card.values["pci"] for card in cards}, set(readings))
    for card in () if wrong else cards:
        values, reading = card.values, readings[pci := card.values["pci"]]
        got = {"name": reading["gpu"].get("sku"), "memory": reading.get("memory_bytes")} | reading.get("ecc", {})
        got |= {"celsius": reading.get("temperatures", {}).get("core", {}).get("celsius")}
        got |= {"utilization": reading.get("utilization_percent")}
        got |= {key: reading.get(f"pcie_{key}") for key in ("width", "max_width", "replays")}
        got |= {"links": list(reading.get("nvlinks", {}).values()) or None}
        got |= {"mhz": reading.get("clock_mhz")}
        for key, value in got.items():
            wrong += differences(f"{pci} {key}", values.get(key), value)
        for key, name in (("milliwatts", "power_watts"), ("max_milliwatts", "power_limit_watts")):
            wrong += differences(f"{pci} {name}", values.get(key) and round(values[key] / 1000), reading.get(name))
        profiles = [each.get("profile") for each in reading.get("mig_instances") or ()]
        wrong += differences(f"{pci} MIG profiles", [each.profile for each in card.instances], profiles)
        wrong += differences(f"{pci} thresholds", thresholds(values), report["thresholds"].get(pci, {}))
    return wrong


def wrong_in_rows(cards, rows):
    """Where the rows of `gpu-watchdog gpus` differ from the capture."""

    def state(card):
        named = any(each.profile for each in card.instances)
        offered = named if card.values.get("mig") else card.values.get("compute_mode") != 2
        return "in use" if card.has_job else "free" if offered else "not offered"

    wrong = differences("rows of `gpus`", len(cards), len(rows))
    by_address = {row["pci"]: (row["sku"], row["health"], row["state"]) for row in rows}
    for card in cards:
        pci = card.values["pci"]
        wrong += differences(f"{pci} in `gpus`", (card.values["name"], "healthy", state(card)), by_address.get(pci))
    for row in rows:
        if (left := row["memory_left_bytes"] or 0) > (total := row["memory_bytes"] or left):
            wrong.append(f"{row['pci']} in `gpus`: {left // MIB} MiB left on a card of {total // MIB} MiB")
    return wrong


class Node:
    """A machine with its agent."""

    def __init__(self, run, number, capture, fault):
        self.run, self.number, self.fault = run, number, fault
        self.name = f"node-{number}-{fault}"
        self.machine = Machine(capture, run.bench.folder / self.name, run.libraries)
        self.cli = Commands(self.machine.folder)
        agent = self.machine.nvml.agent_config | {"node": self.name, "interval": INTERVAL, "heartbeat": "3s"}
        self.config = run.bench.config | {"state_dir": str(self.machine.folder / "state"), "agent": agent}
        self.agent = None

    async def start(self):
        looks = self.machine.nvml.looks
        self.agent = self.cli.start("agent", config=self.config, env=self.run.clock.env | self.machine.nvml.env)
        self.run.bench.cli.daemons.append(self.agent)
        await self.polled(looks + 2)

    async def polled(self, looks):
        deadline = time.monotonic() + 120
        while self.machine.nvml.looks < looks:
            if self.agent.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the agent of {self.machine.capture.name} does not poll:\n{self.agent.log[-2000:]}")
            await asyncio.sleep(0.2)

    async def command(self, *args):
        """What it printed, if it failed. It runs on the real clock, since libfaketime makes `time.sleep` fail."""
        done = await asyncio.to_thread(self.cli.run, *args, config=self.config, env=self.machine.nvml.env)
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        return [f"`{args[0]}` exits with {done.returncode}: {said}"] if done.returncode else []

    async def cure(self, advice):
        """Returns what was done, and what went wrong with that."""
        machine = self.machine
        if self.fault == "heat":
            machine.show(machine.capture.idle)
            return "cooling", []
        if self.fault == "ecc" and "reset" in advice.lower():
            # Long enough for an agent whose clock is hours ahead.
            wrong = await self.command("pause", "--for", "1d")
            machine.restart([machine.gpu])
            return "reset", wrong + await self.command("pause", "--end")
        await asyncio.to_thread(self.agent.stop)
        machine.restart(machine.nvml.gpus)
        machine.nvml.reboot()
        await self.start()
        return "reboot", [] if "reboot" in advice.lower() else [f"the advice names no reboot: {advice!r}"]


class Run:
    """All the captures go through each phase together, as one fleet under one engine."""

    def __init__(self, bench, captures):
        self.bench, self.captures = bench, captures
        self.wrong, self.cures, self.events = {}, {}, []
        """The first two are by the capture's number and the phase or fault."""
        self._position, self._started = 0, time.monotonic()

    async def go(self):
        await self.start_servers()
        # Each fault has a node of its own, because the third cordon of one node is left to a person.
        first = await self.add_nodes("heat", range(len(self.captures)))
        for phase in HEALTHY:
            await self.healthy(first, phase)
        nodes = [node for node in first if self.can_show(node.number, "heat")]
        for fault in ("ecc", "lost"):
            nodes += await self.add_nodes(fault, [n for n in range(len(self.captures)) if self.can_show(n, fault)])
        await self.faults(nodes)
        await self.recoveries(nodes)

    def can_show(self, number, fault):
        return FAULTS[fault][0] in self.captures[number].load[-1].values

    def say(self, words):
        print(f"{time.monotonic() - self._started:4.0f} s  {words}", file=sys.stderr, flush=True)

    async def start_servers(self):
        bench = self.bench
        self.clock = await FleetClock(bench.folder, bench.server.port).start()
        bench.stack.push_async_callback(self.clock.close)
        (folder := bench.folder / "libraries").mkdir()
        self.libraries = nvml.build(folder)
        # It cannot be loaded, and hides a real CUDA library, which would list this machine's own GPUs.
        (self.libraries / "new/libcuda.so.1").touch()
        self.kube, self.webhook = bench.kubernetes(), bench.stack.enter_context(Endpoint())
        bench.stack.callback(self.stop_daemons)
        self.config = bench.config | {"bus": {"url": self.clock.url}}
        receivers = {"ops": {"kind": "webhook", "url": self.webhook.url, "group_interval": "1s"}}
        # A disagreement about the number of GPUs must last four reconcile intervals, and these follow the real clock.
        section = {"max_cordoned": "100%", "reconcile_interval": "3s", "scheduler": self.kube.config}
        config = self.config | {"engine": section | {"receivers": receivers}}
        self.engine = bench.cli.start("engine", config=config, env=self.clock.env | {"NO_PROXY": "127.0.0.1"})
        if not await self.within(120, lambda: '"leading"' in self.engine.log):
            raise RuntimeError(f"the engine did not start:\n{self.engine.log[-2000:]}")

    def stop_daemons(self):
        for daemon in self.bench.cli.daemons:
            daemon.process.terminate()
        for daemon in self.bench.cli.daemons:
            try:
                daemon.process.wait(15)
            except subprocess.TimeoutExpired:
                daemon.process.kill()
            self.clock.forget(daemon.process.pid)

    async def add_nodes(self, fault, numbers):
        nodes = [Node(self, number, self.captures[number], fault) for number in numbers]
        self.say(f"starting {len(nodes)} agents")
        for node in nodes:
            resources = node.machine.resources()
            status = {
                "capacity": resources,
                "allocatable": resources,
                "conditions": [{"type": "Ready", "status": "True"}],
            }
            await asyncio.to_thread(self.kube.api, "POST", NODES, {"metadata": {"name": node.name}, "status": status})
        await in_pairs(node.start() for node in nodes)
        return nodes

    async def healthy(self, nodes, phase):
        self.say(phase)
        seen = len(self.events)
        for node in nodes:
            node.machine.show(getattr(node.machine.capture, phase))
        checks, _ = await asyncio.gather(in_pairs(node.command("check") for node in nodes), self.let_time_pass(nodes))
        rows, reports, out = await self.rows(), await self.bench.bus.records("reports"), await self.cordoned()
        await self.read_events()
        for node, wrong in zip(nodes, checks, strict=True):
            cards = node.machine.cards
            self.wrong[node.number, phase] = wrong
            wrong += [
                f"incident {each['rule']}: {each['message']}" for each in self.said(node, "incident.opened", seen)
            ]
            wrong += [kind for kind in COMPARISONS if self.said(node, kind, seen)]
            wrong += ["cordoned"] * (node.name in out) + ["notified"] * bool(self.notifications(node))
            wrong += wrong_in_rows(cards, [row for row in rows if row["node"] == node.name])
            report = reports.get(node.name)
            wrong += wrong_in_report(cards, json.loads(report.value)) if report else ["no report on the bus"]
            announced = {each["sku"]: each["count"] for each in self.said(node, "sku.seen")}
            wrong += differences("sku.seen", dict(Counter(card.values["name"] for card in cards)), announced)

    async def faults(self, nodes):
        self.say("faults")
        for node in nodes:
            node.machine.show(node.machine.capture.load)
        await self.poll(nodes, 10)
        out = await self.cordoned()
        for node in nodes:
            self.wrong[node.number, node.fault] = ["cordoned before the fault"] * (node.name in out)
            FAULTS[node.fault][1](node.machine)
        await self.let_time_pass(nodes)

        async def all_out():
            return {node.name for node in nodes} <= await self.cordoned() and all(map(self.alarms, nodes))

        await self.within(20, all_out)
        rows, out = await self.rows(), await self.cordoned()
        await self.read_events()
        for node in nodes:
            wrong, pci, kind = self.wrong[node.number, node.fault], node.machine.gpu.pci, FAULTS[node.fault][2]
            wrong += differences(f"GPUs with {kind}", {pci}, {_address(each) for each in self.said(node, kind)})
            wrong += ["not cordoned"] * (node.name not in out) + ["no critical notification"] * (not self.alarms(node))
            wrong += ["released before the cure"] * bool(self.said(node, "node.released"))
            health = {each.pci: "healthy" for each in node.machine.nvml.gpus}
            health[pci] = "lost" if node.fault == "lost" else "faulty"
            got = [(row["pci"], row["health"]) for row in rows if row["node"] == node.name]
            wrong += differences("health in `gpus`", sorted(health.items()), sorted(got, key=str))

    async def recoveries(self, nodes):
        self.say("cures")
        advice = (" ".join(each.get("next_step") or "" for each in self.alarms(node)) for node in nodes)
        for node, (cure, wrong) in zip(nodes, await in_pairs(map(Node.cure, nodes, advice)), strict=True):
            self.cures[node.number, node.fault] = cure
            self.wrong[node.number, node.fault] += wrong
        await self.let_time_pass(nodes)

        async def all_back():
            return not await self.cordoned() and not any(map(self.unresolved, nodes))

        await self.within(30, all_back)
        # The engine copies the scheduler's view to the bus every 2 to 3 s.
        await asyncio.sleep(4)
        rows, out = await self.rows(), await self.cordoned()
        await self.read_events()
        for node in nodes:
            wrong, cure = self.wrong[node.number, node.fault], self.cures[node.number, node.fault]
            ended = {each["incident"] for each in self.said(node, "incident.resolved")}
            left = [each for each in self.said(node, "incident.opened") if each["incident"] not in ended]
            wrong += [f"still open after {cure}: {each['rule']}: {each['message']}" for each in left]
            if node.name in out:
                wrong.append(f"not released after {cure}")
            else:
                wrong += ["no notification of the end"] * bool(self.unresolved(node))
                wrong += wrong_in_rows(node.machine.cards, [row for row in rows if row["node"] == node.name])

    async def poll(self, nodes, count):
        for node, looks in [(node, node.machine.nvml.looks) for node in nodes]:
            await node.polled(looks + count)

    async def let_time_pass(self, nodes):
        """Outlast every debounce, and then every wait of the rules.

        The engine follows a jump of the clock within half a minute. A made-up slowdown on another node, which the
        shipped rules report only after a wait, shows when it has.
        """
        await self.poll(nodes, POLLS)
        bus, control = self.bench.bus, f"control-{int(self.clock.now())}"
        slowdown = {"cause": "power_brake", "condition": "slowdown/control"}
        await publish(bus, event("slowdown.started", control, at=self.clock.now(), **slowdown))
        async with asyncio.timeout(120):
            await self.bench.stored_up_to((await bus.info()).last)
        self.clock.advance(WAIT)
        if not await self.within(100, lambda: any(each["node"] == control for each in self._notifications())):
            raise RuntimeError(f"the engine did not follow the clock:\n{self.engine.log[-2000:]}")
        await self.poll(nodes, 10)

    async def within(self, seconds, check):
        """Whether it came true in time."""
        try:
            await eventually(check, seconds)
        except AssertionError:
            return False
        return True

    async def cordoned(self):
        await asyncio.sleep(0.5)
        return await asyncio.to_thread(self.kube.unschedulable)

    async def rows(self):
        arguments = ("gpus", "--output", "json")
        done = await asyncio.to_thread(self.bench.cli.run, *arguments, config=self.config, env=self.clock.env)
        if done.returncode:
            raise RuntimeError(f"`gpus` failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout)

    async def read_events(self):
        async with aclosing(self.bench.bus.read(self._position)) as batches:
            async for batch in batches:
                for entry in batch.entries:
                    self._position = entry.position
                    self.events.append(json.loads(entry.payload))
                if batch.at_end:
                    return

    def said(self, node, kind, start=0):
        """The data of the node's events of this type."""
        return [
            each["data"] for each in self.events[start:] if (each["type"], each["data"]["node"]) == (kind, node.name)
        ]

    def _notifications(self):
        return [each for request in list(self.webhook.requests) for each in request.body["notifications"]]

    def notifications(self, node):
        return [each for each in self._notifications() if each["node"] == node.name]

    def alarms(self, node):
        """The critical notifications that name the faulty GPU."""
        wanted = ("critical", node.machine.gpu.pci)
        return [each for each in self.notifications(node) if (each["severity"], _address(each)) == wanted]

    def unresolved(self, node):
        ended = {each["incident"] for each in self.notifications(node) if each["status"] == "resolved"}
        return {each["incident"] for each in self.alarms(node)} - ended


def _address(data):
    return (data.get("gpu") or {}).get("pci")


async def in_pairs(jobs):
    """Two at a time: starting dozens of programs at once would hold up the running agents."""
    results = []
    jobs = list(jobs)
    try:
        while jobs:
            pair, jobs = jobs[:2], jobs[2:]
            results += await asyncio.gather(*pair)
    finally:
        for job in jobs:
            job.close()
    return results


def table(captures, wrong, cures):
    def levels(cards):
        cores = [found["core"] for card in cards if "core" in (found := thresholds(card.values))]
        spans = [sorted({core[level] for core in cores}) for level in ("warning", "critical")]
        return "/".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans if span) or "none"

    def verdict(*key):
        return "n/a" if key not in wrong else "WRONG" if wrong[key] else f"ok, {cures[key]}" if key in cures else "ok"

    rows = [["Capture", "GPUs", "°C idle", "°C load", "Idle", "Load", "Overheat", "ECC", "Lost"]]
    for number, capture in enumerate(captures):
        models = Counter(card.values["name"].removeprefix("NVIDIA ") for card in capture.idle)
        gpus = ", ".join(f"{count} {name}" for name, count in models.items())
        loaded = levels(capture.load) + "*" * (not capture.own_load)
        verdicts = [verdict(number, phase) for phase in (*HEALTHY, *FAULTS)]
        name = capture.name if len(capture.name) < 35 else f"…{capture.name[-33:]}"
        rows.append([name, gpus, levels(capture.idle), loaded, *verdicts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", "°C: the core's warning/critical thresholds. *: the load is ours. n/a: the card cannot show it."]
    for (number, phase), problems in sorted(wrong.items()):
        lines += [f"{captures[number].name}, {phase}: {problem}" for problem in problems]
    right = sum(not problems for problems in wrong.values())
    return "\n".join([*lines, f"{right} of {len(wrong)} results are right."])


async def measure(captures, keep):
    async with bench() as parts:
        run = Run(parts, captures)
        try:
            await run.go()
        finally:
            if keep:
                keep_logs(run, keep)
        run.say("stopping")
    return run


def keep_logs(run, folder):
    for log in run.bench.folder.glob("**/[0-9]*-*.log"):
        shutil.copy(log, folder / "-".join(log.relative_to(run.bench.folder).parts))
    (folder / "events.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in run.events))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the captures are; folders below it are read too")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the daemons' logs and the events here")
    arguments = parser.parse_args()
    # Your own settings must not point these agents at a real fleet.
    for name in [name for name in os.environ if name.startswith("GPU_WATCHDOG_") or name == "NOTIFY_SOCKET"]:
        del os.environ[name]
    try:
        captures = read_folder(arguments.folder)
        if arguments.logs:
            arguments.logs.mkdir(parents=True, exist_ok=True)
        run = asyncio.run(measure(captures, arguments.logs))
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        parser.exit(2, f"{missing}; docs/design/real-data.md says what this needs\n")
    except (CaptureError, RuntimeError, BusError, OSError) as error:
        parser.exit(2, f"{str(error) or 'the engine does not keep up with the bus'}\n")
    except KeyboardInterrupt:
        parser.exit(130)
    print(table(captures, run.wrong, run.cures))
    return int(any(run.wrong.values()))


if __name__ == "__main__":
    sys.exit(main())
