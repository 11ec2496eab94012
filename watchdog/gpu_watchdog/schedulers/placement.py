"""Assigns the scheduler's counts to the driver's cards.

Kubernetes says how many GPUs a pod has, but not which. A claim goes to the cards that the scheduler names, or else to
those that its processes are on. What is left of it is spread over the idlest cards, so that no count errs towards free.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

from gpu_watchdog.model.allocations import Claim, Pool, Slice
from gpu_watchdog.model.cards import Card
from gpu_watchdog.schedulers import resource

# Schedulers round, and keep a little back: less than this of a card's memory is none.
_CRUMBS = 0.01


@dataclass(slots=True)
class Share:
    """What one card gives to one pool: itself, its slices, its megabytes, or its MIG instances of one profile."""

    card: Card
    resource: str | None
    count: int = 1
    strategy: str | None = None
    profile: str | None = None
    memory_bytes: int | None = None
    taken: int = 0
    withheld: int = 0
    """Units that the scheduler does not offer."""
    claims: list[Claim] = field(default_factory=list)
    guessed: bool = False
    slices: list[Slice] = field(default_factory=list)
    """What was promised with the units taken, where they come with memory."""
    memory_units: float | None = None
    """The card's memory, in the units of `slices`."""
    whole_by_default: bool = False
    """Whether a unit whose claim names no memory comes with all of it."""

    @property
    def unclaimed(self) -> int:
        left = self.count - self.taken - self.withheld
        return left if left > 0 and not self.card.lost else 0

    @property
    def left(self) -> int:
        """No further pod fits on a card whose memory or cores are all promised, however many slices remain."""
        if self.slices and (self.unpromised < _CRUMBS or sum(each.cores for each in self.slices) >= 100):
            return 0
        return self.unclaimed

    @property
    def unpromised(self) -> float:
        """The part of the card's memory that is in none of `slices`."""
        units = self.memory_units or 1
        return 1 - sum(each.percent / 100 if each.memory is None else each.memory / units for each in self.slices)

    @property
    def counts_memory(self) -> bool:
        return not self.profile and resource(self.resource).counts_memory

    def take(self, claim: Claim, amount: int, rest: int = 0) -> None:
        """`rest` is how much of the claim was still to place, which tells its next slice."""
        self.taken += amount
        if not self.profile and (claim.slices or self.whole_by_default):
            index = claim.amount - rest
            self.slices += claim.slices[index : index + 1] or [Slice()]
        if not self.claims or self.claims[-1] is not claim:
            self.claims.append(claim)


@dataclass(slots=True)
class PoolShares:
    pool: Pool
    shares: list[Share] = field(default_factory=list)
    per_card: int = 1

    @property
    def present(self) -> int:
        """The units on cards that answer."""
        return sum(share.count for share in self.shares if not share.card.lost)


def own_shares(card: Card) -> list[Share]:
    """As the driver alone has it."""
    if card.sharing != "mig":
        return [Share(card, card.resource, memory_bytes=card.memory_bytes)]
    counts = Counter(each.profile for each in card.mig_instances or ())
    sizes = {each.profile: each.memory_bytes for each in card.mig_instances or ()}
    return [
        Share(card, profile and f"nvidia.com/mig-{profile.replace('+', '.')}", count, "mig", profile, sizes[profile])
        for profile, count in counts.items()
    ]


def place(cards: list[Card], pools: list[Pool]) -> tuple[list[list[Share]], list[PoolShares]]:
    """The shares of each card, and of each pool."""
    shares = [own_shares(card) for card in cards]
    groups = [PoolShares(pool) for pool in pools]
    vendors = [card.gpu.vendor for card in cards]
    # A resource may name no vendor. A lone card of another make is there for the console.
    main_vendor = max(dict.fromkeys(vendors), key=vendors.count, default=None)
    chosen: dict[object, PoolShares | None] = {}
    for share in (share for of_card in shares for share in of_card):
        card = share.card
        if (kind := (card.gpu.vendor, card.resource, share.profile)) not in chosen:
            chosen[kind] = _group_for(share, groups, card.gpu.vendor == main_vendor)
        if group := chosen[kind]:
            group.shares.append(share)
        else:
            share.withheld = share.count
    for group in groups:
        if group.shares:
            _divide(group)
            _fill(group)
    return shares, groups


