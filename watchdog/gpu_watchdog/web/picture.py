"""The fleet at one moment, as the documents that the page draws.

Nothing is decided or worded here: the inventory says what is free, and verdicts and faults are those of `explain`.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime

from gpu_watchdog.engine.core.status_text import CORDONED
from gpu_watchdog.fleet.explain import verdict
from gpu_watchdog.fleet.faults import FaultView, list_faults
from gpu_watchdog.fleet.guards import release_conditions
from gpu_watchdog.fleet.health import Health
from gpu_watchdog.fleet.inventory import Inventory
from gpu_watchdog.fleet.rows import NodeRows, Row
from gpu_watchdog.fleet.status import list_incidents
from gpu_watchdog.model.subjects import FLEET

# Summing up a large fleet takes a while, and viewers are served the last picture meanwhile.
_NODES_BETWEEN_YIELDS = 200


class Picture:
    def __init__(self, now: float, inventory: Inventory) -> None:
        self.time, self._inventory, engine = now, inventory, inventory.engine
        self.nodes: dict[str, Row] = {}
        self._awaited: Collection[str] = ()
        self._kinds: dict[str, dict[str | None, Row]] = {}
        """The vendor and memory of each SKU, by node."""
        self._incidents = list_incidents(engine.state, now)
        cordoned = {name for name, node in inventory.scheduler.nodes.items() if node.cordoned}
        views = list_faults(engine.state, now, cordoned=cordoned)
        self._faults, self._outbreaks = ([each.model_dump() for each in some] for some in views)
        self._incidents_of, self._faults_of = _by_node(self._incidents), _by_node(self._faults)
        self._heading: Row = {
            "time": datetime.fromtimestamp(now, UTC),
            "engine": {"leader": engine.leader, "backlog": engine.backlog},
            "caveat": inventory.caveat(),
            "awaited": 0,
        }

    @classmethod
    async def take(cls, inventory: Inventory, now: float, earlier: "Picture | None" = None) -> "Picture":
        """It shares the rows of unchanged nodes with an `earlier` one."""
        picture = cls(now, inventory)
        scheduled = inventory.scheduler.nodes.items()
        powered = (name for name, node in scheduled if node.pools and node.presence not in ("off", "gone"))
        for number, name in enumerate(sorted({*inventory.drivers, *inventory.engine.state.nodes, *powered} - {FLEET})):
            if earlier and picture._is_same(name, earlier):
                picture.nodes[name], picture._kinds[name] = earlier.nodes[name], earlier._kinds[name]
            else:
                picture._add(name)
            if number % _NODES_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        return picture

    def await_nodes(self, earlier: Mapping[str, Row]) -> dict[str, Row]:
        """Adds, as unknown, those of an earlier picture's nodes that are missing from this one. Returns them."""
        missing = {name: row for name, row in earlier.items() if name not in self.nodes}
        for name, row in missing.items():
            self._add(name)
            self.nodes[name]["labels"] = row["labels"]
        self._awaited = missing.keys()
        self._heading["awaited"] = len(missing)
        return missing

    def current_name(self, name: str) -> str:
        return name if name in self.nodes else self._inventory.engine.state.current_name(name)

    def health(self, name: str) -> Health:
        return self._inventory.node(name).health

    def fleet(self) -> Row:
        return self._heading | {
            "skus": sorted(self._skus(), key=lambda row: (-row["gpus"], row["sku"] or "")),
            "incidents": self._incidents,
            "faults": self._faults,
            "outbreaks": self._outbreaks,
            "nodes": list(self.nodes.values()),
        }

    def node(self, name: str, heard: float | None) -> Row:
        """`heard` is the time of its last heartbeat."""
        node, faults = self._inventory.node(name), self._faults_of.get(name, [])
        state, summary = verdict(self._inventory.engine, name, node.health, heard and self.time - heard, self.time)
        gpus, outbreaks = _gpus(node), {fault["outbreak"] for fault in faults}
        for gpu, number, fault in zip(gpus, _numbers(gpus), _failed(gpus, faults), strict=True):
            gpu |= {"number": number, "fault": fault and fault["id"], "card": _card(gpu, fault)}
        details = {
            "state": state,
            "summary": summary,
            "returns": release_conditions(
                self._inventory.engine, name, [FaultView(**each) for each in faults], self.time
            ),
            "doubt": node.doubt,
            "gpus": gpus,
            "incidents": self._incidents_of.get(name, []),
            "faults": faults,
            "outbreaks": [each for each in self._outbreaks if each["id"] in outbreaks],
        }
        return self._heading | self.nodes[name] | details

    def _is_same(self, name: str, earlier: "Picture") -> bool:
        was_shown = name in earlier.nodes and name not in earlier._awaited
        has_same_faults = self._faults_of.get(name) == earlier._faults_of.get(name)
        return was_shown and has_same_faults and self._inventory.is_same(name, earlier._inventory)

    def _skus(self) -> Iterable[Row]:
        skus: dict[str | None, Row] = {}
        for name, node in self.nodes.items():
            for own in node["totals"]:
                if total := skus.get(sku := own["sku"]):
                    for count in ("gpus", "free", "in_use"):
                        total[count] += own[count]
                else:
                    skus[sku] = own | self._kinds[name][sku]
        return skus.values()

    def _add(self, name: str) -> None:
        node, faults = self._inventory.node(name), self._faults_of.get(name, [])
        gpus = _gpus(node)
        totals: dict[str | None, Row] = {}
        kinds = self._kinds[name] = {}
        for gpu in gpus:
            if (total := totals.get(sku := gpu["sku"])) is None:
                total = totals[sku] = {"sku": sku, "gpus": 0, "free": 0, "in_use": 0}
                kinds[sku] = {"vendor": gpu["vendor"], "memory_bytes": gpu["memory_bytes"]}
            total["gpus"] += 1
            total["free"] += gpu["free"]
            total["in_use"] += gpu["in_use"] or gpu["state"] == "partly free"
        self.nodes[name] = {
            "node": name,
            "health": node.health.level,
            "cordon": node.cordon,
            "cordoned": node.is_unschedulable or node.cordon in CORDONED,
            "takes_jobs": any(fault["takes_jobs"] for fault in faults),
            "remedy": next((fault["remedy"] for fault in faults if fault["remedy"]), None),
            "labels": node.labels,
            "skus": [sku for sku in totals if sku],
            "totals": list(totals.values()),
            "gpus": [gpu["state"] for gpu in gpus],
            "cards": [_card(gpu, fault) for gpu, fault in zip(gpus, _failed(gpus, faults), strict=True)],
        }


