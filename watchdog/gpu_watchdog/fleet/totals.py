"""Sums GPU rows for each node or for each SKU, or splits them into one for each process."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import fields
from itertools import groupby
from operator import itemgetter

from gpu_watchdog.fleet.holders import GpuHolder, is_of
from gpu_watchdog.fleet.rows import Row
from gpu_watchdog.fleet.selection import sold_as

_STATES = {"free": "free", "partly free": "partly_free", "in use": "in_use"}
_SHARED = ("vendor", "sku", "memory_bytes", "sharing", "resource", "gpus", *_STATES.values(), "unavailable")
NODE_FIELDS = ("node", *_SHARED, "reasons", "users", "labels", "age_seconds")
SKU_FIELDS = (*_SHARED, "nodes", "most_free_on_a_node", "age_seconds")
_OF_CARD = ("node", "index", "uuid", "sku", "utilization_percent", "usage_age_seconds")
PROCESS_FIELDS = (*_OF_CARD, *(each.name for each in fields(GpuHolder)))


def by_process(rows: Iterable[Row], users: frozenset[str]) -> list[Row]:
    """With `users`, the others on a shared card are left out."""
    held = ((row, holder) for row in rows for holder in row["holders"] if not users or is_of(holder, users))
    return [{name: row[name] for name in _OF_CARD} | holder for row, holder in held]


def by_node(rows: Iterable[Row]) -> Iterator[Row]:
    """`rows` come node by node. A node with several SKUs has a row for each."""
    for node, on_node in groupby(rows, itemgetter("node")):
        groups = defaultdict(list)
        for row in on_node:
            groups[row["vendor"], row["sku"]].append(row)
        for group in groups.values():
            total = _Sum()
            for row in group:
                total.add(row)
            remarked = (
                row for row in group if row["state"] not in _STATES or (row["reason"] and row["state"] != "in use")
            )
            yield {
                "node": node,
                **total.counts(),
                "reasons": sorted({row["reason"] or row["state"] for row in remarked}),
                "users": list(dict.fromkeys(user for row in group for user in row["users"])),
                "labels": group[0]["labels"],
                "age_seconds": total.oldest(),
            }


def by_sku(rows: Iterable[Row]) -> list[Row]:
    """One name can be sold in several sizes."""
    sums: defaultdict[Hashable, _Sum] = defaultdict(_Sum)
    for row in rows:
        sums[row["vendor"], row["sku"], round(sold_as(row["memory_bytes"] or 0) / 2**30)].add(row)
    totals = [
        each.counts()
        | {"nodes": len(each.free), "most_free_on_a_node": max(each.free.values()), "age_seconds": each.oldest()}
        for each in sums.values()
    ]
    return sorted(totals, key=lambda row: (row["vendor"] or "", row["sku"] or "", row["memory_bytes"] or 0))


class _Sum:
    """Of GPUs of one SKU. It keeps no rows: those of a large fleet take longer to keep than to build."""

    def __init__(self) -> None:
        self.free: defaultdict[str, int] = defaultdict(int)
        """By node."""
        self._kinds: set[tuple[str | None, str | None, int | None, str | None]] = set()
        self._resources: set[str | None] = set()
        self._ages: defaultdict[str, list[float | None]] = defaultdict(list)
        """One for each GPU, by its state."""

    def add(self, row: Row) -> None:
        self.free[row["node"]] += row["free"]
        self._kinds.add((row["vendor"], row["sku"], row["memory_bytes"], row["sharing"]))
        for each in row["shares"] or (row,):
            self._resources.add(each["resource"])
        self._ages[_STATES.get(row["state"], "unavailable")].append(row["age_seconds"])

    def counts(self) -> Row:
        vendors, skus, sizes, sharing = zip(*self._kinds, strict=True)
        return {
            "vendor": vendors[0],
            "sku": skus[0],
            "memory_bytes": min(filter(None, sizes), default=None),
            "sharing": sorted({*sharing} - {None}),
            "resource": sorted(each for each in self._resources if each is not None),
            "gpus": sum(map(len, self._ages.values())),
            **{name: len(self._ages[name]) for name in (*_STATES.values(), "unavailable")},
        }

    def oldest(self) -> float | None:
        """Of the GPUs that count as free or in use, if any do: one silent node must not set the age of the sum."""
        ages = [age for name in _STATES.values() for age in self._ages[name]] or self._ages["unavailable"]
        return max((age for age in ages if age is not None), default=None)