def holders(cards: list[Card], pools: list[Pool], card: Card) -> list[Claim]:
    """The claims that are known to be on one of `cards`. Unlike `place`, it does not guess."""
    for group in place(cards, pools)[1]:
        claims, units = group.pool.claims, sum(share.count for share in group.shares)
        for share in (share for share in group.shares if share.card is card):
            if len(claims) == 1 and not claims[0].places:
                return claims if claims[0].amount >= max(units, group.pool.capacity) or card.busy() else []
            # With another count, the scheduler's numbers are not those of the cards: it may count partitions.
            return [claim for claim in share.claims if claim.places and group.pool.capacity == units]
    return []


def _group_for(share: Share, groups: list[PoolShares], main_vendor: bool) -> PoolShares | None:
    """A plugin that has been removed leaves its resource behind at zero, so a pool with capacity comes first."""
    card = share.card

    def rank(pool: Pool) -> int:
        if pool.profile:
            return 4 * (pool.profile == (share.profile or "").replace("+", "."))
        if share.profile and any(group.pool.profile and group.pool.capacity for group in groups):
            return 0
        kind = resource(pool.resource)
        if kind.cards:
            return kind.priority * (card.resource in (kind.cards, pool.resource))
        return kind.priority * (card.gpu.vendor == kind.vendor if kind.vendor else main_vendor)

    fitting = (group for group in groups if rank(group.pool))
    return max(fitting, key=lambda group: (group.pool.capacity > 0, rank(group.pool)), default=None)


def _divide(group: PoolShares) -> None:
    """Without a label, a capacity that is a multiple of the number of cards means time-slicing."""
    pool = group.pool
    counts = (sum(share.count for share in group.shares), group.present)
    multiples = (pool.capacity // count for count in counts if count and pool.capacity % count == 0)
    group.per_card = pool.per_card or next(multiples, 1) or 1
    strategy = pool.strategy or ("time-slicing" if group.per_card > 1 else None)
    for share in group.shares:
        share.resource, share.count = pool.resource, share.count * group.per_card
        share.strategy = share.strategy or strategy
        share.whole_by_default = pool.card_memory is not None
        listed = (pool.card_memory or {}).get(share.card.gpu.uuid or "")
        even = (pool.memory or 0) * group.per_card / (pool.capacity or 1)
        share.memory_units = listed or even or (share.card.memory_bytes or 0) / 2**20


def _fill(group: PoolShares) -> None:
    pool, shares = group.pool, group.shares
    # The scheduler's numbering closes up once it has dropped a lost card.
    numbered = [share for share in shares if not share.card.lost] if pool.capacity <= group.present else shares
    unplaced = [(claim, rest) for claim in pool.claims if (rest := _pin(claim, numbered, shares))]
    for place in pool.unhealthy:
        if place < len(numbered):
            numbered[place].withheld = numbered[place].count
    idle_first = sorted(shares, key=lambda share: bool(share.card.busy())) if unplaced else []
    for claim, rest in unplaced:
        while rest and (share := max(idle_first, key=attrgetter("left"))).left:
            amount = min(rest, share.left) if resource(pool.resource).counts_memory else 1
            share.take(claim, amount, rest)
            share.guessed, rest = True, rest - amount
    surplus = sum(share.unclaimed for share in shares) - max(
        pool.offered - sum(claim.amount for claim in pool.claims), 0
    )
    for share in sorted(shares, key=lambda share: not share.card.busy())[::-1] if surplus > 0 else ():
        amount = min(surplus, share.left)
        share.withheld, surplus = share.withheld + amount, surplus - amount


def _pin(claim: Claim, numbered: list[Share], shares: list[Share]) -> int:
    """Returns how much of the claim is left to place."""
    if claim.places and max(claim.places) < len(numbered) and not any(share.profile for share in shares):
        for place in claim.places:
            numbered[place].take(claim, -(-claim.amount // len(claim.places)))
        return 0
    rest = claim.amount
    by_uuid = {share.card.gpu.uuid: share for share in shares if not share.profile} if claim.slices else {}
    for given in takewhile(lambda each: each.uuid and each.uuid in by_uuid, claim.slices[:rest]):
        by_uuid[given.uuid].take(claim, 1, rest)
        rest -= 1
    for share in shares if claim.job else ():
        for process in share.card.owners or ():
            if rest and share.left and claim.job in (process.pod_uid, process.slurm_job):
                amount = min(rest, share.left) if share.counts_memory else 1
                share.take(claim, amount, rest)
                rest -= amount
                break
    return rest
