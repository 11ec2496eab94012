"""From a change on the GPU to a webhook, against an exporter with Prometheus and Alertmanager, all at 1 s."""

import asyncio
import json
import os
import statistics
import sys
import time

from bench import Row, bench

from support.daemons import Daemons
from support.endpoint import Endpoint
from support.parts import eventually, free_port, program

SAMPLES = 24

EXPORTER = """
import sys, pynvml as n
from http.server import BaseHTTPRequestHandler, HTTPServer
n.nvmlInit()
class Metrics(BaseHTTPRequestHandler):
    def do_GET(self):
        gpus = map(n.nvmlDeviceGetHandleByIndex, range(n.nvmlDeviceGetCount()))
        lines = (f'celsius{{gpu="{i}"}} {n.nvmlDeviceGetTemperature(gpu, 0)}\\n' for i, gpu in enumerate(gpus))
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write("".join(lines).encode())
HTTPServer(("127.0.0.1", int(sys.argv[1])), Metrics).serve_forever()
"""


class Hook(Endpoint):
    def __init__(self):
        super().__init__()
        self.times = []

    def accept(self, request):
        self.times.append(time.perf_counter())
        return super().accept(request)


def start_prometheus(folder, env, hook):
    """Prometheus sets its scrape and evaluation offsets from hashes, so each start with new ports has its own phase."""
    folder.mkdir()
    exporter, alertmanager, prometheus = (f"127.0.0.1:{free_port()}" for _ in range(3))
    webhook = {"url": hook.url, "send_resolved": False}
    files = {
        "rules.yml": {"groups": [{"name": "g", "rules": [{"alert": "Hot", "expr": "celsius >= 89"}]}]},
        "alertmanager.yml": {
            "route": {"receiver": "r", "group_by": ["gpu"], "group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "r", "webhook_configs": [webhook]}],
        },
        "prometheus.yml": {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(folder / "rules.yml")],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [{"job_name": "gpu", "static_configs": [{"targets": [exporter]}]}],
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    daemons = Daemons(folder)
    daemons.start("exporter", sys.executable, "-c", EXPORTER, exporter.partition(":")[2], env=os.environ | env)
    options = ("--config.file=alertmanager.yml", "--storage.path=alerts", "--cluster.listen-address=")
    daemons.start("alertmanager", program("prometheus-alertmanager"), *options, f"--web.listen-address={alertmanager}")
    options = ("--config.file=prometheus.yml", "--storage.tsdb.path=series")
    daemons.start("prometheus", program("prometheus"), *options, f"--web.listen-address={prometheus}")
    return daemons


async def measure():
    async with bench() as b:
        node = b.gpus(SAMPLES + 1)
        hook, *others = (b.stack.enter_context(Hook()) for _ in range(5))
        for number, other in enumerate(others):
            b.stack.callback(start_prometheus(b.folder / f"prometheus-{number}", node.env, other).stop)
        rules = """rules: [{name: hot, event: temperature.crossed, when: 'level == "critical"', actions: [notify]}]"""
        await b.engine(rules, receivers={"hook": {"kind": "webhook", "url": hook.url, "group_interval": "1s"}})
        await b.agent(node)
        ours, theirs = [], []
        for sample, gpu in enumerate(node.gpus):
            # Evenly spread over the second, so that no poller is lucky in its phase.
            await asyncio.sleep(1 + ((sample + 0.5) / SAMPLES - time.perf_counter()) % 1)
            started = time.perf_counter()
            gpu.set(celsius=95)
            await eventually(lambda: all(len(each.times) > sample for each in (hook, *others)), 60)  # noqa: B023
            if sample:  # The first waits for Prometheus to start.
                ours.append(hook.times[sample] - started)
                theirs += [other.times[sample] - started for other in others]
    mine, stack = statistics.mean(ours), statistics.mean(theirs)
    yield Row(
        "Temperature to webhook (mean)",
        f"{mine:.2f} s",
        f"{stack:.2f} s",
        f"{stack / mine:.1f} times as fast",
        "at least 2",
        stack >= 2 * mine,
    )
