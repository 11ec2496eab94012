"""Picks the rows that suit a job."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from gpu_watchdog.fleet.holders import is_of
from gpu_watchdog.fleet.rows import Row
from gpu_watchdog.model.cards import Card
from gpu_watchdog.model.labels import has_all
from gpu_watchdog.schedulers import resource

_GIB = 2**30
_UNITS = {"m": 2**20, "g": _GIB, "t": 2**40}
# In GiB. ECC and the firmware take up to 8% of these: an L40S, sold as 48 GB, reports 45.
_SOLD_AS = (2, 4, 5, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 94, 96, 128, 141, 144, 180, 192, 256, 288)
_LEAST_REPORTED = 0.92


def parse_memory(text: str) -> int:
    """GPU makers count in powers of two, whatever they print, so GB and GiB mean the same."""
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *([mgt])i?b?", text.strip().lower())):
        raise ValueError(f'"{text}" is not an amount of memory; write it with a unit, such as 32GB or 500MB')
    return int(float(found[1]) * _UNITS[found[2]])


@lru_cache(256)
def sold_as(memory_bytes: int) -> int:
    sizes = (size * _GIB for size in _SOLD_AS)
    return next((size for size in sizes if _LEAST_REPORTED * size <= memory_bytes <= size), memory_bytes)


def any_of(given: str | Iterable[str] | None) -> frozenset[str]:
    """Names in lower case, from one text or several, each of which may have commas between names."""
    texts = [given] if isinstance(given, str) else () if given is None else given
    return frozenset(name.strip().casefold() for text in texts for name in str(text).split(",")) - {""}


@lru_cache(256)
def _is_of_kind(wanted_vendor: str | None, wanted_skus: frozenset[str], vendor: str | None, sku: str | None) -> bool:
    is_of_sku = not wanted_skus or any(each in (sku or "").casefold() for each in wanted_skus)
    return is_of_sku and (not wanted_vendor or wanted_vendor.casefold() == vendor)


@dataclass(frozen=True)
class Wanted:
    """An empty set allows any. `skus` and `users` come from `any_of`."""

    skus: frozenset[str] = frozenset()
    vendor: str | None = None
    min_memory: int | None = None
    free: bool = False
    count: int = 1
    labels: Mapping[str, str] = field(default_factory=dict)
    devices: Mapping[str, int] = field(default_factory=dict)
    nodes: frozenset[str] = frozenset()
    users: frozenset[str] = frozenset()

    def suits_node(self, name: str, labels: Mapping[str, str]) -> bool:
        return (not self.nodes or name in self.nodes) and (not self.labels or has_all(labels, self.labels))

    def may_suit(self, cards: list[Card]) -> bool:
        """False if the driver's word alone rules out a node with these cards."""
        if self.skus or self.vendor:
            cards = [card for card in cards if _is_of_kind(self.vendor, self.skus, card.gpu.vendor, card.gpu.sku)]
        if self.free and not self._takes_a_share:
            cards = [card for card in cards if not card.busy()]
        return len(cards) >= self.count

    def select(self, rows: list[Row]) -> list[Row]:
        """Of the rows of one node that suits."""
        fitting = list(filter(self._fits, rows))
        return fitting if len(fitting) >= self.count and self._has_devices(fitting) else []

    @cached_property
    def _takes_a_share(self) -> bool:
        """What is left of a shared card suits only someone who has specified how much they need."""
        return bool(self.min_memory or self.devices)

    def _fits(self, row: Row) -> bool:
        return (
            (not self.free or row["free"] or (row["state"] == "partly free" and self._takes_a_share))
            # A job cannot span a card that MIG has split and another card.
            and (row["sharing"] != "mig" or self.count == 1 or bool(self.devices))
            and (not self.users or any(is_of(holder, self.users) for holder in row["holders"]))
            and _is_of_kind(self.vendor, self.skus, row["vendor"], row["sku"])
            and (not self.min_memory or self._memory(row) >= self.min_memory)
            and (not self.devices or any(self._units(row, name) for name in self.devices))
        )

    def _memory(self, row: Row) -> int:
        """The most that one process could have."""
        if row["sharing"] == "mig":
            shares = (share for share in row["shares"] if share["free"] or not self.free)
            named = (share for share in shares if not self.devices or share["resource"] in self.devices)
            return max((sold_as(share["memory_bytes"] or 0) for share in named), default=0)
        if self.free and not row["free"]:
            return int(row["memory_left_bytes"] or 0)
        return sold_as(row["memory_bytes"] or 0)

    def _units(self, row: Row, name: str) -> int:
        if row["shares"] or row["sharing"] == "mig":
            amount = "free" if self.free else "count"
            return sum(share[amount] for share in row["shares"] if share["resource"] == name)
        aliases = (each.replace("{vendor}", str(row["vendor"])) for each in resource(row["resource"]).aliases)
        names = (row["resource"], *aliases)
        return int(name in names and row["state"] != "lost")

    def _has_devices(self, rows: list[Row]) -> bool:
        """A request for memory must fit on one card."""
        for name, amount in self.devices.items():
            units = [self._units(row, name) for row in rows]
            if (max(units) if resource(name).counts_memory else sum(units)) < amount:
                return False
        return True
