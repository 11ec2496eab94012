"""Decides whether each GPU of one node is free, and builds its row. An unknown GPU is not free."""

import re
import time
from dataclasses import dataclass, field, fields
from typing import Any

from gpu_watchdog.engine.core.status_text import cordon_word
from gpu_watchdog.fleet.health import component_trouble, judge
from gpu_watchdog.fleet.holders import GpuHolder, list_holders
from gpu_watchdog.model.allocations import Claim
from gpu_watchdog.model.cards import Card, Identity, Instance, Process
from gpu_watchdog.model.state import NodeState
from gpu_watchdog.schedulers import resource
from gpu_watchdog.schedulers.placement import PoolShares, Share, own_shares, place
from gpu_watchdog.store.views import DriverView, SchedulerView, labels_of

_MOST_UNREPORTED = 256
_UNREAD = NodeState()
_OPEN = ("free", "partly free")


@dataclass(frozen=True, slots=True)
class GpuShare:
    """What a shared card gives to one resource: MIG instances of one profile, time slices, or Volcano's memory."""

    resource: str | None
    profile: str | None
    memory_bytes: int | None
    count: int
    free: int


@dataclass(frozen=True, slots=True)
class GpuInfo:
    """One GPU: the fields of `gpu-watchdog gpus --output json`, with `hostname` for `node`, and a description."""

    hostname: str
    description: str
    index: int | None
    uuid: str | None
    pci: str | None
    vendor: str | None
    sku: str | None
    memory_bytes: int | None
    sharing: str | None
    resource: str | None
    celsius: float | None
    health: str
    state: str
    reason: str | None
    free: bool
    memory_left_bytes: int | None
    shares: list[GpuShare]
    users: list[str]
    labels: dict[str, str]
    age_seconds: float | None
    in_use: bool = False
    memory_used_bytes: int | None = None
    utilization_percent: int | None = None
    usage_age_seconds: float | None = None
    holders: list[GpuHolder] = field(default_factory=list)


Row = dict[str, Any]

Verdict = tuple[str, str | None]
"""A state and its reason."""


FIELDS = ("node", *(each.name for each in fields(GpuInfo)[2:]))
"""The keys of a GPU's row."""


