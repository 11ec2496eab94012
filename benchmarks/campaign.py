"""The long fault campaign, and the soak. docs/design/failures.md has the method and the figures.

python benchmarks/campaign.py faults [--site NAME] [--seed N]
python benchmarks/campaign.py soak [--minutes N]
"""

import argparse
import asyncio
import pickle
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

# First, or `campaign` would be this file.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from campaign.checker import distinct, holders, repeated_messages, unreported, untested
from campaign.plan import ON_NATS, SITES, Plan
from campaign.run import Campaign
from gpu_watchdog.bus.port import DUPLICATE_WINDOW
from support import cuda, nvml, release
from support.kubernetes import Cluster
from support.slack import Slack
from support.slurm import running_cluster

# A restart would hide a leak, so the soak kills no agent and no engine.
_SOAK_KINDS = tuple(kind for kind in ON_NATS if kind.split()[0] in ("cut", "stall", "freeze", "fail", "lose", "jump"))
_SPANS = 6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["faults", "soak"])
    parser.add_argument("--site", choices=SITES, default="kubernetes")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2, help="of the campaign, each of 2 minutes")
    parser.add_argument("--minutes", type=float, default=10, help="of the soak")
    given = parser.parse_args()
    if given.what == "faults":
        # One machine would never be up between so many.
        failures = 20 if given.site == "embedded" else 54
        plan = Plan(given.seed, given.rounds, DUPLICATE_WINDOW, failures, DUPLICATE_WINDOW, **SITES[given.site])
    else:
        site = SITES[given.site]
        site = site | {"kinds": tuple(kind for kind in site.get("kinds", ON_NATS) if kind in _SOAK_KINDS)}
        plan = Plan(given.seed, 1, given.minutes * 60, int(given.minutes * 12), DUPLICATE_WINDOW, **site)
    folder = Path(tempfile.mkdtemp(prefix="campaign-"))
    print(
        f"{given.what} on {given.site}, seed {plan.seed}; logs are in {folder}, and stay there if anything goes wrong",
        flush=True,
    )
    if play(folder, plan, soak=given.what == "soak"):
        sys.exit(1)
    shutil.rmtree(folder)


def play(folder, plan, soak):
    for part in ("kubernetes", "nvml", "release"):
        (folder / part).mkdir()
    samples, began, libraries = [], time.monotonic(), (nvml.build(folder / "nvml"), cuda.build(folder / "nvml"))

    async def run():
        campaign = Campaign(folder, plan, cluster, slack, libraries, release.unpack(folder / "release"))

        async def sample():
            while True:
                samples.append({each.name: each.usage() for each in campaign.stage.daemons})
                await asyncio.sleep(2)

        return campaign, await campaign.run(*[sample] * soak)

    with ExitStack() as stack:
        if plan.scheduler == "slurm":
            cluster = stack.enter_context(running_cluster())
            stack.callback(shutil.copy, cluster.folder / "slurmctld.log", folder)
            stack.callback(cluster.cancel_jobs)
        else:
            stack.callback((cluster := Cluster(folder / "kubernetes")).daemons.stop)
            cluster.start()
        slack = stack.enter_context(Slack())
        campaign, violations = asyncio.run(run())
    (folder / "record.pickle").write_bytes(pickle.dumps(campaign.record))
    report(campaign, time.monotonic() - began)
    if soak:
        report_usage(samples)
    print(f"violations: {len(violations)}", *(f"  {each.kind}: {each.detail}" for each in violations), sep="\n")
    if missing := untested(campaign.record, plan.mends):
        print(f"inconclusive: there was no {' and no '.join(missing)} to check; try more rounds or another seed")
    return violations or missing


def report(campaign, seconds):
    record = campaign.record
    types = Counter(stored.event["type"] for stored in distinct(record))
    cordons = Counter(actor for flip, actor, *_ in holders(record) if flip.unschedulable)
    most = max((list(held.values()).count("watchdog") for *_, held in holders(record)), default=0)
    kinds = Counter(kind for kind, *_ in record.failures) - Counter(record.misses)
    print(f"failures: {kinds.total()} in {seconds:.0f} s, and {len(record.misses)} more that met no request to spoil")
    print(*(f"  {kinds[each]:3} {each}" for each in kinds), sep="\n")
    print(f"nodes: {campaign.plan.nodes} at the start, {len(campaign.stage.nodes)} at the end")
    print(f"GPU changes: {len(record.changes)}, {len(unreported(record))} with no event")
    print(f"events stored: {types.total()}, and {len(record.stream) - types.total()} of them twice")
    print(f"incidents: {types['incident.opened']}; terms of a leader: {record.terms}")
    print(f"cordons: {cordons['watchdog']}, at most {most} at once of a budget of {record.budget}")
    print(f"administrator's cordons: {cordons['admin']}, {len(record.overrulings)} in place of the watchdog's")
    print(f"writes that crossed the administrator's: {len(record.races)}")
    print(f"jobs: {len(record.jobs)}, {sum(bool(job.end and not job.lost_its_node) for job in record.jobs)} drained")
    steps = ", ".join(f"{count} {step}" for step, count in Counter(act.step for act in record.acts).items())
    ends = ", ".join(f"{types[f'remediation.{end}']} {end}" for end in ("completed", "failed", "exhausted"))
    print(f"steps: {steps or 'none'}; rungs: {ends}")
    print(f"Slack messages: {len(record.slack)}, {repeated_messages(record)} seen to be repeats")
    print(f"seconds to settle: {', '.join(f'{each:.0f}' for each in campaign.rests)}")


def report_usage(samples):
    size = len(samples) // _SPANS
    spans = [samples[start : start + size] for start in range(0, size * _SPANS, size)]
    print(f"median private MB / open descriptors, in {_SPANS} equal spans; then the last span's MB over the second's")
    for name in samples[0]:
        medians = [[statistics.median(each[name][part] for each in span) for part in (0, 1)] for span in spans]
        cells = "".join(f"{megabytes:8.1f} /{descriptors:3.0f}" for megabytes, descriptors in medians)
        print(f"  {name:9}{cells}{medians[-1][0] / medians[1][0]:8.2f}")


if __name__ == "__main__":
    main()
