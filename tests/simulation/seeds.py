"""Runs seeds. The even ones have remediation on."""

from collections import Counter

from simulation.fleet import Fleet
from simulation.mending_fleet import MendingFleet
from simulation.promises import BrokenPromiseError


def fleet_of(seed):
    return (Fleet if seed % 2 else MendingFleet)(seed)


def broken_promise(seed, reached=None):
    """`reached` counts the seeds that come to each stage and outcome of the ladder."""
    fleet = fleet_of(seed)
    try:
        fleet.run()
    except BrokenPromiseError as error:
        return str(error)
    if reached is not None and isinstance(fleet, MendingFleet):
        reached.update(fleet.promises.reached)
    return None


def main(first, last=None):
    """One seed is told in full."""
    if last is None:
        fleet = fleet_of(first)
        fleet.tell = lambda *words: print(f"{fleet.now - 1_800_000_000:.0f}", *words)
        fleet.run()
        return 0
    failures, reached = 0, Counter()
    for seed in range(first, last + 1):
        try:
            problem = broken_promise(seed, reached)
        except Exception as error:
            problem = f"crash: {error!r}"
        if problem:
            failures += 1
            print(f"seed {seed}: {problem}", flush=True)
    for what, count in sorted(reached.items()):
        print(f"{count:7,}  {what}")
    print(f"{last - first + 1:,} seeds, {failures:,} failed")
    return bool(failures)
