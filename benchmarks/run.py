"""Runs the benchmarks named on the command line, or all, and prints a Markdown table. See docs/design/benchmarks.md."""

import asyncio
import importlib
import sys

from bench import Stopwatch, machine

ALL = (
    "cordons",
    "alerting",
    "agent_cost",
    "agent_parts",
    "engine_rate",
    "storm",
    "history",
    "node_labels",
    "logins",
    "questions",
    "scale",
    "web_page",
    "node_health",
)


async def main(names):
    print(f"{machine()}\n\n| Measure | gpu-watchdog | Baseline | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    watch = Stopwatch()
    for name in names:
        async for row in importlib.import_module(name).measure():
            met = {True: "yes", False: "**no**", None: ""}[row.met]
            print(f"| {' | '.join((row.measure, row.ours, row.baseline, row.ratio, row.target, met))} |", flush=True)
    print(f"\nThis took {watch.seconds / 60:.0f} minutes.")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ALL):
        sys.exit(f"unknown benchmark {unknown.pop()}; there are: {', '.join(ALL)}")
    asyncio.run(main(sys.argv[1:] or ALL))