def _by_node(rows: Iterable[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["node"]].append(row)
    return found


def _gpus(node: NodeRows) -> list[Row]:
    """Where no agent lists any, those that the scheduler offers."""
    return node.combined() or node.scheduler()


def _failed(gpus: list[Row], faults: list[Row]) -> list[Row | None]:
    """For each GPU, the first fault whose cause was on it. One that is only a job's error does not count."""
    causes = {slot: fault for fault in reversed(faults) for slot in fault["slots"] if fault["severity"] != "info"}
    return [causes.get(gpu["pci"] or gpu["uuid"]) for gpu in gpus]


def _card(gpu: Row, fault: Row | None) -> str:
    """What the map draws. A state such as `cordoned` would hide both the card that failed and the jobs."""
    state: str = gpu["state"]
    if state == "lost":
        return state
    if fault:
        return "faulty" if gpu["health"] == "faulty" or fault["severity"] == "critical" else "degraded"
    return "in use" if gpu["in_use"] and state != "partly free" else state


def _numbers(gpus: list[Row]) -> list[int | None]:
    """When a GPU leaves the driver's list, the next one takes its index. These are the numbers from before that.

    The rows are in the order of their addresses, as the driver's indices are.
    """
    numbers = [gpu["index"] for gpu in gpus]
    for vendor in {gpu["vendor"] for gpu in gpus if gpu["state"] == "lost"}:
        places = [place for place, gpu in enumerate(gpus) if gpu["vendor"] == vendor and gpu["index"] is not None]
        if len({numbers[place] for place in places}) < len(places):
            for number, place in enumerate(places):
                numbers[place] = number
    return numbers