class NodeRows:
    def __init__(
        self,
        name: str,
        driver: DriverView | None,
        scheduler: SchedulerView,
        state: NodeState | None,
        engine_runs: bool = True,
    ) -> None:
        self._name, self._driver, self._scheduler = name, driver, scheduler
        self._cards = driver.report.gpus if driver else []
        self.doubt = driver.doubt if driver else "no agent reports this node"
        self._now = time.time()
        read_at = driver.report.time.timestamp() if driver else self._now
        self._usage_age = round(max(self._now - read_at, 0.0), 1)
        self._older_age = round(max(driver.age if driver else 0, scheduler.age or 0), 1)
        self._allocation = scheduler.nodes.get(name)
        self.labels = labels_of(state, driver.report.labels if driver else {}, self._allocation)
        self.cordon = cordon_word(state.cordon) if state and state.cordon else None
        self.is_unschedulable = bool(self._allocation and self._allocation.cordoned)
        """By the scheduler's own word, which holds in a dry run too."""
        if self.is_unschedulable:
            self.cordon = self.cordon or "cordoned in the scheduler"
        self.health = judge(state or _UNREAD, engine_runs and not self.doubt, driver.report if driver else None)
        self._trouble, self._is_unfit = component_trouble(state or _UNREAD)

    def combined(self) -> list[Row]:
        if self._scheduler.kind is None:
            return self.driver()
        shares, _ = place(self._cards, self._allocation.pools if self._allocation else [])
        return [self._scheduled_row(card, own, card.busy()) for card, own in zip(self._cards, shares, strict=True)]

    def driver(self) -> list[Row]:
        age = round(self._driver.age, 1) if self._driver else None
        return [self._row(card, own_shares(card), card.busy(), None, age) for card in self._cards]

    def nvidia(self) -> list[Row]:
        """The cards that `nvidia-smi -L` would list."""
        return [row for row in self.driver() if row["vendor"] == "nvidia" and row["state"] != "lost"]

    def scheduler(self) -> list[Row]:
        """What it advertises and has allocated, whatever runs there. Cards that the driver knows keep their details."""
        if not self._allocation:
            return []
        shares, pools = place(self._cards, self._allocation.pools)
        # A lost card is listed for as long as the scheduler goes on offering it.
        spare = {id(shared): max(shared.pool.offered - shared.present, 0) // shared.per_card for shared in pools}
        pool_of = {id(share): id(shared) for shared in pools for share in shared.shares}
        rows = []
        for card, own in zip(self._cards, shares, strict=True):
            if card.lost and own and spare.get(pool := pool_of.get(id(own[0]), 0)):
                spare[pool] -= 1
            elif card.lost or all(share.withheld >= share.count for share in own):
                continue
            rows.append(self._scheduled_row(card, own, False))
        for shared in pools:
            rows += self._unreported(shared, spare[id(shared)])
        return rows

    def cuda(self) -> list[Row]:
        """In CUDA's order, with its numbers and sizes."""
        cuda = self._driver.report.cuda if self._driver else None
        by_address = {row["pci"]: row for row in self.driver()} if cuda else {}
        return [
            by_address[device.pci] | {"index": ordinal, "memory_bytes": device.memory_bytes}
            for ordinal, device in enumerate(cuda.devices or () if cuda else ())
            if device.pci in by_address
        ]

    def _unreported(self, shared: PoolShares, count: int) -> list[Row]:
        pool = shared.pool
        kind = resource(pool.resource)
        card = Card(Identity(sku=pool.sku, vendor=kind.vendor), resource=kind.cards or pool.resource)
        if pool.profile:
            card.sharing, card.mig_instances = "mig", [Instance(pool.profile)]
        cards = [card] * min(count if shared.shares else pool.offered // (pool.per_card or 1), _MOST_UNREPORTED)
        # Where the driver knows some of the pool's cards, the claims are on those.
        shares = [own_shares(card) for card in cards] if shared.shares else place(cards, [pool])[0]
        bar = "unknown", "the driver does not list it" if self._driver else None
        age = self._scheduler.age and round(self._scheduler.age, 1)
        return [self._row(card, own, False, bar, age) | {"health": "unknown"} for own in shares]

    def _scheduled_row(self, card: Card, shares: list[Share], busy: bool | None) -> Row:
        bar: Verdict | None = None
        if self._scheduler.doubt:
            bar = "unknown", self._scheduler.doubt
        elif not self._allocation:
            bar = "not offered", "the scheduler has no node of this name"
        elif self._allocation.closed:
            bar = "not offered", self._allocation.closed
        return self._row(card, shares, busy, bar, self._older_age)

    def _row(self, card: Card, shares: list[Share], busy: bool | None, bar: Verdict | None, age: float | None) -> Row:
        """A large fleet runs this a million times, so it makes few calls."""
        gpu, core, lost = card.gpu, card.temperatures.core, card.lost
        processes = card.processes() if busy and not self.doubt else []
        left = taken = withheld = 0
        claims: list[Claim] = []
        divided = []
        for share in shares:
            left, taken, withheld = left + share.left, taken + share.taken, withheld + share.withheld
            claims += share.claims
            if share.count > 1 or share.profile:
                divided.append(share)
        use = _use(shares, busy, processes, left, taken, withheld)
        if bar and bar[0] == "not offered" and use[0] == "in use":
            bar = None
        state, reason = self._barred(card, bar) or use
        if self._trouble and state in _OPEN:
            state, reason = "not offered" if self._is_unfit else state, self._trouble
        is_open, is_held = state in _OPEN, processes or claims
        first = shares[0] if shares else None
        is_read = not (lost or self.doubt)
        used, load = (card.memory_used_bytes, card.utilization_percent) if is_read else (None, None)
        return {
            "node": self._name,
            "index": gpu.index,
            "uuid": gpu.uuid,
            "pci": gpu.pci,
            "vendor": gpu.vendor,
            "sku": gpu.sku,
            "memory_bytes": card.memory_bytes,
            "sharing": (first and first.strategy) or card.sharing,
            "resource": (first and first.resource) or card.resource,
            "celsius": core and core.celsius,
            "health": self.health.of_gpu(gpu.pci or gpu.uuid, bool(lost)),
            "state": state,
            "reason": reason,
            "free": state == "free",
            "memory_left_bytes": _memory_left(card, shares) if is_open else 0,
            "shares": [_share(share, is_open) for share in divided] if divided else [],
            "users": _users(claims, processes) if is_held else [],
            "labels": self.labels,
            "age_seconds": age,
            "in_use": is_read and bool(busy or taken),
            "memory_used_bytes": used,
            "utilization_percent": load,
            "usage_age_seconds": None if used is None and load is None else self._usage_age,
            "holders": list_holders(card, processes, claims, self._now) if is_held else [],
        }

    def _barred(self, card: Card, bar: Verdict | None) -> Verdict | None:
        if card.lost:
            return "lost", card.lost
        if self.cordon:
            return "cordoned", self.cordon
        if self.doubt:
            return "unknown", self.doubt
        if self.health.parts.get(card.gpu.pci or card.gpu.uuid or "") == "faulty":
            return "not offered", "it has an open incident"
        if card.sharing == "prohibited":
            return "not offered", "its compute mode is prohibited"
        return bar


def _use(
    shares: list[Share], busy: bool | None, processes: list[Process], left: int, taken: int, withheld: int
) -> Verdict:
    if taken or busy:
        if left and taken:
            jobs = {claim.job for share in shares for claim in share.claims}
            # Nothing says how much of the card a process outside the scheduler's jobs has.
            if all((process.pod_uid or process.slurm_job or "") in jobs for process in processes):
                return "partly free", None
        guessed = not busy and any(share.guessed for share in shares)
        return "in use", "allocated: this card, or another of the node's idle ones" if guessed else None
    if not left:
        return "not offered", "the scheduler does not offer it" if shares else "it has no MIG instances"
    if busy is None:
        return "unknown", "its use cannot be read"
    return "partly free" if withheld else "free", None


def _memory_left(card: Card, shares: list[Share]) -> int | None:
    if card.memory_bytes is None:
        return None
    if card.sharing == "mig":
        return sum(_own_memory(share) * min(share.left, share.count) for share in shares)
    share, unused = shares[0], max(card.memory_bytes - (card.memory_used_bytes or 0), 0)
    if not share.taken:
        return card.memory_bytes
    # A scheduler promises memory but does not enforce the limit, so a job may have taken more than it asked for.
    if share.counts_memory:
        return min(card.memory_bytes * share.left // share.count, unused)
    return min(round(card.memory_bytes * share.unpromised), unused)


def _own_memory(share: Share) -> int:
    """A compute instance, such as 1c.3g.40gb, reports all the memory that it shares with its neighbours."""
    part = re.match(r"([1-9])c\.([1-9])g\.", share.profile or "")
    return (share.memory_bytes or 0) * int(part[1]) // int(part[2]) if part else share.memory_bytes or 0


def _share(share: Share, is_open: bool) -> Row:
    return {
        "resource": share.resource,
        "profile": share.profile,
        "memory_bytes": share.memory_bytes if share.profile else None,
        "count": share.count,
        "free": share.left if is_open else 0,
    }


def _users(claims: list[Claim], processes: list[Process]) -> list[str]:
    named = {claim.job: claim.holder for claim in claims if claim.holder}
    if not processes:
        return list(named.values())
    others = (_who(each) for each in processes if (each.pod_uid or each.slurm_job or "") not in named)
    return list(dict.fromkeys((*named.values(), *others)))


def _who(process: Process) -> str:
    if process.pod_uid:
        return f"pod {process.pod_uid}"
    work = f"job {process.slurm_job}" if process.slurm_job else process.process or f"pid {process.pid}"
    return f"{process.user} ({work})" if process.user else work
